"""The contract on a cloud bucket, through obstore. Its methods run on the runtime's loop."""

import asyncio
import functools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Mapping
from typing import Any, ClassVar, Literal

from shardwise.concurrency.tasks import gather
from shardwise.errors import (
    AccessDeniedError,
    ConflictError,
    NotFoundError,
    StoreError,
    TransientError,
)
from shardwise.store.bucket import extension
from shardwise.store.bucket.clients import PAGE_RETRIES, BucketClients
from shardwise.store.bucket.conditions import Condition, TooLargeForConditionsError
from shardwise.store.bucket.failures import Failure, request_of
from shardwise.store.bucket.targets import Targets, Wanted
from shardwise.store.bucket.upload import MIN_PART, Streamed, Upload
from shardwise.store.contract import (
    Body,
    Buffer,
    Entry,
    ObjectInfo,
    Reply,
    Store,
    Versioned,
    folders_above,
)
from shardwise.store.denials import NO_BUCKET
from shardwise.store.direct import DirectStore, Target, if_match
from shardwise.store.features import Features
from shardwise.store.remote import SILENCE_TIMEOUT, GaveUpError, changed, empty_reply

_STREAM_PIECE = 256 << 10
_SMALL_BODY = 2 * MIN_PART  # up to here, one PUT beats the three round trips of a multipart upload
_JOINED = 512 << 10  # up to here, joining a body's buffers costs less than sending each
_SLOWEST_UPLOAD = 32 << 10  # bytes a second
_SLOWEST_COPY = 4 << 20
# Equal bytes have equal ETags, so one may come back; but then Last-Modified, in seconds, moves on.
_STUCK_AFTER = 3.0


class _VersionRefusedError(ConflictError):
    """A 412 to a write. It may be a real conflict, or a store that mishandles If-Match."""


