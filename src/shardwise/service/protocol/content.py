"""Sending an object, or ranges of it, wherever its bytes come from."""

import contextlib
import hashlib
import secrets
from collections.abc import Callable

from isal import igzip

from shardwise.concurrency import runtime
from shardwise.service.protocol.exchange import PIECE, Exchange, HTTPError, Pieces, Response
from shardwise.service.protocol.ranges import GZIP_MARK, MOST_RANGES, Range
from shardwise.service.protocol.small_response import SmallResponse
from shardwise.store.blocking import BufferReader, ObjectReader
from shardwise.store.contract import Buffer

BINARY, JSON = "application/octet-stream", "application/json"
WORTH_COMPRESSING = 1024  # bytes of JSON


class ResponsePlan:
    """The status, headers and ranges that answer a request for one version of an object."""

    def __init__(self, exchange: Exchange, size: int | None, version: str | None, kind: str):
        self._exchange, self.size = exchange, size
        etag = version if not version or version[0] == '"' else f'"{version}"'
        self.status, self.ranges = exchange.asked().decide(size, etag)
        self.headers = {"ETag": etag} if etag else {}
        self.has_body = self.status != 304 and not exchange.head
        if kind == JSON:
            self.headers["Vary"] = f"{exchange.headers.get('Vary', 'Origin')}, Accept-Encoding"
        if self.status == 304:
            return
        if self.status == 412:
            raise HTTPError(412, "the object is not at a version that If-Match names", self.headers)
        if self.status == 416:
            raise HTTPError(
                416,
                f"Range must list 1 to {MOST_RANGES} valid ranges, one within the {size} bytes",
                {"Content-Range": f"bytes */{size}"},
            )
        self.headers["Content-Type"] = kind
        self.headers["Accept-Ranges"] = "bytes"
        if len(self.ranges) == 1:
            self.headers["Content-Range"] = self._content_range(*self.ranges[0])
        elif exchange.head and size is not None:
            self.headers["Content-Length"] = str(size)

    def _content_range(self, start: int, stop: int) -> str:
        return f"bytes {start}-{stop - 1}/{self.size}"

    def at_once(self, reader: ObjectReader | None = None) -> SmallResponse | None:
        """The response, if it has no body or a small one that is at hand."""
        if not self.has_body:
            return self._exchange.reply(self.status, self.headers)
        if reader is not None and len(self.ranges) < 2:
            start, stop = self.ranges[0] if self.ranges else (0, reader.size)
            if stop - start <= PIECE:
                data = bytes(reader.read(start, stop))  # a view would keep a whole slice alive
                return self._exchange.reply(self.status, self.headers, data)
        return None

    async def send(self, read: Callable[[Range | None], Pieces]) -> Response:
        """Streams the answer. `read` gives a range's bytes, or for None all."""
        if len(self.ranges) < 2:
            only = self.ranges[0] if self.ranges else None
            length = only[1] - only[0] if only else self.size
            return await self._exchange.stream(self.status, self.headers, length, read(only))
        boundary, kind = secrets.token_hex(16), self.headers["Content-Type"]
        heads = [
            f"\r\n--{boundary}\r\nContent-Type: {kind}\r\n"
            f"Content-Range: {self._content_range(*part)}\r\n\r\n".encode()
            for part in self.ranges
        ]
        heads[0], end = heads[0].lstrip(), f"\r\n--{boundary}--\r\n".encode()

        async def parts() -> Pieces:
            for head, part in zip(heads, self.ranges):
                yield head
                async with contextlib.aclosing(read(part)) as pieces:
                    async for piece in pieces:
                        yield piece
            yield end

        length = sum(map(len, [*heads, end])) + sum(stop - start for start, stop in self.ranges)
        headers = self.headers | {"Content-Type": f"multipart/byteranges; boundary={boundary}"}
        return await self._exchange.stream(206, headers, length, parts())


async def send_reader(
    exchange: Exchange, reader: ObjectReader, kind: str, headers: dict[str, str] | None = None
) -> Response:
    async def read(part: Range | None) -> Pieces:
        start, stop = part or (0, reader.size)
        for at in range(start, stop, PIECE):
            yield reader.read(at, min(at + PIECE, stop))

    plan = ResponsePlan(exchange, reader.size, reader.version, kind)
    plan.headers |= headers or {}
    response = plan.at_once(reader)
    return await plan.send(read) if response is None else response


async def send_bytes(
    exchange: Exchange,
    data: Buffer,
    kind: str,
    headers: dict[str, str] | None = None,
    version: str | None = None,
) -> Response:
    """Sends bytes from memory.

    Without a version the ETag is a digest: replicas agree, and it outlives a shard's rewrite.
    """
    compresses = kind == JSON and len(data) >= WORTH_COMPRESSING and exchange.takes_gzip

    def prepare() -> BufferReader:
        body = igzip.compress(data, 1, mtime=0) if compresses else data
        return BufferReader(body, version or version_of(data, headers))

    reader = prepare() if len(data) <= PIECE else await runtime.current().work(prepare)
    if compresses:
        etag = (reader.version or "").strip('"')
        headers = (headers or {}) | {"Content-Encoding": "gzip", "ETag": f'"{etag}{GZIP_MARK}"'}
    return await send_reader(exchange, reader, kind, headers)


def version_of(data: Buffer, headers: dict[str, str] | None = None) -> str:
    digest = hashlib.sha256(repr(headers).encode())
    digest.update(data)
    return digest.hexdigest()[:32]
