"""One request, and the two ways to answer it: at once, or piece by piece."""

import asyncio
import contextlib
import json
import math
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import TypeAlias

from aiohttp import web

from shardwise.service.protocol.ranges import Asked, parse_ranges
from shardwise.service.protocol.small_response import SmallResponse
from shardwise.service.protocol.tokens import Token
from shardwise.store.contract import Buffer

PIECE = 256 << 10
CLIENT_SILENCE = 120  # seconds that a client may take nothing
STALLED = 2.0  # seconds after which such a client, or a silent store, gives way to others
_GZIP = re.compile(r"(?:^|,)\s*gzip\s*(?:,|$|;(?!\s*q=0(?:\.0*)?\s*(?:,|$)))", re.IGNORECASE)

Pieces: TypeAlias = AsyncGenerator[Buffer, None]
Response: TypeAlias = SmallResponse | web.StreamResponse
Answer: TypeAlias = SmallResponse | Coroutine[None, None, Response]


class HTTPError(Exception):
    """An error whose status and message go to the client."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers or {}


class Exchange:
    deadline: asyncio.Timeout
    """Set only for an answer that has to wait."""
    begun: web.StreamResponse | None = None
    """Set once it is too late for an error status."""
    token: Token | None = None
    link_depth = 0
    """For a request through a link: how many parts of the key the link fixes."""
    data_set = ""
    sent = 0
    waits_for_client = is_evicted = False
    before_streaming: Callable[[], Awaitable[None]] | None = None
    """Awaited once the first bytes are at hand. It can still refuse the answer, by raising."""
    _began_at = _taken_at = 0.0

    def __init__(
        self, request: web.BaseRequest, client: str | None, headers: dict[str, str], timeout: float
    ) -> None:
        self.request, self.client, self.headers, self._timeout = request, client, headers, timeout
        self.head, self.arrived_at = request.method == "HEAD", time.monotonic()
        self._range = None if self.head else request.headers.get("Range")  # defined for GET alone

    def ignore_range(self) -> None:
        self._range = None

    @property
    def takes_gzip(self) -> bool:
        """Whether the answer may be compressed. A range counts the uncompressed bytes."""
        headers = self.request.headers
        is_plain = not (self.head or "Range" in headers)
        return is_plain and bool(_GZIP.search(headers.get("Accept-Encoding", "")))

    def seconds_left(self) -> float:
        """How long the client will need to take its answer; 0 unless we are waiting for it."""
        now, transport = time.monotonic(), self.request.transport
        if not (self.begun is not None and self.waits_for_client and transport):
            return 0.0
        if transport.is_closing() or now - self._began_at < STALLED:
            return 0.0
        if now - self._taken_at > STALLED:
            return math.inf
        left = (self.begun.content_length or 0) - self.sent
        return left * (now - self._began_at) / max(1, self.sent)

    def hang_up(self) -> None:
        if self.request.transport:
            self.request.transport.abort()

    def evict(self) -> None:
        """Ends a request that waits: with a 503, or by hanging up if its answer has begun."""
        self.is_evicted = True
        if self.begun is not None:
            self.hang_up()
        elif not self.deadline.expired():
            self.deadline.reschedule(0)

    def asked(self) -> Asked:
        headers = self.request.headers
        specs = None if self._range is None else parse_ranges(self._range)
        if "If-Match" in headers or "If-None-Match" in headers or "If-Range" in headers:
            lines = (headers.getall(f"If-{name}", ()) for name in ("Match", "None-Match", "Range"))
            return Asked(specs, *(",".join(some).strip() if some else None for some in lines))
        return Asked(specs)

    def reply(self, status: int, headers: dict[str, str], body: Buffer = b"") -> SmallResponse:
        headers = self.headers | headers
        if body or not (self.head or status in (204, 304)):
            headers["Content-Length"] = str(len(body))
        if self.head:
            return SmallResponse(status, headers, b"")
        self.sent = len(body)
        return SmallResponse(status, headers, body)

    def reply_json(
        self, value: object, status: int = 200, headers: dict[str, str] | None = None
    ) -> SmallResponse:
        fixed = {"Content-Type": "application/json", "Cache-Control": "no-store"}
        return self.reply(status, fixed | (headers or {}), json.dumps(value).encode() + b"\n")

    async def stream(
        self, status: int, headers: dict[str, str], length: int | None, pieces: Pieces
    ) -> Response:
        """The headers wait for the first bytes, so that an early failure still gets its status."""
        async with contextlib.aclosing(pieces):
            first: Buffer = b""
            async for piece in pieces:
                first = b"".join([first, piece]) if first else piece
                if len(first) > PIECE or (len(first) == PIECE and length != PIECE):
                    break
            else:
                self._check_length(len(first), length)
                return self.reply(status, headers, bytes(first))  # a view may hold much more
            if self.before_streaming:
                await self.before_streaming()
            response = web.StreamResponse(status=status, headers=self.headers | headers)
            response.content_length = length
            self.begun, self._began_at, self.sent = response, time.monotonic(), 0
            await response.prepare(self.request)
            await self._write(response, first)
            del first
            async for piece in pieces:
                await self._write(response, piece)
        self._check_length(self.sent, length)
        return response

    async def _write(self, response: web.StreamResponse, data: Buffer) -> None:
        now, view = asyncio.get_running_loop().time, memoryview(data)
        self.waits_for_client = True
        for at in range(0, len(view), PIECE):
            self.deadline.reschedule(now() + CLIENT_SILENCE)
            self._taken_at = time.monotonic()
            await response.write(piece := view[at : at + PIECE])
            self.sent += len(piece)
            await asyncio.sleep(0)  # a fast client must not keep the loop to itself
        self.waits_for_client = False
        self.deadline.reschedule(now() + self._timeout)

    @staticmethod
    def _check_length(found: int, promised: int | None) -> None:
        if promised not in (None, found):
            raise HTTPError(502, f"the store sent {found} bytes in place of {promised}")
