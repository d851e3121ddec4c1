"""The helper of a forked process (see `forwarding.py`). Its standard input is the socket to it."""

import asyncio
import functools
import importlib
import os
import pickle
import socket
import sys
from collections.abc import AsyncIterator
from typing import Any

from shardwise.concurrency import runtime
from shardwise.errors import ShardwiseError, StoreError
from shardwise.store.bucket import gcs, s3  # noqa: F401  (so that unpickling imports nothing)
from shardwise.store.bucket.fork.wire import Call, Wire
from shardwise.store.contract import Buffer, Store

_SMALL_RANGE = 256 << 10  # bytes; up to here, a body is sent in one piece, without flow control

# Unpickling a store reads the environment and the AWS files, which costs more than a request.
_unpickle_store = functools.lru_cache(16)(pickle.loads)


class _Body:
    def __init__(self, call: Call, hints: dict[str, int | None]) -> None:
        self._call = call
        vars(self).update(hints)

    def __aiter__(self) -> AsyncIterator[Buffer]:
        return self._call.items()


async def _perform(call: Call, store: Store, method: str, args: Any) -> None:
    if method == "read":
        key, start, stop, version = args
        reply = await store.read(key, start, stop, version=version)
        try:
            small = -_SMALL_RANGE <= start < 0 if stop is None else stop - start <= _SMALL_RANGE
            call.post((reply.info, reply.start, small))
            if small:
                call.post(await reply.read())
            else:
                await call.send_buffers(reply.stream())
        finally:
            reply.close()
    elif method == "write":
        key, if_absent, version, streamed, hints = args
        body = _Body(call, hints) if streamed else [piece async for piece in call.items()]
        call.post(await store.write(key, body, if_absent=if_absent, version=version))
    elif method == "list":
        prefix, recursive = args
        page = []
        async for entry in store.list(prefix, recursive=recursive):
            page.append(entry)
            if len(page) == 1000:
                await call.send_item(page)
                page = []
        await call.send_item(page)
        call.end_stream()
    else:
        call.post(await getattr(store, method)(*args))


async def _answer(call: Call) -> None:
    try:
        pickled, method, args = await call.receive()
        await _perform(call, _unpickle_store(pickled), method, args)
    except ShardwiseError as error:
        call.post(error)
    except Exception as error:
        call.post(StoreError(f"the helper of this forked process failed: {error!r}"))


async def _serve(parent: int) -> None:
    calls: set[asyncio.Task[None]] = set()

    def begin(call: Call) -> None:
        task = asyncio.create_task(_answer(call))
        call.on_cancel = task.cancel
        calls.add(task)
        task.add_done_callback(calls.discard)
        task.add_done_callback(lambda _: call.close())

    wire = await Wire.over(socket.socket(fileno=os.dup(0)))
    listener = asyncio.create_task(wire.listen(begin))
    # The socket stays open for as long as any process that the parent has forked lives.
    while not listener.done() and os.getppid() == parent:
        await asyncio.wait([listener], timeout=1)
    listener.cancel()
    await asyncio.wait([listener, *calls], timeout=30)  # uploads are being aborted


def main(parent: int) -> None:
    package = sys.modules["shardwise"]

    def finish_import(name: str) -> Any:
        """The module of a user's credential provider may want the public names after all."""
        del vars(package)["__getattr__"]
        importlib.reload(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = finish_import
    runtime.current().block(_serve(parent))
