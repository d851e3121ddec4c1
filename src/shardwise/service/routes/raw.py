"""/raw: stored objects as they are."""

import contextlib

from shardwise.concurrency import runtime
from shardwise.errors import ConflictError, NotFoundError
from shardwise.format.documents import METADATA_NAMES
from shardwise.format.limits import METADATA_BYTES
from shardwise.service.datasets.mounts import Mount
from shardwise.service.datasets.objects import WHOLE
from shardwise.service.protocol.content import (
    BINARY,
    JSON,
    WORTH_COMPRESSING,
    ResponsePlan,
    send_bytes,
    send_reader,
)
from shardwise.service.protocol.exchange import Answer, Exchange, Pieces, Response
from shardwise.service.protocol.ranges import BEYOND, Range, Spec
from shardwise.service.protocol.small_response import SmallResponse
from shardwise.service.routes import listing
from shardwise.store.contract import Buffer, ObjectInfo, Reply
from shardwise.store.remote import HeldReply

LARGEST_BATCH = 8 << 20  # of ranges fetched together; more are streamed one after another


def answer(exchange: Exchange, mount: Mount, key: str) -> Answer:
    if not key or key.endswith("/"):
        return listing.answer(exchange, mount, key.removesuffix("/"))
    # Never a type that a browser would run: the objects are not ours.
    kind = JSON if key.endswith(METADATA_NAMES) else BINARY
    if kind == JSON and exchange.takes_gzip:
        return _compressed(exchange, mount, key)
    try:
        file = mount.store.open_at_once(key)
    except NotFoundError:
        if listing.may_be_folder(exchange, key):
            return listing.unless_chunk(exchange, mount, key)
        raise
    if file is None:
        cached = _from_memory(exchange, mount, key, kind)
        return cached or _object_or_folder(exchange, mount, key, kind)
    try:
        response = ResponsePlan(exchange, file.size, file.version, kind).at_once(file)
    finally:
        file.close()
    return _from_disk(exchange, mount, key, kind) if response is None else response


def _from_memory(exchange: Exchange, mount: Mount, key: str, kind: str) -> SmallResponse | None:
    """A small answer straight from the cache, with no task and no request."""
    specs = exchange.asked().specs
    if specs is not None and (len(specs) != 1 or "If-Range" in exchange.request.headers):
        return None
    if (found := mount.objects.peek(key, specs[0] if specs else WHOLE)) is None:
        return None
    response = ResponsePlan(exchange, *found[0], kind).at_once(found[1])
    mount.counts.bytes_from_memory += exchange.sent
    return response


async def _compressed(exchange: Exchange, mount: Mount, key: str) -> Response:
    if file := mount.store.open_at_once(key):
        with file:
            if not WORTH_COMPRESSING <= file.size <= METADATA_BYTES:
                return await send_reader(exchange, file, JSON)
            async with mount.memory.hold(exchange, file.size):
                return await send_bytes(
                    exchange, file.read(0, file.size), JSON, version=file.version
                )
    with contextlib.closing(await mount.objects.read(key, WHOLE, mount.memory.has_room)) as reply:
        if not WORTH_COMPRESSING <= (size := reply.info.size or 0) <= METADATA_BYTES:
            plan = ResponsePlan(exchange, *reply.info, JSON)
            return plan.at_once() or await plan.send(lambda _: _pieces(reply))
        async with mount.memory.hold(exchange, size):
            return await send_bytes(exchange, await reply.read(), JSON, version=reply.info.version)


async def _object_or_folder(exchange: Exchange, mount: Mount, key: str, kind: str) -> Response:
    try:
        return await _from_remote(exchange, mount, key, kind)
    except NotFoundError:
        if exchange.begun is not None or not listing.may_be_folder(exchange, key):
            raise
    return await listing.unless_chunk(exchange, mount, key)


async def _from_disk(exchange: Exchange, mount: Mount, key: str, kind: str) -> Response:
    file = mount.store.open_at_once(key)  # anew, so that a task that never starts leaks none
    assert file
    with file:
        return await send_reader(exchange, file, kind)


async def _from_remote(exchange: Exchange, mount: Mount, key: str, kind: str) -> Response:
    for _ in range(runtime.current().tuning.pinned_attempts):
        try:
            return await _attempt(exchange, mount, key, kind)
        except ConflictError:
            mount.objects.forget(key)
            if exchange.begun is not None:
                raise
    # Writers keep winning. The whole object is one request, and a server may always ignore Range.
    exchange.ignore_range()
    return await _attempt(exchange, mount, key, kind)


async def _attempt(exchange: Exchange, mount: Mount, key: str, kind: str) -> Response:
    """Answers once. A plain request is one upstream, whose headers settle the conditions."""
    asked, store = exchange.asked(), mount.store
    specs: list[Spec] = [(0, None)] if asked.specs is None else asked.specs
    single = len(specs) == 1 and specs[0][0] < BEYOND
    if exchange.head or not single or asked.if_none_match is not None:
        info = await mount.objects.head(key)
        plan = ResponsePlan(exchange, info.size, info.version, kind)
        if (response := plan.at_once()) is not None:
            return response
        if len(plan.ranges) > 1:
            return await _send_many(exchange, mount, key, plan, info)
        specs = [plan.ranges[0] if plan.ranges else (0, None)]
    start, stop = specs[0]
    stop = None if stop is None or stop >= BEYOND else stop
    spec = max(start, 1 - BEYOND), stop
    with contextlib.closing(await mount.objects.read(key, spec, mount.memory.has_room)) as reply:
        plan = ResponsePlan(exchange, reply.info.size, reply.info.version, kind)
        if (response := plan.at_once()) is not None:
            return response
        whole = (start, stop) == (0, None)
        if reply.info.size is None:
            fits = whole
        else:
            got = reply.start, min(stop or BEYOND, reply.info.size)
            fits = (plan.ranges or [(0, reply.info.size)]) == [got]
        if fits and isinstance(reply, HeldReply):  # all in memory, unlike a stream
            async with mount.memory.hold(exchange, len(range(reply.info.size or 0)[start:stop])):
                return await plan.send(lambda _: _pieces(reply))
        if fits:
            return await plan.send(lambda _: _pieces(reply))
    if plan.ranges or whole:
        raise ConflictError(f"{store.locate(key)}: changed while it was read")
    exchange.ignore_range()  # If-Range failed, or the host does not tell the size
    return await _attempt(exchange, mount, key, kind)


async def _pieces(reply: Reply) -> Pieces:
    async with contextlib.aclosing(reply.stream()) as pieces:  # type: ignore[type-var]
        async for piece in pieces:
            yield piece


async def _send_many(
    exchange: Exchange, mount: Mount, key: str, plan: ResponsePlan, info: ObjectInfo
) -> Response:
    fetched: dict[Range, Buffer] = {}

    async def read(part: Range | None) -> Pieces:
        assert part
        if fetched:
            yield fetched[part]
            return
        with contextlib.closing(await mount.store.read(key, *part, version=info.version)) as reply:
            async with contextlib.aclosing(_pieces(reply)) as pieces:
                async for piece in pieces:
                    yield piece

    if (total := sum(stop - start for start, stop in plan.ranges)) > LARGEST_BATCH:
        return await plan.send(read)
    async with mount.memory.hold(exchange, total):
        found = await mount.store.read_pinned(key, plan.ranges, info)
        fetched = dict(zip(plan.ranges, found))
        return await plan.send(read)
