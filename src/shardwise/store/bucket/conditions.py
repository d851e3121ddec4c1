"""What a process learns about a bucket's conditional writes, which look-alikes of S3 may lack."""

import asyncio
import posixpath
import time
from collections.abc import Awaitable, Callable
from typing import Literal, TypeAlias

from shardwise.errors import ConflictError, InvalidArgumentError, StoreError, TransientError
from shardwise.format.documents import METADATA_NAMES
from shardwise.store.contract import Buffer, NoConditionsError, scratch_name

Condition: TypeAlias = Literal["If-None-Match", "If-Match"]
Put: TypeAlias = Callable[[str, list[Buffer], bool, str | None], Awaitable[str | None]]
"""One request, given the key, the body, `if_absent` and `version`."""


class TooLargeForConditionsError(NoConditionsError, InvalidArgumentError):
    """A conditional write is one PUT, and this body is more than one can hold."""


class Conditions:
    def __init__(self) -> None:
        self.lacking: dict[Condition, str] = {}
        """What the store does in place of honouring a condition."""
        self.unquoted = False
        """Some Ceph gateways match an ETag only without its quotes."""
        self.swaps = False
        """A write with If-Match has succeeded."""
        self.revives = False
        """A write with If-Match lands on a key that has been deleted, as on older MinIO."""
        self._probed = False
        self._scratch: str | None = None
        self._lock = asyncio.Lock()
        self._refused: dict[str, tuple[str, object, float]] = {}
        """By key: the version that got a 412, its Last-Modified, and when we first saw both."""

    def require(self, name: str, *conditions: Condition) -> None:
        for condition in conditions:
            if condition in self.lacking:
                raise self.refusal(name, condition)

    def refusal(self, name: str, condition: Condition) -> NoConditionsError:
        return NoConditionsError.because(
            f"{name}: this write is safe only as a conditional write, and the store "
            f"{self.lacking[condition]} ({condition})"
        )

    def spell(self, version: str | None) -> str | None:
        return version.strip('"') if version and self.unquoted else version

    async def probe(
        self,
        key: str,
        put: Put,
        delete: Callable[[str], Awaitable[None]],
        fetch: Callable[[str], Awaitable[Buffer]],
    ) -> None:
        """Try the conditions on a scratch object beside `key`, once. Raises only if transient."""
        async with self._lock:
            if self._probed:
                return
            # A repeated attempt takes the same name, and so removes what the last one left.
            scratch = self._scratch or posixpath.join(posixpath.dirname(key), scratch_name())
            self._scratch = scratch
            try:
                await delete(scratch)  # fails early for a role that could not clean up
                try:
                    await self._try_conditions(scratch, put, delete)
                finally:
                    await delete(scratch)
            except TransientError:
                raise
            except StoreError:  # `put` has noted a 501, and a denial proves nothing
                if not self.lacking and posixpath.basename(key) in METADATA_NAMES:
                    await self._try_in_place(key, put, fetch)
            self._probed = True

    async def _try_in_place(
        self, key: str, put: Put, fetch: Callable[[str], Awaitable[Buffer]]
    ) -> None:
        """Offers a file its own bytes, on a condition that a sound store must refuse."""
        try:
            await put(key, [await fetch(key)], False, f'"{"0" * 32}"')
        except TransientError:
            raise
        except StoreError:
            return
        self.lacking["If-Match"] = "ignores the condition"

    async def _try_conditions(
        self, scratch: str, put: Put, delete: Callable[[str], Awaitable[None]]
    ) -> None:
        async def lands(body: bytes, if_absent: bool, version: str | None) -> bool:
            try:
                await put(scratch, [body], if_absent, version)
            except ConflictError:
                return False
            return True

        try:
            version = await put(scratch, [b"1"], True, None)
        except (ConflictError, NoConditionsError):
            self.lacking.setdefault("If-None-Match", "answers 412 although the key is free")
            version = await put(scratch, [b"1"], False, None)
        if not version:
            return
        if not await lands(b"2", False, version):
            if not await lands(b"2", False, version := version.strip('"')):
                self.lacking["If-Match"] = "answers 412 although the version has not changed"
                return
            self.unquoted = True
        self.swaps = True
        if await lands(b"3", False, version):
            self.lacking["If-Match"] = "ignores the condition"
        if "If-None-Match" not in self.lacking and await lands(b"4", True, None):
            self.lacking["If-None-Match"] = "ignores the condition"
        if not self.lacking:
            await delete(scratch)
            self.revives = await lands(b"5", False, version)

    def note_change(self, key: str) -> None:
        self._refused.pop(key, None)

    def refused_before(self, key: str, version: str) -> bool:
        """Record a 412, and return whether the key's previous one was for the same version."""
        if key in self._refused and self._refused[key][0] == version:
            return True
        self._refused[key] = version, None, 0.0
        return False

    def unchanged_for(self, key: str, version: str, modified: object) -> float:
        """Seconds for which the key has been refused while it showed that version and time."""
        if self._refused.get(key, ())[:2] != (version, modified):
            self._refused[key] = version, modified, time.monotonic()
        return time.monotonic() - self._refused[key][2]