class BucketStore(BucketClients, DirectStore):
    _version_field: ClassVar[Literal["e_tag", "version"]]
    _largest_put: ClassVar[int]
    _suffix_ranges: ClassVar[bool] = True
    _copies_later: ClassVar[bool] = False
    """It may answer a copy first, and show an empty object until that is done."""
    _attributes: ClassVar[dict[str, str] | None] = None

    def _may_lack_conditions(self) -> bool:
        return False

    def features(self) -> Features:
        address = (self._address or "").rpartition("@")[2]
        return Features(
            (self._identity, self._forbidden_as_missing),
            f"{self.url} {address} {self._forbidden_as_missing}",
            largest_conditional_write=self._largest_put,
            suffix_ranges=self._suffix_ranges,
            check_conditions=self.check_conditions,
            revives=self._revives,
            copy=self.copy,
            direct=self,
        )

    def _revives(self) -> bool:
        return self._connection().conditions.revives

    def target(self, method: str, key: str) -> Target | str | None:
        if self._forbidden_as_missing:
            return "the option forbidden_as_missing is set"
        targets: Targets | str | None = self._ref.get().clients.get("lean")
        return targets.target(method, key) if isinstance(targets, Targets) else targets

    async def prepare(self, wanted: Wanted) -> None:
        if isinstance(targets := await self._client("lean"), Targets):
            await targets.prepare(wanted)

    def condition(self, version: str) -> bytes:
        return if_match(version) if self._version_field == "e_tag" else b""

    def version_in(
        self, key: str, headers: Mapping[bytes, bytes], size: int, pinned: str | None
    ) -> str | None:
        version = headers.get(b"etag" if self._version_field == "e_tag" else b"x-goog-generation")
        return None if version is None else version.decode("latin-1")

    def changed(self, key: str, version: str) -> ConflictError:
        return changed(self.locate(key))

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        options: Any = {}
        if stop is not None:
            if stop <= start:
                return empty_reply(self.locate(key), await self._head(key, version), start, version)
            options["range"] = (start, stop)
        elif start:
            options["range"] = {"offset": start} if start > 0 else {"suffix": -start}
        # GCS is pinned by the comparison below alone: obstore could only ask for that very
        # generation, which a versioned bucket serves even when it is stale.
        if version is not None and self._version_field == "e_tag":
            options["if_match"] = version
        if (client := self._ref.get().clients.get("read")) is None:
            client = await self._client("read")
        try:
            result = await extension.obstore.get_async(client, key, options=options)
        except Exception as error:
            failure = Failure.of(error)
            if failure.bad_range:
                info = await self._head(key, version)
                if (info.size or 0) <= max(start, 0):
                    return empty_reply(self.locate(key), info, start, version)
                if failure.status == 416:
                    raise TransientError(f"{self.locate(key)}: grew while being read") from None
            raise await self._error(error, client, key, True, version is not None) from None
        meta = result.meta
        found = meta[self._version_field]
        if version is not None and version != found:
            del result  # hangs up
            raise changed(self.locate(key))
        return _BucketReply(self, key, result, ObjectInfo(meta["size"], found), meta)

    async def head(self, key: str) -> ObjectInfo:
        return await self._head(key, None)

    async def _head(self, key: str, version: str | None) -> ObjectInfo:
        meta = await self._describe(key, version is not None)
        if version not in (None, meta[self._version_field]):
            raise changed(self.locate(key))
        return ObjectInfo(meta["size"], meta[self._version_field])

    async def _describe(self, key: str, pinned: bool) -> Any:
        client = await self._client("read")
        exceptions = extension.obstore.exceptions
        try:
            try:
                return await extension.obstore.head_async(client, key)
            except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError):
                # Only the reply to a GET has a body, which may state a cause.
                return (await extension.obstore.get_async(client, key)).meta
        except Exception as error:
            raise await self._error(error, client, key, True, pinned) from None

    async def check_conditions(self, key: str) -> None:
        """Raise `NoConditionsError` unless conditional writes beside `key` may be relied on."""
        conditions = self._connection().conditions
        if self._may_lack_conditions() and not conditions.lacking:
            await self._client("write")  # finding credentials may switch to another connection
            conditions = self._connection().conditions
            await conditions.probe(key, self._put, self.delete, self._fetch)
        conditions.require(self.locate(key), "If-Match", "If-None-Match")

    async def _fetch(self, key: str) -> Buffer:
        return await (await self.read(key)).read()

    async def write(
        self, key: str, body: Body, *, if_absent: bool = False, version: str | None = None
    ) -> str | None:
        version = None if if_absent else version
        if conditional := if_absent or bool(version):
            self._connection().conditions.require(self.locate(key), _condition(if_absent))
        if not isinstance(body, AsyncIterable):
            buffers = [body] if isinstance(body, Buffer) else [*body]
            if sum(map(len, buffers)) <= self._largest_put:
                return await self._write_whole(key, buffers, if_absent, version)
            body = Streamed(buffers)
        upload = Upload(body)
        if await upload.ends_within(self._largest_put if conditional else _SMALL_BODY):
            return await self._write_whole(key, upload.taken, if_absent, version)
        if conditional:
            raise TooLargeForConditionsError.because(
                f"{self.locate(key)}: a conditional write is one PUT, which holds at most "
                f"{self._largest_put:,} bytes here; write whole shards, or use smaller ones"
            )
        client = await self._client("multipart")
        send = functools.partial(
            extension.obstore.put_async, client, key, attributes=self._attributes
        )
        put = await upload.send(send, self.locate(key))
        try:
            written: str | None = put.result()[self._version_field]
        except Exception as error:
            if request_of(error)[0] == "DELETE":
                # The abort's error hides the first. The upload had begun, so a retry may work.
                raise TransientError(
                    f"{self.locate(key)}: a part of the upload failed, and its other parts could "
                    f"not be removed: {Failure.of(error).detail}"
                ) from None
            raise await self._error(error, client, key) from None
        return written

    async def _write_whole(
        self, key: str, buffers: list[Buffer], if_absent: bool, version: str | None
    ) -> str | None:
        if if_absent:
            return await self._create(key, buffers)
        if not version:
            return await self._put(key, buffers, False, None)
        await self._client("write")  # finding credentials may switch to another connection
        conditions = self._connection().conditions
        if conditions.revives:  # so that only a deletion at this very moment could go unnoticed
            await self._head(key, version)
        spelled = conditions.spell(version)
        try:
            written = await self._put(key, buffers, False, spelled)
        except _VersionRefusedError:
            if (other := await self._respelled(key, version, spelled)) is None:
                raise changed(self.locate(key)) from None
            written = await self._put(key, buffers, False, other)
            conditions.unquoted = other != version
        conditions.swaps = True
        conditions.note_change(key)
        return written

    async def _create(self, key: str, buffers: list[Buffer]) -> str | None:
        try:
            return await self._put(key, buffers, True, None)
        except ConflictError:
            conditions = self._connection().conditions
            # A writer retries only after finding the key free, so a second refusal is suspect.
            if self._may_lack_conditions() and conditions.refused_before(key, "absent"):
                await conditions.probe(key, self._put, self.delete, self._fetch)
                conditions.require(self.locate(key), "If-None-Match")
            raise

    async def _respelled(self, key: str, version: str, refused: str | None) -> str | None:
        """After a 412: another spelling to try, or None if another writer came first.

        Raises if trying again cannot help.
        """
        conditions = self._connection().conditions
        unproven = self._may_lack_conditions() and not conditions.swaps
        if refused != conditions.spell(version):  # another write has found out meanwhile
            return conditions.spell(version)
        if not (conditions.refused_before(key, version) or unproven):
            return None
        try:
            meta = await self._describe(key, pinned=True)
            if meta[self._version_field] != version:
                conditions.note_change(key)
                return None
            if unproven:
                await conditions.probe(key, self._put, self.delete, self._fetch)
        except StoreError:
            return None  # whatever failed here, the write itself did not land
        conditions.require(self.locate(key), "If-Match")
        waited = conditions.unchanged_for(key, version, meta["last_modified"])
        if waited > _STUCK_AFTER or self._version_field == "version":  # generations never recur
            raise StoreError(
                f"{self.locate(key)}: the store answers 412 to a write, yet its reads show that "
                "the version has not changed. A cache may be serving an old copy: store the "
                "object with Cache-Control: no-cache, or use an endpoint without a cache"
            )
        other = conditions.spell(version) if conditions.swaps else version.strip('"')
        return None if other == refused else other

    async def _put(
        self, key: str, buffers: list[Buffer], if_absent: bool, version: str | None
    ) -> str | None:
        client = await self._client("write")
        mode: Any = "create" if if_absent else version and {self._version_field: version}
        if (size := sum(map(len, buffers))) <= _JOINED:
            buffers = [b"".join(buffers)]
        try:
            async with asyncio.timeout(120 + size / _SLOWEST_UPLOAD):
                result = await extension.obstore.put_async(
                    client,
                    key,
                    buffers,
                    mode=mode or None,
                    use_multipart=False,
                    attributes=self._attributes,
                )
        except TimeoutError:
            raise TransientError(f"{self.locate(key)}: the write timed out") from None
        except Exception as error:
            failure, conditions = Failure.of(error), self._connection().conditions
            if mode and (failure.not_implemented or isinstance(error, NotImplementedError)):
                conditions.lacking[_condition(if_absent)] = "does not implement the condition"
                raise conditions.refusal(self.locate(key), _condition(if_absent)) from None
            if version and failure.status == 412 and "Lease" not in failure.code:
                raise _VersionRefusedError(*changed(self.locate(key)).args) from None
            raise await self._error(error, client, key, pinned=bool(version)) from None
        return result[self._version_field]

    async def copy(self, key: str, new_key: str, size: int) -> bool:
        """The bucket's own copy, which takes no more than one PUT does."""
        if size > self._largest_put:
            return False
        client = await self._client("write")
        try:
            async with asyncio.timeout(120 + size / _SLOWEST_COPY):
                await extension.obstore.copy_async(client, key, new_key, overwrite=True)
                # A look-alike of S3 may take the request for a PUT of nothing.
                while (await self._head(new_key, None)).size != size:
                    if not self._copies_later:
                        return False
                    await asyncio.sleep(0.5)
        except TimeoutError:
            raise StoreError(f"{self.locate(new_key)}: the copy timed out") from None
        except StoreError:
            raise
        except Exception as error:
            if Failure.of(error).not_implemented:
                return False
            raise await self._error(error, client, key) from None
        return True

    async def delete(self, key: str) -> None:
        client = await self._client("write")
        try:
            async with asyncio.timeout(SILENCE_TIMEOUT):
                await extension.obstore.delete_async(client, key)
        except TimeoutError:
            raise TransientError(f"{self.locate(key)}: the delete timed out") from None
        except Exception as error:
            if not isinstance(error, FileNotFoundError) or Failure.of(error).code in NO_BUCKET:
                raise await self._error(error, client, key) from None

    def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        return _without_markers(self._list(prefix, recursive), self._exists)

    async def _exists(self, key: str) -> bool:
        try:
            await self.head(key)
        except NotFoundError:
            return False
        except AccessDeniedError:  # whoever needs it will be told so
            pass
        return True

    async def _list(self, prefix: str, recursive: bool) -> AsyncIterator[Entry]:
        client = await self._client("list")
        itself = prefix.strip("/")  # consoles mark a folder with an object of its name
        try:
            if recursive:
                async for page in extension.obstore.list(client, prefix, chunk_size=1000):
                    for meta in page:
                        if meta["path"] != itself:
                            yield Versioned(meta["path"], meta["size"], meta["e_tag"])
                return
            found = await extension.obstore.list_with_delimiter_async(client, prefix)
        except Exception as error:
            ours = await self._error(error, client, prefix)
            if isinstance(ours, TransientError) and request_of(error)[1] == PAGE_RETRIES:
                ours = GaveUpError(f"{ours} (gave up after {PAGE_RETRIES + 1} attempts)")
            raise ours from None
        for folder in found["common_prefixes"]:
            yield Entry(f"{folder}/", 0)
        for meta in found["objects"]:
            if meta["path"] != itself:
                yield Entry(meta["path"], meta["size"])


