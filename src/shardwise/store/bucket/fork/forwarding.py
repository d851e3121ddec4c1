"""Buckets in a forked child, where obstore waits for ever on threads that were not copied.

There, each call is forwarded to a freshly started interpreter, which runs `fork_helper.py`.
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

from shardwise.errors import InvalidArgumentError, StoreError
from shardwise.store import environment
from shardwise.store.bucket.fork.wire import Call, Wire
from shardwise.store.contract import Body, Buffer, Entry, ObjectInfo, Reply, Store
from shardwise.store.sharing import Claim

# The package is entered without running its __init__, which would import NumPy and the codecs.
_START_HELPER = """
import importlib.util, sys
sys.modules["shardwise"] = importlib.util.module_from_spec(importlib.util.find_spec("shardwise"))
from shardwise.store.bucket.fork_helper import main
main(int(sys.argv[1]))
"""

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


os.register_at_fork(before=_before_fork, after_in_child=_in_child)


class _HelperProcess:
    """This process's helper for one environment. One that has died is replaced at the next call."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        self._wire: Wire | None = None
        self._lock = asyncio.Lock()
        self._numbers = itertools.count()

    async def call(self, name: str, request: object) -> Call:
        async with self._lock:
            if self._wire is None or self._wire.ended:
                self._wire = await self._start(name)
        call = Call(self._wire, next(self._numbers), name)
        call.post(request)
        return call

    def close(self) -> None:
        if self._wire:
            self._listener.cancel()

    async def _start(self, name: str) -> Wire:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                # Not multiprocessing, which a daemonic worker may not use. A session of its own
                # keeps Ctrl-C away, so that it can still abort uploads.
                process = self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START_HELPER, str(os.getpid())],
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
        self.url = store.url
        try:
            self._pickled = pickle.dumps(store)
        except Exception:
            raise InvalidArgumentError(
                f"{store.url}: in a forked process, storage_options must be picklable"
            ) from None
        variables = environment.snapshot() if variables is None else variables
        key = frozenset(variables.items())
        self.helper = Claim(_HelperProcess, key, variables, close=_HelperProcess.close)

    def __reduce__(self) -> tuple[object, ...]:
        return Forwarded, (pickle.loads(self._pickled),)

    async def _call(self, method: str, *args: object) -> Call:
        return await self.helper.get().call(self.url, (self._pickled, method, args))

    async def check_conditions(self, key: str) -> None:
        with await self._call("check_conditions", key) as call:
            await call.receive()

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        call = await self._call("read", key, start, stop, version)
        try:
            return _ForwardedReply(self, call, *await call.receive())
        except BaseException:
            call.close()
            raise

    async def head(self, key: str) -> ObjectInfo:
        with await self._call("head", key) as call:
            return ObjectInfo(*await call.receive())

    async def write(
        self, key: str, body: Body, *, if_absent: bool = False, version: str | None = None
    ) -> str | None:
        streamed = isinstance(body, AsyncIterable)
        hints = {name: getattr(body, name, None) for name in ("size_hint", "memory")}
        with await self._call("write", key, if_absent, version, streamed, hints) as call:
            try:
                await call.send_buffers([body] if isinstance(body, Buffer) else body)
                written: str | None = await call.receive()
            except BaseException:
                await call.cancel()  # an upload is aborted by the time this returns
                raise
        return written

    async def delete(self, key: str) -> None:
        with await self._call("delete", key) as call:
            await call.receive()

    async def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        with await self._call("list", prefix, recursive) as call:
            async for page in call.items():
                for entry in page:
                    yield entry


class _ForwardedReply(Reply):
    def __init__(
        self, store: Forwarded, call: Call, info: ObjectInfo, start: int, in_one_piece: bool
    ) -> None:
        self._store = store  # whose claim keeps the helper running
        self._call, self.info, self.start, self._in_one_piece = call, info, start, in_one_piece

    async def read(self) -> Buffer:
        with self._call:
            if self._in_one_piece:
                body: Buffer = await self._call.receive()
                return body
            grown = bytearray()  # in place, where joining pieces would hold the body twice
            async for piece in self._call.items():
                grown += piece
            return grown

    async def stream(self) -> AsyncIterator[Buffer]:
        with self._call:
            if not self._in_one_piece:
                async for piece in self._call.items():
                    yield piece
            elif body := await self.read():
                yield body

    def close(self) -> None:
        self._call.close()
