"""Buckets in a forked child, where obstore waits for ever on threads that were not copied.

There, each call is forwarded to a freshly started interpreter, which runs `relay.py`.
"""

import asyncio
import contextlib
import glob
import itertools
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from pathlib import Path

from shardwise import runtime
from shardwise.errors import InvalidArgumentError, StoreError
from shardwise.store import environment
from shardwise.store.contract import Body, Buffer, Entry, ObjectInfo, Reply, Store
from shardwise.store.wire import Channel, Wire

obstore_hangs = False
_obstore_has_threads = False


def note_use() -> None:
    global _obstore_has_threads
    _obstore_has_threads = True


def _before_fork() -> None:
    """Other code in this process may have used obstore too."""
    for file in [] if _obstore_has_threads else glob.glob("/proc/self/task/*/comm"):
        with contextlib.suppress(OSError):
            if Path(file).read_bytes().startswith(b"tokio-"):
                note_use()


def _in_child() -> None:
    global obstore_hangs
    obstore_hangs = _obstore_has_threads


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


class _Relay:
    """This process's helper for one environment. One that has died is replaced at the next call."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        self._wire: Wire | None = None
        self._lock = asyncio.Lock()
        self._numbers = itertools.count()

    async def call(self, store: Store, method: str, *args: object) -> Channel:
        try:
            pickled = pickle.dumps(store)
        except Exception:
            raise InvalidArgumentError(
                f"{store.url}: in a forked process, storage_options must be picklable"
            ) from None
        async with self._lock:
            if self._wire is None or self._wire.ended:
                self._wire = await self._start(store.url)
        channel = Channel(self._wire, next(self._numbers), store.url)
        channel.post((pickled, method, args))
        return channel

    async def _start(self, name: str) -> Wire:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                # Not multiprocessing, which a daemonic worker may not use. A session of its own
                # keeps Ctrl-C away, so that it can still abort uploads.
                process = self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "shardwise.store.relay", str(os.getpid())],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=environment.restored(self._variables)
                    | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,
                )
            except OSError as error:
                ours.close()
                raise StoreError(f"{name}: cannot start a helper process: {error}") from None
        wire = await Wire.over(ours)

        async def listen() -> None:
            try:
                await wire.listen()
            finally:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    await asyncio.sleep(0)  # lets the socket close, which is the helper's cue
                    process.wait(2)

        self._listener = asyncio.ensure_future(listen())
        return wire


class Forwarded(Store):
    """A store whose work the helper does."""

    def __init__(self, store: Store, variables: Mapping[str, str] | None = None) -> None:
        self._store, self.url, self._variables = store, store.url, variables

    @property
    def relay(self) -> _Relay:
        variables = environment.snapshot() if self._variables is None else self._variables
        name = (_Relay, frozenset(variables.items()))
        return runtime.current().shared(name, lambda: _Relay(variables))

    async def _call(self, method: str, *args: object) -> Channel:
        return await self.relay.call(self._store, method, *args)

    async def check_conditions(self, key: str) -> None:
        with await self._call("check_conditions", key) as channel:
            await channel.receive()

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        channel = await self._call("read", key, start, stop, version)
        try:
            return _ForwardedReply(channel, *await channel.receive())
        except BaseException:
            channel.close()
            raise

    async def head(self, key: str) -> ObjectInfo:
        with await self._call("head", key) as channel:
            return ObjectInfo(*await channel.receive())

    async def write(
        self, key: str, body: Body, *, if_absent: bool = False, version: str | None = None
    ) -> str | None:
        streamed = isinstance(body, AsyncIterable)
        hints = {name: getattr(body, name, None) for name in ("size_hint", "memory")}
        with await self._call("write", key, if_absent, version, streamed, hints) as channel:
            try:
                await channel.send_buffers([body] if isinstance(body, Buffer) else body)
                written: str | None = await channel.receive()
            except BaseException:
                await channel.cancel()  # an upload is aborted by the time this returns
                raise
        return written

    async def delete(self, key: str) -> None:
        with await self._call("delete", key) as channel:
            await channel.receive()

    async def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        with await self._call("list", prefix, recursive) as channel:
            async for page in channel.items():
                for entry in page:
                    yield entry


class _ForwardedReply(Reply):
    def __init__(self, channel: Channel, info: ObjectInfo, start: int) -> None:
        self._channel, self.info, self.start = channel, info, start

    async def stream(self) -> AsyncIterator[Buffer]:
        with self._channel:
            async for piece in self._channel.items():
                yield piece

    def close(self) -> None:
        self._channel.close()
