"""The processes: listening, workers, reloading, and draining on a signal."""

import asyncio
import contextlib
import logging
import multiprocessing
import pickle
import resource
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable
from multiprocessing.connection import Connection

import uvloop

from shardwise.concurrency import runtime
from shardwise.concurrency.waiting import cancel_all
from shardwise.errors import InvalidArgumentError, ShardwiseError
from shardwise.service.app import Service
from shardwise.service.configuration import Configuration, Sources
from shardwise.service.datasets.memory import READING
from shardwise.service.monitoring.log import Log, write_now
from shardwise.service.monitoring.metrics import Metrics
from shardwise.service.protocol import tls
from shardwise.service.protocol.connections import LimitedServer
from shardwise.service.settings import Listening, Settings

MOST_IDLE = 2048  # connections beside those that --max-requests allows; each may hold an answer
BACKLOG = 2048
KEEP_ALIVE = 620  # seconds; longer than load balancers keep an idle connection
# Seconds. TLS does not tell what it has yet to send, and an idle client does not answer its close.
TLS_CLOSING = 5
_STOPS = (signal.SIGINT, signal.SIGTERM)
_SIGNALS = (*_STOPS, signal.SIGHUP)


class _Files:
    """What SIGHUP reads again, as it last made sense."""

    def __init__(self, sources: Sources, listening: Listening) -> None:
        self._sources, self._pem = sources, (listening.tls_cert, listening.tls_key)
        self.configuration, self.tls = sources.read(), tls.server_context(*self._pem)

    def reload(self, log: Callable[..., None]) -> None:
        """A bad certificate does not keep a token from being removed, nor the other way round."""
        try:
            configuration = self._sources.read()
            pickle.dumps(configuration)  # as it is sent to workers
            self.configuration = configuration
            log(event="reloaded", notices=self._sources.notices(configuration))
        except Exception as error:  # whatever it is, the service must go on
            log(event="the old mounts and tokens stay", error=str(error))
        self.reload_tls(log)

    def reload_tls(self, log: Callable[..., None]) -> None:
        try:
            self.tls = tls.server_context(*self._pem)
        except ShardwiseError as error:
            log(event="the old certificate stays", error=str(error))


def serve(
    settings: Settings,
    listening: Listening,
    sources: Sources,
    announce: Callable[[str, Configuration], object],
) -> None:
    """Returns after a signal, once the requests in flight are answered."""
    with contextlib.suppress(ValueError, OSError):  # each connection is a descriptor
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    files = _Files(sources, listening)
    listener, metrics = _listen(listening), Metrics(listening.workers)
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # until there is a handler
    (host, port), scheme = listener.getsockname()[:2], "https" if files.tls else "http"
    host = f"[{host}]" if ":" in host else host
    announce(f"{scheme}://{host}:{port}", files.configuration)

    def work(number: int, supervisor: Connection | None) -> None:
        metrics.claim(number)
        with contextlib.closing(Log()) as log:
            uvloop.run(_work(settings, files, metrics, log, listener, supervisor, listening.drain))

    if listening.workers == 1:
        work(0, None)
    else:
        _supervise(work, listening.workers, files, listener)


def _listen(listening: Listening) -> socket.socket:
    family = socket.AF_INET6 if ":" in listening.host else socket.AF_INET
    address = listening.host.strip("[]"), listening.port
    try:
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot listen on {listening.host} port {listening.port}: {error.strerror}"
        ) from None


async def _work(
    settings: Settings,
    files: _Files,
    metrics: Metrics,
    log: Log,
    listener: socket.socket,
    supervisor: Connection | None,
    drain: float,
) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def reload() -> None:
        if supervisor is None:
            files.reload(log.write)
            service.configure(files.configuration)

    def follow(supervisor: Connection) -> None:
        try:
            configuration = supervisor.recv()
        except (EOFError, OSError):
            loop.remove_reader(supervisor.fileno())
            return
        files.reload_tls(log.write)
        service.configure(configuration)

    silent = logging.Logger("malformed requests", logging.CRITICAL)  # it would quote their headers
    async with runtime.lend_loop(READING + settings.cache_bytes):
        service = Service(settings, files.configuration, metrics, log.write)
        for number in _SIGNALS:
            loop.add_signal_handler(number, stop.set if number in _STOPS else reload)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        if supervisor and (parent := multiprocessing.parent_process()):
            loop.add_reader(parent.sentinel, stop.set)  # a killed supervisor leaves no orphans
            loop.add_reader(supervisor.fileno(), follow, supervisor)
        server = LimitedServer(
            service.handle,
            min(service.most_requests + MOST_IDLE, runtime.current().budget.limits.clients),
            handler_cancellation=True,
            access_log=None,
            logger=silent,
            keepalive_timeout=KEEP_ALIVE,
            auto_decompress=False,
        )
        await service.readiness.wait(0.05)  # a disk has answered by now
        async with _accepting(server, listener, files):
            while not stop.is_set():
                service.publish()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), 1)
        if supervisor and parent:
            loop.remove_reader(parent.sentinel)
        await _drain(server, drain, bool(files.tls))
        await cancel_all(asyncio.all_tasks() - {asyncio.current_task()})


@contextlib.asynccontextmanager
async def _accepting(
    server: LimitedServer, listener: socket.socket, files: _Files
) -> AsyncIterator[None]:
    if files.tls:
        accepting = asyncio.create_task(server.accept_tls(listener, lambda: files.tls))
        yield
        await cancel_all([accepting])
        listener.close()
    else:
        plain = await asyncio.get_running_loop().create_server(
            server, sock=listener, backlog=BACKLOG
        )
        yield
        plain.close()


async def _drain(server: LimitedServer, seconds: float, has_tls: bool) -> None:
    await asyncio.sleep(0.05)  # for requests that have come, but are not yet read
    transports = [handler.transport for handler in server.connections if handler.transport]
    server.pre_shutdown()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await server.shutdown(None)
            while any(transport.get_write_buffer_size() for transport in transports):
                await asyncio.sleep(0.02)
            async with asyncio.timeout(TLS_CLOSING):
                while has_tls and server.has_connections:
                    await asyncio.sleep(0.02)
    for transport in transports:
        transport.abort()


def _supervise(
    work: Callable[[int, Connection], None], count: int, files: _Files, listener: socket.socket
) -> None:
    """Workers share the one socket. One that dies is replaced.

    The configuration is read here and sent to them, so that they never differ.
    """

    def start(number: int) -> tuple[multiprocessing.process.BaseProcess, Connection]:
        theirs, ours = multiprocessing.Pipe(duplex=False)
        worker = multiprocessing.get_context("fork").Process(target=work, args=(number, theirs))
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        worker.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        theirs.close()
        return worker, ours

    received: list[int] = []
    for name in _SIGNALS:
        signal.signal(name, lambda number, _: received.append(number))
    workers = [start(number) for number in range(count)]
    try:
        while {*received}.isdisjoint(_STOPS):
            for number, (worker, pipe) in enumerate(workers):
                if not worker.is_alive():
                    pipe.close()
                    workers[number] = start(number)
            if signal.SIGHUP in received:
                received.remove(signal.SIGHUP)
                files.reload(write_now)
                for _, pipe in workers:
                    with contextlib.suppress(BrokenPipeError):
                        pipe.send(files.configuration)
            time.sleep(0.05)
    finally:
        listener.close()
        for worker, _ in workers:
            worker.terminate()
        for worker, _ in workers:
            worker.join()
