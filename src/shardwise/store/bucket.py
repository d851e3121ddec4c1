"""The contract on a cloud bucket, through obstore. Its methods run on the runtime's loop."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, ClassVar, Literal

import obstore

from shardwise.errors import InvalidArgumentError, TransientError
from shardwise.store import forked
from shardwise.store.clients import BucketClients
from shardwise.store.contract import Body, Buffer, Entry, ObjectInfo, Reply, Store
from shardwise.store.failures import Failure
from shardwise.store.remote import (
    SILENCE_TIMEOUT,
    changed,
    empty_reply,
)
from shardwise.store.upload import MIN_PART, Streamed, Upload

_STREAM_PIECE = 256 << 10
_SMALL_BODY = 2 * MIN_PART  # up to here, one PUT beats the three round trips of a multipart upload
_SLOWEST_UPLOAD = 32 << 10  # bytes a second


class BucketStore(BucketClients):
    _version_field: ClassVar[Literal["e_tag", "version"]]
    _largest_put: ClassVar[int]

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        if forked.obstore_hangs:
            return await forked.Forwarded(self).read(key, start, stop, version=version)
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
        client = await self._client("read")
        try:
            result = await obstore.get_async(client, key, options=options)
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
        if version is not None and version != meta[self._version_field]:
            del result  # hangs up
            raise changed(self.locate(key))
        return _BucketReply(self, key, result, ObjectInfo(meta["size"], meta[self._version_field]))

    async def head(self, key: str) -> ObjectInfo:
        if forked.obstore_hangs:
            return await forked.Forwarded(self).head(key)
        return await self._head(key, None)

    async def _head(self, key: str, version: str | None) -> ObjectInfo:
        client = await self._client("read")
        try:
            meta = await obstore.head_async(client, key)
        except Exception as error:
            raise await self._error(error, client, key, True, version is not None) from None
        if version not in (None, meta[self._version_field]):
            raise changed(self.locate(key))
        return ObjectInfo(meta["size"], meta[self._version_field])

    async def write(
        self, key: str, body: Body, *, if_absent: bool = False, version: str | None = None
    ) -> str | None:
        if forked.obstore_hangs:
            return await forked.Forwarded(self).write(
                key, body, if_absent=if_absent, version=version
            )
        mode: Any = "create" if if_absent else version and {self._version_field: version}
        if not isinstance(body, AsyncIterable):
            buffers = [body] if isinstance(body, Buffer) else [*body]
            if sum(map(len, buffers)) <= self._largest_put:
                return await self._put(key, buffers, mode)
            body = Streamed(buffers)
        upload = Upload(body)
        if await upload.ends_within(self._largest_put if mode else _SMALL_BODY):
            return await self._put(key, upload.taken, mode)
        if mode:
            raise InvalidArgumentError(
                f"{self.locate(key)}: a conditional write is one PUT, which holds at most "
                f"{self._largest_put:,} bytes here; write whole shards, or use smaller ones"
            )
        client = await self._client("multipart")
        put = await upload.send(client, key, self.locate(key))
        try:
            written: str | None = put.result()[self._version_field]
        except Exception as error:
            raise await self._error(error, client, key) from None
        return written

    async def _put(self, key: str, buffers: list[Buffer], mode: Any) -> str | None:
        client = await self._client("write")
        try:
            async with asyncio.timeout(120 + sum(map(len, buffers)) / _SLOWEST_UPLOAD):
                result = await obstore.put_async(
                    client, key, buffers, mode=mode or None, use_multipart=False
                )
        except TimeoutError:
            raise TransientError(f"{self.locate(key)}: the write timed out") from None
        except Exception as error:
            raise await self._error(error, client, key, pinned=isinstance(mode, dict)) from None
        return result[self._version_field]

    async def delete(self, key: str) -> None:
        if forked.obstore_hangs:
            return await forked.Forwarded(self).delete(key)
        client = await self._client("write")
        try:
            async with asyncio.timeout(SILENCE_TIMEOUT):
                await obstore.delete_async(client, key)
        except TimeoutError:
            raise TransientError(f"{self.locate(key)}: the delete timed out") from None
        except Exception as error:
            if not isinstance(error, FileNotFoundError) or Failure.of(error).code == "NoSuchBucket":
                raise await self._error(error, client, key) from None

    def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        if forked.obstore_hangs:
            return forked.Forwarded(self).list(prefix, recursive=recursive)
        return self._list(prefix, recursive)

    async def _list(self, prefix: str, recursive: bool) -> AsyncIterator[Entry]:
        client = await self._client("read")
        itself = prefix.strip("/")  # consoles mark a folder with an object of its name
        try:
            if recursive:
                async for page in obstore.list(client, prefix, chunk_size=1000):
                    for meta in page:
                        if meta["path"] != itself:
                            yield Entry(meta["path"], meta["size"])
                return
            found = await obstore.list_with_delimiter_async(client, prefix)
        except Exception as error:
            raise await self._error(error, client, prefix) from None
        for folder in found["common_prefixes"]:
            yield Entry(f"{folder}/", 0)
        for meta in found["objects"]:
            if meta["path"] != itself:
                yield Entry(meta["path"], meta["size"])


class _BucketReply(Reply):
    def __init__(self, store: Store, key: str, result: Any, info: ObjectInfo) -> None:
        self._store, self._key, self._source, self.info = store, key, result, info
        self.start, stop = result.range
        self._length = stop - self.start

    async def read(self) -> Buffer:
        try:
            body = memoryview(await self._source.bytes_async())
        except obstore.exceptions.BaseError as error:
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
        except obstore.exceptions.BaseError as error:
            raise self._cut_short(Failure.of(error).detail) from None
        finally:
            self.close()
        if came != self._length:
            raise self._cut_short(f"{came} of {self._length} bytes came")

    def close(self) -> None:
        self._source = None  # obstore hangs up when the last reference goes

    def _cut_short(self, cause: str) -> TransientError:
        return TransientError(f"{self._store.locate(self._key)}: the body was cut short: {cause}")
