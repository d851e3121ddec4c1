"""A response whose body is at hand, written in one system call and with no copy.

It stands in for `web.Response`, which builds more than a small answer needs: with that, `/raw`
serves a sixth fewer small files a second.
"""

import functools
import time
from email.utils import formatdate
from http import HTTPStatus

from aiohttp import HttpVersion11, web

from shardwise.store.contract import Buffer

_STATUS_LINES = {int(code): f"HTTP/1.1 {code:d} {code.phrase}\r\n" for code in HTTPStatus}


@functools.lru_cache(1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)


class SmallResponse:
    """A response that is written at once. No header holds a client's text, so none is checked."""

    __slots__ = ("_body", "_headers", "_request", "keep_alive", "status")

    def __init__(self, status: int, headers: dict[str, str], body: Buffer) -> None:
        self.status, self._headers, self._body = status, headers, body

    def for_aiohttp(self) -> web.Response:
        """The same as a response that middleware can work with."""
        return web.Response(
            status=self.status, headers=self._headers, body=bytes(self._body) or None
        )

    async def prepare(self, request: web.BaseRequest) -> None:
        self._request, self.keep_alive = request, request.keep_alive

    async def write_eof(self) -> None:
        request, headers = self._request, self._headers
        if not self.keep_alive or request.version != HttpVersion11:
            headers["Connection"] = "keep-alive" if self.keep_alive else "close"
        fields = "\r\n".join(map(": ".join, headers.items()))
        head = f"{_STATUS_LINES[self.status]}Date: {_date(int(time.time()))}\r\n{fields}\r\n\r\n"
        if (transport := request.transport) is None or transport.is_closing():
            raise ConnectionResetError
        transport.writelines((head.encode(errors="surrogateescape"), self._body))
        self._body = b""  # an idle connection keeps its last response
        if transport.get_write_buffer_size():
            await request.writer.drain()
