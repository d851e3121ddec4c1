"""The processes: listening, workers, and draining on a signal."""

import asyncio
import contextlib
import logging
import multiprocessing
import resource
import signal
import socket
import time
from collections.abc import Callable, Mapping

import uvloop
from aiohttp import web

from shardwise.concurrency import runtime
from shardwise.concurrency.waiting import cancel_all
from shardwise.errors import InvalidArgumentError
from shardwise.service.app import Service
from shardwise.service.datasets.memory import READING
from shardwise.service.monitoring.log import Log
from shardwise.service.monitoring.metrics import Metrics
from shardwise.service.protocol.connections import LimitedServer
from shardwise.service.settings import Settings
from shardwise.storage.base import Storage

MOST_IDLE = 2048  # connections beside those that --max-requests allows; each may hold an answer
BACKLOG = 2048
KEEP_ALIVE = 620  # seconds; longer than load balancers keep an idle connection
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(
    settings: Settings, stores: Mapping[str, Storage], announce: Callable[[str], object]
) -> None:
    """Returns after a signal, once the requests in flight are answered."""
    with contextlib.suppress(ValueError, OSError):  # each connection is a descriptor
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    listener, metrics = _listen(settings), Metrics(settings.workers, [*stores])
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # until there is a handler
    host, port = listener.getsockname()[:2]
    announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")

    def work(number: int) -> None:
        metrics.claim(number)
        with contextlib.closing(Log()) as log:
            uvloop.run(_work(settings, stores, metrics, log, listener))

    if settings.workers == 1:
        work(0)
    else:
        _supervise(work, settings.workers, listener)


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    address = settings.host.strip("[]"), settings.port
    try:
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot listen on {settings.host} port {settings.port}: {error.strerror}"
        ) from None


async def _work(
    settings: Settings,
    stores: Mapping[str, Storage],
    metrics: Metrics,
    log: Log,
    listener: socket.socket,
) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in _SIGNALS:
        loop.add_signal_handler(number, stop.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    if parent := multiprocessing.parent_process():  # a killed supervisor leaves no orphans
        loop.add_reader(parent.sentinel, stop.set)
    silent = logging.Logger("malformed requests", logging.CRITICAL)  # it would quote their headers
    async with runtime.lend_loop(READING + settings.cache_bytes):
        runtime.current().budget.chunks.capacity = settings.cache_bytes
        limits = runtime.current().budget.limits
        service = Service(settings, limits, stores, metrics, log)
        server = LimitedServer(
            service.handle,
            min(service.most_requests + MOST_IDLE, limits.clients),
            handler_cancellation=True,
            access_log=None,
            logger=silent,
            keepalive_timeout=KEEP_ALIVE,
            auto_decompress=False,
        )
        reaching = [asyncio.create_task(service.reach(name)) for name in stores]
        await asyncio.wait(reaching, timeout=0.05)  # a disk has answered by now
        listening = await loop.create_server(server, sock=listener, backlog=BACKLOG)
        while not stop.is_set():
            service.publish()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), 1)
        if parent:
            loop.remove_reader(parent.sentinel)
        listening.close()
        await _drain(server, settings.drain)
        await cancel_all({*reaching, *asyncio.all_tasks()} - {asyncio.current_task()})


async def _drain(server: web.Server, seconds: float) -> None:
    await asyncio.sleep(0.05)  # for requests that have come, but are not yet read
    transports = [handler.transport for handler in server.connections if handler.transport]
    server.pre_shutdown()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await server.shutdown(None)
            while any(transport.get_write_buffer_size() for transport in transports):
                await asyncio.sleep(0.02)
    for transport in transports:
        transport.abort()


def _supervise(work: Callable[[int], None], count: int, listener: socket.socket) -> None:
    """Workers share the one socket. One that dies is replaced."""

    def start(number: int) -> multiprocessing.process.BaseProcess:
        worker = multiprocessing.get_context("fork").Process(target=work, args=(number,))
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        worker.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        return worker

    received: list[int] = []
    for name in _SIGNALS:
        signal.signal(name, lambda number, _: received.append(number))
    workers = [start(number) for number in range(count)]
    try:
        while not received:
            time.sleep(0.2)
            for number, worker in enumerate(workers):
                if not worker.is_alive() and not received:
                    workers[number] = start(number)
    finally:
        listener.close()
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join()
