"""/slice: decoded values."""

import json
import math
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import gather
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import InvalidArgumentError, NotFoundError
from shardwise.format import dtypes, limits
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.checks import GoneError, OutdatedError
from shardwise.plan.rectilinear import objects_touched
from shardwise.plan.selection import Selection, select
from shardwise.plan.text import parse_selection
from shardwise.plan.values import allocate
from shardwise.service.datasets.mounts import Mount, is_name
from shardwise.service.protocol.content import send_bytes
from shardwise.service.protocol.exchange import Exchange, HTTPError, Response
from shardwise.service.routes import colormaps, coordinates, formats
from shardwise.service.routes.decoding import DATE_TEXT, Decoder
from shardwise.service.routes.meaning import Meaning
from shardwise.store.contract import Buffer

PARAMETERS = "select", "sel", "decode", "format", "range", "colormap"
DECODING = 32  # bytes for each value while it is decoded or searched
MOST_CHUNKS = 1 << 16
MOST_OBJECTS = 1 << 12
LEAST_WORK_LIMIT = 1 << 30  # decoded bytes; or 16 slices of the largest size, if that is more
WORK_AS_MEMORY = 16  # bytes to decode that count as one of an answer


class Query(NamedTuple):
    select: tuple[Any, ...]
    labels: dict[str, str]
    format: str
    decodes: bool
    contrast: formats.Contrast
    colormap: str | None

    @classmethod
    def of(cls, exchange: Exchange) -> "Query":
        query = exchange.request.query
        if not {*query} <= {*PARAMETERS} or any(
            len(query.getall(it)) > 1 for it in {*query} - {"sel"}
        ):
            raise HTTPError(400, f"the parameters are {', '.join(PARAMETERS)}, each at most once")

        def word(name: str, known: Collection[str]) -> str | None:
            if name in query and query[name].strip().lower() not in known:
                raise HTTPError(400, f"{name} must be one of {', '.join(known)}")
            return query.get(name, "").strip().lower() or None

        name, colormap = (
            word("format", formats.MEDIA_TYPES) or "npy",
            word("colormap", colormaps.NAMES),
        )
        if name != "png" and (given := {*query} & {"range", "colormap"}):
            raise HTTPError(400, f"{min(given)} goes with format=png")
        return cls(
            parse_index(query.get("select", "")),
            coordinates.parse_labels(",".join(query.getall("sel", ()))),
            name,
            bool(word("decode", ["cf"])),
            _contrast(query.get("range")),
            colormap,
        )


class _OutOfStepError(HTTPError):
    """Coordinates do not fit their axis, perhaps because only one is remembered from before."""


async def answer(largest: int, exchange: Exchange, mount: Mount, path: str) -> Response:
    query = Query.of(exchange)
    return await with_retry(mount, lambda: _send(largest, exchange, mount, path, query))


async def with_retry(mount: Mount, send: Callable[[], Awaitable[Response]]) -> Response:
    """Tries once more, with new metadata, if an array is not as it was remembered."""
    try:
        return await send()
    except (OutdatedError, GoneError, _OutOfStepError):
        mount.nodes.invalidate()
        return await send()


async def _send(
    largest: int, exchange: Exchange, mount: Mount, path: str, query: Query
) -> Response:
    array, index = await array_at(mount, path), query.select
    meaning = Meaning(metadata := array.metadata)
    if query.labels:
        picks = await _find_labels(largest, exchange, mount, path, meaning, query.labels)
        index = coordinates.with_picks(index, picks, meaning.names or [])
    decoder, dtype = None, metadata.dtype
    if query.decodes:
        await _date_bounds(mount, path, meaning)
        decoder = Decoder(meaning)
        dtype = DATE_TEXT if meaning.calendar else decoder.dtype  # the most that it takes
    chosen = choose(largest, metadata, index, dtype.itemsize)
    memory = formats.check(query.format, chosen.shape, dtype, query.colormap)
    memory += bool(decoder) * math.prod(chosen.shape) * DECODING
    async with mount.memory.hold(exchange, weight(metadata, chosen, memory)) as lower:
        values = await read(mount, array, chosen)
        data, dtype = await runtime.current().work(_encode, values, meaning, query, decoder)
        del values
        lower(len(data))
        headers = {"X-Shape": ",".join(map(str, chosen.shape)), "X-Dtype": _spelled(dtype)}
        return await send_bytes(exchange, data, formats.MEDIA_TYPES[query.format], headers)


def _encode(
    stored: dtypes.Array, meaning: Meaning, query: Query, decoder: Decoder | None
) -> tuple[Buffer, dtypes.DType]:
    values = decoder.values(stored) if decoder else stored
    if query.format != "png":
        return formats.encode(query.format, values), values.dtype
    shown, gaps = (it.reshape(stored.shape) for it in meaning.flat_with_gaps(stored))
    shown = values if decoder else shown
    return formats.picture(shown, gaps, query.contrast, query.colormap), values.dtype


