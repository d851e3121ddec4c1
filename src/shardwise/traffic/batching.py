"""From byte ranges to requests: near ones are merged and long ones split, as suits the link."""

from collections.abc import Callable, Iterator

import numpy as np

from shardwise.concurrency.tasks import each
from shardwise.errors import ConflictError, NotFoundError
from shardwise.format.chunk import Ints
from shardwise.plan.ranges import Span, merge, split
from shardwise.store.contract import Buffer, ObjectInfo, Ranges
from shardwise.traffic.channel import Channel, Fetched
from shardwise.traffic.link import BYTE_PRICE

PINNED_ATTEMPTS = 3  # before a reader stops racing a writer, and takes one request's version
LONGEST_UNSEEN = 1 << 30  # a longer range may be far past the end, so is cut to the size first
STREAMS = 32  # for one long range; at 80 MB/s each, they fill a link of 20 Gbit/s


def spans(
    channel: Channel,
    starts: Ints,
    stops: Ints,
    alike: int = 1,
    largest: int = 2**62,
    widest_gap: int = 2**62,
    price: float = BYTE_PRICE,
) -> Iterator[Span]:
    """Requests for ranges that are sorted by start, of one of `alike` objects being read.

    Those not yet taken are planned anew as the link gets known.
    """
    if len(starts) == 1:
        yield Span(int(starts[0]), int(stops[0]), slice(0, 1))
        return
    link, limiter = channel.endpoint.link, channel.endpoint.limiter
    total, done = alike * float((stops - starts).sum(dtype=float)), 0
    while (first := done) < len(starts):
        gap, longest = link.gap(limiter.bottleneck, price), min(link.longest(total), largest)
        planned = merge(starts[first:], stops[first:], min(gap, widest_gap), longest)
        for start, stop, ranges in planned:
            yield Span(start, stop, slice(done, done := first + ranges.stop))
            if not gap / 2 <= link.gap(limiter.bottleneck, price) <= gap * 2:
                break


async def fetch_exactly(
    channel: Channel, key: str, start: int, stop: int, pinned: ObjectInfo, patience: float
) -> Buffer:
    """In one request. Raises `ConflictError` unless the object is still the `pinned` one."""
    if stop == start:
        return b""
    try:
        data, _, (size, _) = await channel.fetch(key, start, stop, pinned.version, patience)
        # On a host without versions, the size is all that can betray a change.
        if len(data) == stop - start and (size == pinned.size or None in (size, pinned.size)):
            return data
    except NotFoundError:
        pass
    raise ConflictError(f"{channel.store.locate(key)}: changed while it was read")


async def fetch_long(
    channel: Channel,
    key: str,
    start: int,
    stop: int,
    pinned: ObjectInfo,
    patience: float,
    first: Buffer = b"",
) -> Buffer:
    """As `fetch_exactly`, over as many streams as pay. The `first` bytes are at hand."""
    longest = channel.endpoint.link.longest(stop - start)
    if not first and stop - start <= 2 * longest:
        return await fetch_exactly(channel, key, start, stop, pinned, patience)
    whole = np.empty(stop - start, np.uint8)

    async def fetch_piece(piece: tuple[int, int]) -> None:
        data = await fetch_exactly(channel, key, *piece, pinned, patience)
        whole[piece[0] - start : piece[1] - start] = np.frombuffer(data, np.uint8)

    whole[: len(first)] = np.frombuffer(first, np.uint8)
    await each(fetch_piece, split(start + len(first), stop, longest), lambda: STREAMS)
    return whole.data


async def fetch_object(
    channel: Channel, key: str, expected: int, patience: float, check: Callable[[int], object]
) -> Fetched:
    """A whole object of about the `expected` size, from one version."""
    longest = channel.endpoint.link.longest(expected)
    if expected > 2 * longest:
        first = await channel.fetch(key, 0, longest, None, patience, check)
        size, version = first.info
        if len(first.data) < longest or len(first.data) == size:
            return first
        if size is not None and version is not None:
            data = await fetch_long(channel, key, 0, size, first.info, patience, first.data)
            return Fetched(data, 0, first.info)
    return await channel.fetch(key, patience=patience, check=check)


async def fetch_ranges(
    channel: Channel, key: str, ranges: Ranges, pinned: ObjectInfo | None = None
) -> list[bytes]:
    """The bytes of each range, all from one version: the `pinned` one, or any.

    Without `pinned`, all requests go at once, and that they met one version is checked afterwards.
    """
    starts, stops = np.array([slice(*it).indices(2**62)[:2] for it in ranges]).T
    order = starts.argsort(kind="stable")
    starts, stops = starts[order], stops[order]
    found, seen = [b""] * len(ranges), set[ObjectInfo]()

    async def fetch(span: Span) -> None:
        if pinned:
            data = await fetch_long(channel, key, span.start, span.stop, pinned, 0.01)
        else:
            data, _, info = await channel.fetch(key, span.start, span.stop)
            seen.add(info)
        view = memoryview(data)
        for at in range(span.ranges.start, span.ranges.stop):
            found[order[at]] = bytes(view[starts[at] - span.start : stops[at] - span.start])

    for _ in range(PINNED_ATTEMPTS):
        seen.clear()
        size = 2**62
        if len(ranges) > 1 and (stops - starts).max() > LONGEST_UNSEEN:
            seen.add(info := pinned or await channel.head(key))
            if (size := info.size or 0) == 0:
                break
        await each(fetch, spans(channel, starts.clip(max=size), stops.clip(max=size)))
        if len(seen) <= 1:
            return found
    await fetch(Span(int(starts[0]), int(stops.max()), slice(0, len(ranges))))
    return found
