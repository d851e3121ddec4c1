"""A server with a limit on open connections, at which an idle one gives way to a new one."""

import asyncio
import functools
import socket
import ssl
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from shardwise.service.protocol.exchange import Response

_Connection = web.RequestHandler


class _Address:
    def __init__(self) -> None:
        self.idle: dict[object, None] = {}  # the oldest first


class LimitedServer(web.Server):
    """A connection is idle unless the handler is running for it, whatever it has sent so far."""

    def __init__(
        self, handler: Callable[[web.BaseRequest], Awaitable[Response]], most: int, **options: Any
    ) -> None:
        super().__init__(self._handle, **options)  # type: ignore[arg-type]  # see SmallResponse
        self._handler, self._most = handler, most
        self._open: dict[object, tuple[_Address, Callable[[], object]]] = {}
        """For each connection or handshake: where it is from, and how to end it."""
        self._addresses = weakref.WeakValueDictionary[str, _Address]()

    @property
    def has_connections(self) -> bool:
        return bool(self._open)

    async def accept_tls(
        self, listener: socket.socket, context: Callable[[], ssl.SSLContext | None]
    ) -> None:
        """Accepts until it is cancelled. The loop's own server would not count handshakes."""
        loop = asyncio.get_running_loop()

        def ended(connection: socket.socket, handshake: "asyncio.Task[Any]") -> None:
            self._forget(handshake)
            if handshake.cancelled() or handshake.exception():
                connection.close()

        listener.setblocking(False)
        while True:
            try:
                connection, (name, *_) = await loop.sock_accept(listener)
            except OSError:
                await asyncio.sleep(0.05)  # as when descriptors have run out
                continue
            handshake = loop.create_task(
                loop.connect_accepted_socket(self, connection, ssl=context())
            )
            handshake.add_done_callback(functools.partial(ended, connection))
            self._admit(handshake, name, handshake.cancel)

    def connection_made(self, handler: _Connection, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        name, *_ = transport.get_extra_info("peername") or [""]
        self._admit(handler, name, transport.abort)

    def connection_lost(self, handler: _Connection, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._forget(handler)

    def _admit(self, connection: object, name: str, end: Callable[[], object]) -> None:
        if len(self._open) >= self._most:
            self._close_an_idle_one()
        address = self._addresses.setdefault(name, _Address())
        self._open[connection] = address, end
        address.idle[connection] = None

    def _close_an_idle_one(self) -> None:
        """The oldest, of the address that has the most."""
        if idle := max((it.idle for it in self._addresses.values()), key=len, default=None):
            del idle[oldest := next(iter(idle))]
            self._open.pop(oldest)[1]()

    def _forget(self, connection: object) -> None:
        if known := self._open.pop(connection, None):
            known[0].idle.pop(connection, None)

    async def _handle(self, request: web.BaseRequest) -> Response:
        if known := self._open.get(connection := request.protocol):
            del known[0].idle[connection]
        try:
            return await self._handler(request)
        finally:
            if known and connection in self._open:
                known[0].idle[connection] = None