async def _find_labels(
    largest: int,
    exchange: Exchange,
    mount: Mount,
    path: str,
    meaning: Meaning,
    labels: dict[str, str],
) -> dict[int, int | slice]:
    """The index or slice for each label, by the number of its axis."""
    names, shape = meaning.names or [], meaning.metadata.shape

    async def find(name: str) -> tuple[int, int | slice]:
        shown = f"{name!r:.40}"
        if names.count(name) != 1:
            there = ", ".join(filter(None, names)) or "none"
            raise HTTPError(400, f"{shown} does not name one axis; the names are {there:.300}")
        axis = names.index(name)
        if not (array := await _coordinate_of(mount, path, name, exchange.link_depth)):
            raise HTTPError(
                400, f"the axis {shown} has no coordinates; choose by index with select"
            )
        if array.metadata.shape != (shape[axis],):
            raise _OutOfStepError(400, f"the array {shown} does not have the length of its axis")
        whole = choose(largest, array.metadata, (...,))
        memory = shape[axis] * (array.metadata.dtype.itemsize + DECODING)
        async with mount.memory.hold(exchange, weight(array.metadata, whole, memory)):
            values = await read(mount, array, whole)
            return axis, await runtime.current().work(
                lambda: coordinates.Coordinate(name, array.metadata, values).pick(labels[name])
            )

    return dict(await gather(find, labels))


async def _coordinate_of(
    mount: Mount, path: str, name: str, link_depth: int = 0
) -> StoredArray | None:
    """The array that is named like an axis, in the same group or the nearest one above."""
    parts = path.split("/") if path and is_name(name) else []
    for depth in reversed(range(len(parts))):
        place = "/".join([*parts[:depth], name])
        if depth < link_depth and place != path:
            raise HTTPError(403, "coordinates lie outside this link; share the whole group")
        if array := (await mount.nodes.load(place))[1]:
            return array
    return None


async def _date_bounds(mount: Mount, path: str, meaning: Meaning) -> None:
    """Gives an array the dates of the coordinate that names it as its bounds, if one does.

    That one may lie outside a link: none of its values is read, and its units are the array's own.
    """
    names, is_pairs = meaning.names, meaning.metadata.shape[1:] == (2,)
    if names and names[0] and is_pairs and (array := await _coordinate_of(mount, path, names[0])):
        coordinate = Meaning(array.metadata)
        if coordinate.attributes.get("bounds") == path.rpartition("/")[2]:
            meaning.inherit_dates(coordinate)


def parse_index(text: str) -> tuple[Any, ...]:
    try:
        return parse_selection(text)
    except InvalidArgumentError as error:
        raise HTTPError(400, str(error)) from None


async def array_at(mount: Mount, path: str) -> StoredArray:
    found, array = await mount.nodes.load_finished(path)
    if found is None:
        raise NotFoundError
    if array is None:
        raise HTTPError(400, "this is a group; add the path of one of its arrays")
    return array


def choose(
    largest: int, metadata: ArrayMetadata, index: tuple[Any, ...], itemsize: int = 0
) -> Selection:
    """Refuses a selection that is wrong, or past a limit. `itemsize` is that of decoded values."""
    try:
        chosen = select(index, metadata.shape)
    except (IndexError, OverflowError) as error:
        raise HTTPError(400, str(error)) from None
    _check_limits(metadata, chosen, largest, max(itemsize, metadata.dtype.itemsize))
    return chosen


async def read(mount: Mount, array: StoredArray, chosen: Selection) -> dtypes.Array:
    values, wanted = allocate(chosen, array.metadata.dtype, None)
    if wanted:
        await array.read(wanted)
        await mount.nodes.check_coding(array)
    return values


def _spelled(dtype: dtypes.DType) -> str:
    spelled = "object" if dtype.hasobject else dtypes.to_v2(dtype.newbyteorder("<"))
    return spelled if isinstance(spelled, str) else json.dumps(spelled)


def _contrast(text: str | None) -> formats.Contrast:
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


def _check_limits(metadata: ArrayMetadata, chosen: Selection, largest: int, itemsize: int) -> None:
    chunks, objects = _chunks_touched(metadata, chosen), objects_touched(metadata, chosen)
    for amount, limit, what in (
        (len(chosen.shape), limits.RANK, "axes"),
        (math.prod(chosen.shape) * itemsize, largest, "bytes"),
        (chunks, MOST_CHUNKS, "chunks"),
        (objects, MOST_OBJECTS, "stored objects"),
        (_work(metadata, chosen), max(LEAST_WORK_LIMIT, 16 * largest), "bytes of decoding"),
    ):
        if amount > limit:
            raise HTTPError(400, f"the selection takes {amount:,} {what}; the limit is {limit:,}")