def _condition(if_absent: bool) -> Condition:
    return "If-None-Match" if if_absent else "If-Match"


class _BucketReply(Reply):
    def __init__(self, store: Store, key: str, result: Any, info: ObjectInfo, meta: Any) -> None:
        self.modified = meta["last_modified"].timestamp() or None  # 0 stands for no header
        self._store, self._key, self._source, self.info = store, key, result, info
        self.start, stop = result.range
        self._length = stop - self.start

    async def read(self) -> Buffer:
        try:
            body = memoryview(await self._source.bytes_async())
        except extension.obstore.exceptions.BaseError as error:
            raise self._cut_short(Failure.of(error).detail) from None
        if len(body) != self._length:
            raise self._cut_short(f"{len(body)} of {self._length} bytes came")
        return body

    async def stream(self) -> AsyncIterator[Buffer]:
        self._source, came = self._source.stream(_STREAM_PIECE), 0
        try:
            while (piece := await anext(self._source, None)) is not None:
                came += len(piece)
                yield piece
        except extension.obstore.exceptions.BaseError as error:
            raise self._cut_short(Failure.of(error).detail) from None
        finally:
            self.close()
        if came != self._length:
            raise self._cut_short(f"{came} of {self._length} bytes came")

    def close(self) -> None:
        self._source = None  # obstore hangs up when the last reference goes

    def _cut_short(self, cause: str) -> TransientError:
        return TransientError(f"{self._store.locate(self._key)}: the body was cut short: {cause}")


async def _without_markers(
    entries: AsyncIterator[Entry], exists: Callable[[str], Coroutine[Any, Any, bool]]
) -> AsyncIterator[Entry]:
    """Drops the objects that stand for folders from a listing.

    Consoles mark a folder with an empty object whose key ends in a slash, which obstore drops.
    Hadoop and older tools for Azure use the folder's bare name, or add a suffix to it. An empty
    object is a marker if there is anything below its name, or it cannot be read.
    """
    folders, empty, last = set[str](), list[str](), ""
    async for entry in entries:
        if (folder := entry.key.rpartition("/")[0]) != last:
            folders.update(folders_above(entry.key))
            last = folder
        if entry.size or entry.key.endswith("/"):
            yield entry
        elif not entry.key.endswith("_$folder$"):
            empty.append(entry.key)
    empty = [key for key in empty if key not in folders]
    for key, is_object in zip(empty, await gather(exists, empty)):
        if is_object:
            yield Entry(key, 0)
