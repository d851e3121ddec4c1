"""The general transport, which drives any `Store` with a task for each attempt."""

import asyncio
from collections.abc import Callable

from shardwise.errors import TransientError
from shardwise.store.contract import Buffer, Reply
from shardwise.traffic.request import Attempt, Kind, Request

_running: set["asyncio.Task[None]"] = set()  # the loop itself keeps no task alive


def send(attempt: Attempt, reason: str, on_success: Callable[[str], None] | None = None) -> None:
    """Sends an attempt through the store's own methods, and counts the `reason` for that."""

    async def perform() -> None:
        if await _perform(attempt) and on_success:
            on_success(reason)

    reasons = attempt.request.route.counts.general_requests
    reasons[reason] = reasons.get(reason, 0) + 1
    task = asyncio.get_running_loop().create_task(perform())
    _running.add(task)
    task.add_done_callback(_running.discard)
    attempt.abort = task.cancel


async def _perform(attempt: Attempt) -> bool:
    """False if the store raised."""
    request = attempt.request
    try:
        if request.kind is Kind.HEAD:
            if attempt.on_headers(await request.route.store.head(request.key), 0, None):
                attempt.on_body(b"", 0)
        else:
            await _read(attempt, request)
    except asyncio.CancelledError:
        attempt.on_error(TransientError(f"{request.route.store.locate(request.key)}: cancelled"))
        raise
    except BaseException as error:  # obstore's panics are no `Exception`
        attempt.on_error(error)
        return False
    return True


async def _read(attempt: Attempt, request: Request) -> None:
    store, is_streamed = request.route.store, request.kind is Kind.STREAM
    reply = await store.read(request.key, request.start, request.stop, version=request.version)
    try:
        size = reply.info.size
        length = 0 if is_streamed else min(request.stop or 2**62, size or 0) - reply.start
        modified = getattr(reply, "modified", None)  # our own stores tell when it was written
        if not attempt.on_headers(reply.info, length, modified):
            return reply.close()
        if is_streamed:
            request.reply = reply
            return attempt.on_body(b"", reply.start)
        data: Buffer = b""
        if request.sink:
            await request.sink(reply.stream())
            request.route.counts.bytes += size or 0
        elif request.check and size is None:
            data = await _checked(reply, request)
        else:
            data = await reply.read()
    except BaseException:
        reply.close()
        raise
    reply.close()
    attempt.on_body(data, reply.start)


async def _checked(reply: Reply, request: Request) -> Buffer:
    """Reads a body of unknown size, which may be endless or inflated by the HTTP client."""
    body = bytearray()
    async for piece in reply.stream():
        body += piece
        if request.check:
            request.check(len(body))
    return body
