"""The helper of a forked process (see `forked.py`). Its standard input is the socket to it."""

import asyncio
import os
import pickle
import socket
import sys
from collections.abc import AsyncIterator
from typing import Any

from shardwise import runtime
from shardwise.errors import ShardwiseError, StoreError
from shardwise.store.contract import Buffer, Store
from shardwise.store.wire import Channel, Wire


class _Body:
    def __init__(self, channel: Channel, hints: dict[str, int | None]) -> None:
        self._channel = channel
        vars(self).update(hints)

    def __aiter__(self) -> AsyncIterator[Buffer]:
        return self._channel.items()


async def _perform(channel: Channel, store: Store, method: str, args: Any) -> None:
    if method == "read":
        key, start, stop, version = args
        reply = await store.read(key, start, stop, version=version)
        try:
            channel.post((reply.info, reply.start))
            await channel.send_buffers(reply.stream())
        finally:
            reply.close()
    elif method == "write":
        key, if_absent, version, streamed, hints = args
        body = _Body(channel, hints) if streamed else [piece async for piece in channel.items()]
        channel.post(await store.write(key, body, if_absent=if_absent, version=version))
    elif method == "list":
        prefix, recursive = args
        page = []
        async for entry in store.list(prefix, recursive=recursive):
            page.append(entry)
            if len(page) == 1000:
                await channel.send_item(page)
                page = []
        await channel.send_item(page)
        channel.end_stream()
    else:
        channel.post(await getattr(store, method)(*args))


async def _answer(channel: Channel) -> None:
    try:
        pickled, method, args = await channel.receive()
        await _perform(channel, pickle.loads(pickled), method, args)
    except ShardwiseError as error:
        channel.post(error)
    except Exception as error:
        channel.post(StoreError(f"the helper of this forked process failed: {error!r}"))


async def _serve(parent: int) -> None:
    calls: set[asyncio.Task[None]] = set()

    def begin(channel: Channel) -> None:
        task = asyncio.create_task(_answer(channel))
        channel.on_cancel = task.cancel
        calls.add(task)
        task.add_done_callback(calls.discard)
        task.add_done_callback(lambda _: channel.close())

    wire = await Wire.over(socket.socket(fileno=os.dup(0)))
    listener = asyncio.create_task(wire.listen(begin))
    # The socket stays open for as long as any process that the parent has forked lives.
    while not listener.done() and os.getppid() == parent:
        await asyncio.wait([listener], timeout=1)
    listener.cancel()
    await asyncio.wait([listener, *calls], timeout=30)  # uploads are being aborted


if __name__ == "__main__":
    runtime.current().block(_serve(int(sys.argv[1])))
