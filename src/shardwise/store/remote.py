"""What the remote backends have in common: options, and the meaning of a status."""

import contextlib
import email.utils
import functools
import os
import re
import time
from collections.abc import AsyncIterator, Collection, Mapping
from typing import Any

from shardwise.errors import (
    AccessDeniedError,
    ConflictError,
    InvalidArgumentError,
    NotFoundError,
    StoreError,
    ThrottledError,
    TransientError,
)
from shardwise.store.contract import Buffer, ObjectInfo, Reply

CONNECT_TIMEOUT = 10
SILENCE_TIMEOUT = 30
"""Seconds that a read waits for its next byte."""
_SECRET = re.compile(r"(://)(?:[^\s/]*@)?([^\s'\"?]*)(?:\?[^\s'\"]*)?")


class GaveUpError(TransientError):
    """A transient error whose retries are used up, so no caller should retry it again."""


class HeldReply(Reply):
    """A reply whose body is already in memory."""

    def __init__(self, info: ObjectInfo, start: int, body: Buffer = b"") -> None:
        self.info, self.start, self._body = info, start, body

    async def stream(self) -> AsyncIterator[Buffer]:
        if self._body:
            yield self._body


def empty_reply(name: str, info: ObjectInfo, start: int, pinned: str | None) -> Reply:
    """The answer to a range that holds no byte, which HTTP has no way to ask for."""
    if pinned not in (None, info.version):
        raise changed(name)
    return HeldReply(info, max(0, start if info.size is None else min(start, info.size)))


def changed(name: str) -> ConflictError:
    return ConflictError(f"{name}: changed since it was last read")


def missing(name: str, pinned: bool) -> StoreError:
    """The error for an absent object. If the request named a version, that is a conflict."""
    return changed(name) if pinned else NotFoundError(f"{name}: not found")


def refusal(name: str, status: int, detail: str, reading: bool, advice: str = "") -> StoreError:
    """The error for a status that does not mean "no such key"."""
    message = f"{name}: HTTP {status} {detail}".rstrip()
    if status in (429, 503):
        return ThrottledError(message)
    if status == 408 or (status >= 500 and status not in (501, 505)):
        return TransientError(message)
    if status in (409, 412):
        return ConflictError(message)
    if status == 403 and reading:
        advice += (
            ". A host that may not be listed answers so for a key that is merely absent; if that "
            'is the case here, pass storage_options={"forbidden_as_missing": True} '
            "or --forbidden-as-missing"
        )
    if status in (401, 403):
        return AccessDeniedError(message.removesuffix(".") + advice)
    return StoreError(message)


def check_options(url: str, options: Mapping[str, Any], known: Collection[str]) -> None:
    for name, value in options.items():
        if name not in known:
            raise InvalidArgumentError(
                f"{url}: unknown storage option {name!r}; known are {', '.join(sorted(known))}"
            )
        if name.endswith(("client_options", "headers")) and not isinstance(value, Mapping):
            raise InvalidArgumentError(f"{url}: the storage option {name!r} must be a dict")
        # obstore panics on a header that holds a line break. Only the key file's JSON may.
        if isinstance(value, str) and not value.isprintable() and name != "service_account_key":
            raise InvalidArgumentError(f"{url}: the storage option {name!r} must be one line")


def without_secrets(message: str) -> str:
    """Takes the login and the query out of each URL in another library's message."""
    return _SECRET.sub(r"\1\2", message)


def copied(value: Any) -> Any:
    """A copy of an option's nested dicts, so that the caller's later changes have no effect."""
    if isinstance(value, Mapping) and not callable(value):
        return {name: copied(inner) for name, inner in value.items()}
    return value


def is_on(value: object) -> bool:
    """A flag, which may be text from the environment or from a configuration file."""
    return str(value).lower() in ("true", "1", "yes", "on")


def seconds_to_wait(retry_after: str) -> float | None:
    if retry_after.isdecimal():
        return float(retry_after)
    return None if (then := timestamp(retry_after)) is None else max(0, then - time.time())


@functools.lru_cache(256)
def timestamp(date: str | bytes) -> float | None:
    """The seconds since 1970 of an HTTP date, or None if it is not one."""
    with contextlib.suppress(ValueError, OverflowError):
        return email.utils.parsedate_to_datetime(os.fsdecode(date)).timestamp()
    return None
