"""The lean connections to one origin: opening, reusing and closing them."""

import asyncio
import collections
import functools
import itertools
import math
import socket
import ssl
from typing import Any, Protocol

from shardwise.concurrency import runtime
from shardwise.concurrency.waiting import cancel_all
from shardwise.store.direct import Origin
from shardwise.store.remote import CONNECT_TIMEOUT, SILENCE_TIMEOUT
from shardwise.traffic.lean import connection
from shardwise.traffic.lean.connection import Connection
from shardwise.traffic.lean.tls import client_context, requests_to_repay

TICK = 1.0  # seconds between looks for connections that have been silent or idle too long
KEEP_ALIVE = 15.0  # seconds that a connection is kept idle; S3 closes it after about 20
RESOLVED_FOR = 10.0  # seconds; a bucket's addresses change often


class Exchange(connection.Exchange, Protocol):
    @property
    def is_wanted(self) -> bool: ...

    @property
    def guards_secret(self) -> bool:
        """Whether the general path might pass a secret on, so that it is no mere alternative."""

    def on_no_connection(self, reason: str, has_failed: bool = False) -> None: ...


class Pool:
    """An exchange takes the first connection to become free, be it a new one or not."""

    def __init__(self, origin: Origin, all_pools: "Pools") -> None:
        self._origin, self._all = origin, all_pools
        self._loop = asyncio.get_running_loop()
        self._open, self._idle = set[Connection](), dict[Connection, None]()
        self._waiting = collections.deque[Exchange]()
        self._connecting: dict[Any, float] = {}
        """The tasks that open connections, and when each began."""
        self._addresses: asyncio.Task[list[str]] | None = None
        self._resolved_at, self._turns = -math.inf, itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        self._requests, self._readable = 0, list[Connection]()

    def send(self, exchange: Exchange) -> None:
        self._requests += 1
        if self._idle:
            self._idle.popitem()[0].send(exchange)  # the newest, so that spare ones age out
        elif len(self._waiting) < len(self._connecting):
            self._waiting.append(exchange)
        elif not (self._repays_handshake() or exchange.guards_secret):
            exchange.on_no_connection("a handshake would cost more than it saves")
        elif not self._all.has_room():
            exchange.on_no_connection("too many connections are open")
        else:
            self._waiting.append(exchange)
            self._connecting[self._loop.create_task(self._connect())] = self._loop.time()
            self._timer = self._timer or self._loop.call_later(TICK, self._tick)

    def _repays_handshake(self) -> bool:
        return not self._origin.tls or self._requests >= requests_to_repay(self.size + 1)

    @property
    def size(self) -> int:
        return len(self._open) + len(self._connecting)

    async def _connect(self) -> None:
        """Opens a connection. If that fails, one exchange is told."""
        origin, opened = self._origin, None
        try:
            _, opened = await self._loop.create_connection(
                functools.partial(Connection, self),
                await self._next_address(),
                origin.port,
                ssl=client_context(origin.tls) if origin.tls else None,
                server_hostname=origin.host if origin.tls else None,
            )
        except (Exception, asyncio.CancelledError) as error:  # the timer cancels a slow one
            failure = type(error)
        self._connecting.pop(asyncio.current_task(), None)
        if opened and not opened.is_closed:
            self._open.add(opened)
            self.on_idle(opened)
        elif len(self._waiting) > len(self._connecting):
            exchange = self._waiting.pop()
            if opened or failure in (TimeoutError, asyncio.CancelledError):
                exchange.on_lost("no connection could be made in time")
            elif issubclass(failure, ssl.SSLError):
                exchange.on_no_connection("the TLS handshake failed", has_failed=True)
            else:
                exchange.on_no_connection("no connection could be made", has_failed=True)

    async def _next_address(self) -> str:
        """Takes the host's addresses in turn. One lookup serves a whole wave of connections."""
        if self._addresses is None or self._loop.time() - self._resolved_at > RESOLVED_FOR:
            self._resolved_at = self._loop.time()
            self._addresses = self._loop.create_task(self._resolve())
        if not (lookup := self._addresses).done():
            await asyncio.wait([lookup])
        addresses = lookup.result()
        return addresses[next(self._turns) % len(addresses)]

    async def _resolve(self) -> list[str]:
        """IPv4 if the host has it, since a machine may have IPv6 that leads nowhere."""
        found = await self._loop.getaddrinfo(self._origin.host, None, type=socket.SOCK_STREAM)
        preferred = [it for it in found if it[0] == socket.AF_INET] or found
        return [str(it[4][0]) for it in preferred]

    def on_data(self, readable: Connection) -> None:
        if not self._readable:
            self._loop.call_soon(self._read_all)
        self._readable.append(readable)

    def _read_all(self) -> None:
        """Parses apart from the system calls, whose code would push ours out of the CPU's cache."""
        readable, self._readable = self._readable, []
        for each in readable:
            each.read_on()

    def on_idle(self, idle: Connection) -> None:
        while self._waiting:
            if (exchange := self._waiting.popleft()).is_wanted:
                return idle.send(exchange)
        self._idle[idle] = None

    def on_closed(self, closed: Connection) -> None:
        self._open.discard(closed)
        self._idle.pop(closed, None)

    def close_one_idle(self) -> bool:
        if oldest := next(iter(self._idle), None):
            oldest.close()
        return oldest is not None

    def _tick(self) -> None:
        for task, began in self._connecting.items():
            if self._loop.time() - began > CONNECT_TIMEOUT:
                task.cancel()
        for each in [*self._open]:
            each.silent_ticks += 1
            if each.silent_ticks * TICK > (SILENCE_TIMEOUT if each.exchange else KEEP_ALIVE):
                each.fail("timed out")
        self._timer = self._loop.call_later(TICK, self._tick) if self.size else None

    async def aclose(self) -> None:
        await cancel_all([*self._connecting, *filter(None, [self._addresses])])
        self._connecting.clear()
        for each in [*self._open]:
            each.fail("the process is ending")
        if self._timer:
            self._timer.cancel()


class Pools:
    """The pools of a runtime. A forked child has a new one, so it uses no inherited connection."""

    def __init__(self) -> None:
        self._pools: dict[Origin, Pool] = {}
        self._most = runtime.current().budget.limits.lean_connections

    def __getitem__(self, origin: Origin) -> Pool:
        if (pool := self._pools.get(origin)) is None:
            pool = self._pools[origin] = Pool(origin, self)
            runtime.current().on_close(pool.aclose)
        return pool

    def has_room(self) -> bool:
        """Whether another connection may be opened, if need be in place of an idle one."""
        pools = self._pools.values()
        is_full = sum(pool.size for pool in pools) >= self._most
        return not is_full or any(pool.close_one_idle() for pool in pools)
