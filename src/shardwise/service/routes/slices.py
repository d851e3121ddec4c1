"""/slice: decoded values."""

import json
import math

from shardwise.concurrency import runtime
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import InvalidArgumentError, NotFoundError
from shardwise.format import dtypes, limits
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.checks import GoneError, OutdatedError
from shardwise.plan.rectilinear import objects_touched
from shardwise.plan.selection import Selection, select
from shardwise.plan.text import parse_selection
from shardwise.plan.values import allocate
from shardwise.service.datasets.mounts import Mount
from shardwise.service.protocol.content import send_bytes
from shardwise.service.protocol.exchange import Exchange, HTTPError, Response
from shardwise.service.routes import formats
from shardwise.service.routes.meaning import Meaning

MOST_CHUNKS = 1 << 16
MOST_OBJECTS = 1 << 12
LEAST_WORK_LIMIT = 1 << 30  # decoded bytes; or 16 slices of the largest size, if that is more
WORK_AS_MEMORY = 16  # bytes to decode that count as one of an answer


async def answer(largest: int, exchange: Exchange, mount: Mount, path: str) -> Response:
    query = exchange.request.query
    if not {*query} <= {"select", "format", "range"} or len({*query}) < len(query):
        raise HTTPError(400, "the parameters are select, format and range, each at most once")
    if (name := query.get("format", "npy").strip().lower()) not in formats.MEDIA_TYPES:
        raise HTTPError(400, f"format must be one of {', '.join(formats.MEDIA_TYPES)}")
    contrast = _contrast(query.get("range"), name)
    try:
        return await _send(largest, exchange, mount, path, name, contrast)
    except (OutdatedError, GoneError):
        mount.nodes.invalidate()
        return await _send(largest, exchange, mount, path, name, contrast)


async def _send(
    largest: int, exchange: Exchange, mount: Mount, path: str, name: str, contrast: formats.Contrast
) -> Response:
    array, chosen = await choose(largest, mount, path, exchange.request.query.get("select", ""))
    memory = formats.check(name, chosen.shape, dtype := array.metadata.dtype)
    async with mount.memory.hold(exchange, weight(array.metadata, chosen, memory)) as lower:
        values = await read(array, chosen)
        meaning = Meaning(array.metadata) if name == "png" else None
        data = await runtime.current().work(formats.encode, name, values, contrast, meaning)
        del values
        lower(len(data))
        headers = {"X-Shape": ",".join(map(str, chosen.shape)), "X-Dtype": _spelled(dtype)}
        return await send_bytes(exchange, data, formats.MEDIA_TYPES[name], headers)


async def choose(largest: int, mount: Mount, path: str, text: str) -> tuple[StoredArray, Selection]:
    """Refuses a selection that is wrong, or past a limit."""
    try:
        index = parse_selection(text)
    except InvalidArgumentError as error:
        raise HTTPError(400, str(error)) from None
    found, array = await mount.nodes.load(path)
    if found is None:
        await mount.nodes.check_not_unfinished(path)
        found, array = await mount.nodes.load(path)  # a replacement may just have ended
    if found is None:
        raise NotFoundError
    if array is None:
        raise HTTPError(400, "this is a group; add the path of one of its arrays")
    try:
        chosen = select(index, array.metadata.shape)
    except (IndexError, OverflowError) as error:
        raise HTTPError(400, str(error)) from None
    _check_limits(array.metadata, chosen, largest)
    return array, chosen


async def read(array: StoredArray, chosen: Selection) -> dtypes.Array:
    values, wanted = allocate(chosen, array.metadata.dtype, None)
    if wanted:
        await array.read(wanted)
    return values


def _spelled(dtype: dtypes.DType) -> str:
    spelled = "object" if dtype.hasobject else dtypes.to_v2(dtype.newbyteorder("<"))
    return spelled if isinstance(spelled, str) else json.dumps(spelled)


def _contrast(text: str | None, name: str) -> formats.Contrast:
    if text is not None and name != "png":
        raise HTTPError(400, "range goes with format=png")
    if text is None or text == "auto":
        return text
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        low = high = 0
    if not -math.inf < low < high < math.inf:
        raise HTTPError(400, "range must be 'auto', or two rising numbers such as 0,4095")
    return low, high


def weight(metadata: ArrayMetadata, chosen: Selection, memory: int) -> int:
    """The memory to hold. Decoding counts too, or small answers could keep all threads busy."""
    return max(memory, _work(metadata, chosen) // WORK_AS_MEMORY)


def _work(metadata: ArrayMetadata, chosen: Selection) -> int:
    """The bytes to decode. A codec around the whole shard leaves no chunk readable alone."""
    if metadata.sharding and metadata.sharding.wrappers:
        return objects_touched(metadata, chosen) * metadata.object_bytes
    return _chunks_touched(metadata, chosen) * metadata.codec.nbytes


def _chunks_touched(metadata: ArrayMetadata, chosen: Selection) -> int:
    return chosen.touched(metadata.chunks) if metadata.shards else objects_touched(metadata, chosen)


def _check_limits(metadata: ArrayMetadata, chosen: Selection, largest: int) -> None:
    chunks, objects = _chunks_touched(metadata, chosen), objects_touched(metadata, chosen)
    for amount, limit, what in (
        (len(chosen.shape), limits.RANK, "axes"),
        (math.prod(chosen.shape) * metadata.dtype.itemsize, largest, "bytes"),
        (chunks, MOST_CHUNKS, "chunks"),
        (objects, MOST_OBJECTS, "stored objects"),
        (_work(metadata, chosen), max(LEAST_WORK_LIMIT, 16 * largest), "bytes of decoding"),
    ):
        if amount > limit:
            raise HTTPError(400, f"the selection takes {amount:,} {what}; the limit is {limit:,}")
