"""The last bytes of an object, from a store that takes no suffix range."""

from collections.abc import Awaitable, Callable

from shardwise.errors import TransientError
from shardwise.store.contract import Reply

Read = Callable[[int, int | None], Awaitable[Reply]]
"""Reads a range of one object, given a start and a stop."""

WORTH_A_REQUEST = 256 << 10  # unwanted bytes, above which hanging up and asking again is faster


async def read_tail(name: str, read: Read, length: int) -> Reply:
    """Ask for the first bytes to learn the size. For a short object, that is the only request."""
    first = await read(0, length)
    if (size := first.info.size or 0) <= length:
        return first
    if length <= WORTH_A_REQUEST:
        await first.read()
    first.close()
    return await read_tail_of(name, read, length, size)


async def read_tail_of(
    name: str, read: Read, length: int, size: int, open_end: bool = False
) -> Reply:
    """The last `length` bytes of an object whose size an earlier reply has given."""
    reply = await read(max(0, size - length), None if open_end else size)
    if reply.info.size not in (size, None):
        reply.close()
        raise TransientError(f"{name}: changed while it was being read")
    return reply
