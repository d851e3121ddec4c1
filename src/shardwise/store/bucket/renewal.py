"""Credentials are renewed minutes before they expire, so one failed renewal need fail nothing."""

import inspect
import math
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any


class ForgivingProvider:
    """A credential provider for obstore that falls back on the last answer while that holds."""

    def __init__(self, provide: Callable[[], Any]) -> None:
        self._provide = provide
        self._last: dict[str, Any] = {}
        for name in ("config", "refresh_threshold"):  # obstore looks for these
            if hasattr(provide, name):
                setattr(self, name, getattr(provide, name))

    @property
    def expiry(self) -> float:
        """When the last answer expires, in seconds since 1970."""
        expiry = self._last.get("expires_at")
        return expiry.timestamp() if expiry else math.inf

    def __call__(self) -> Any:
        try:
            found = self._provide()
        except Exception as error:
            return self._last_or_raise(error)
        if inspect.isawaitable(found):
            return self._await(found)
        self._last = found
        return found

    async def _await(self, found: Awaitable[Any]) -> Any:
        try:
            self._last = await found
        except Exception as error:
            return self._last_or_raise(error)
        return self._last

    def _last_or_raise(self, error: Exception) -> Any:
        if (expiry := self._last.get("expires_at")) and expiry > datetime.now(UTC):
            return self._last
        raise error
