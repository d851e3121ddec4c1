"""A server with a limit on open connections, at which an idle one gives way to a new one."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from shardwise.service.protocol.exchange import Response

_Connection = web.RequestHandler


class _Address:
    def __init__(self) -> None:
        self.idle: dict[_Connection, None] = {}  # the oldest first


class LimitedServer(web.Server):
    """A connection is idle unless the handler is running for it, whatever it has sent so far."""

    def __init__(
        self, handler: Callable[[web.BaseRequest], Awaitable[Response]], most: int, **options: Any
    ) -> None:
        super().__init__(self._handle, **options)  # type: ignore[arg-type]  # see SmallResponse
        self._handler, self._most = handler, most
        self._open: dict[_Connection, tuple[_Address, asyncio.Transport]] = {}
        self._addresses = weakref.WeakValueDictionary[str, _Address]()

    def connection_made(self, handler: _Connection, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        if len(self._open) >= self._most:
            self._close_an_idle_one()
        name, *_ = transport.get_extra_info("peername") or [""]
        address = self._addresses.setdefault(name, _Address())
        self._open[handler] = address, transport
        address.idle[handler] = None

    def _close_an_idle_one(self) -> None:
        """The oldest, of the address that has the most."""
        if idle := max((it.idle for it in self._addresses.values()), key=len, default=None):
            del idle[oldest := next(iter(idle))]
            self._open.pop(oldest)[1].abort()

    def connection_lost(self, handler: _Connection, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        if known := self._open.pop(handler, None):
            known[0].idle.pop(handler, None)

    async def _handle(self, request: web.BaseRequest) -> Response:
        if known := self._open.get(connection := request.protocol):
            del known[0].idle[connection]
        try:
            return await self._handler(request)
        finally:
            if known and connection in self._open:
                known[0].idle[connection] = None
