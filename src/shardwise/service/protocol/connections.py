"""A server with a limit on open connections, at which an idle one gives way to a new one."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from shardwise.service.protocol.exchange import Response

_Connection = web.RequestHandler


class LimitedServer(web.Server):
    """A connection is idle unless the handler is running for it, whatever it has sent so far."""

    def __init__(
        self, handler: Callable[[web.BaseRequest], Awaitable[Response]], most: int, **options: Any
    ) -> None:
        super().__init__(self._handle, **options)  # type: ignore[arg-type]  # see SmallResponse
        self._handler, self._most = handler, most
        self._open: dict[_Connection, tuple[str, asyncio.Transport]] = {}
        self._idle: dict[str, dict[_Connection, None]] = {}  # by address, the oldest first

    def connection_made(self, handler: _Connection, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if len(self._open) >= self._most and self._idle:
            of_one_address = max(self._idle.values(), key=len)
            oldest = next(iter(of_one_address))
            self._end_idleness(oldest)
            self._open.pop(oldest)[1].abort()
        address, *_ = transport.get_extra_info("peername") or [""]
        self._open[handler] = address, transport
        self._begin_idleness(handler)

    def connection_lost(self, handler: _Connection, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._end_idleness(handler)
        self._open.pop(handler, None)

    async def _handle(self, request: web.BaseRequest) -> Response:
        self._end_idleness(connection := request.protocol)
        try:
            return await self._handler(request)
        finally:
            self._begin_idleness(connection)

    def _begin_idleness(self, connection: _Connection) -> None:
        if known := self._open.get(connection):
            self._idle.setdefault(known[0], {})[connection] = None

    def _end_idleness(self, connection: _Connection) -> None:
        if (known := self._open.get(connection)) and (idle := self._idle.get(known[0])):
            idle.pop(connection, None)
            if not idle:
                del self._idle[known[0]]
