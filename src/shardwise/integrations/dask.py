"""To and from dask arrays, in blocks that line up with the shards."""

import itertools
import math
import uuid
from types import ModuleType
from typing import Any, Unpack

from shardwise.aio.opening import CreateArguments
from shardwise.api.array import Array
from shardwise.api.opening import create_array
from shardwise.errors import InvalidArgumentError, MissingExtraError
from shardwise.traffic.opened import StoreLike, resolve

Shape = tuple[int, ...]


def _dask_array() -> ModuleType:
    try:
        import dask.array
    except ImportError as error:
        raise MissingExtraError('this needs dask: pip install "dask[array]"') from error
    return dask.array


def _grown(unit: Shape, bounds: Shape, itemsize: int) -> Shape:
    """The most whole units within the bounds that dask's `array.chunk-size` has room for."""
    import dask

    room = dask.utils.parse_bytes(dask.config.get("array.chunk-size")) // itemsize
    sides = [max(1, min(side, bound)) for side, bound in zip(unit, bounds)]
    counts = [max(1, -(-bound // side)) for side, bound in zip(sides, bounds)]
    left = max(1, room // math.prod(sides))
    for done, axis in enumerate(sorted(range(len(unit)), key=counts.__getitem__)):
        times = min(counts[axis], int(left ** (1 / (len(unit) - done)) + 1e-9))
        sides[axis], left = min(sides[axis] * times, max(1, bounds[axis])), left // times
    return tuple(sides)


def _cut(length: int, shard: int, block: int) -> Shape:
    """Lengths along an axis. Blocks smaller than a shard begin anew in each shard."""
    outer = max(shard, block)
    return tuple(
        min(block, start + outer - at, length - at)
        for start in range(0, length, outer)
        for at in range(start, min(start + outer, length), block)
    ) or (0,)


def to_dask(array: Array, chunks: Any) -> Any:
    """A block is some whole shards or, where one shard is too large, whole chunks of one."""
    dask_array = _dask_array()
    if isinstance(chunks, str) and chunks == "auto":
        shard, itemsize = array.shards or array.chunks, array.dtype.itemsize
        inside = tuple(map(min, shard, array.shape))
        block = _grown(array.chunks, inside, itemsize)
        if block == inside:
            block = _grown(shard, array.shape, itemsize)
        chunks = tuple(map(_cut, array.shape, shard, block))
    # A fresh name, since a scheduler would take a rewritten array for the one that it has cached.
    name = f"shardwise-{uuid.uuid4().hex}"
    meta = dask_array.utils.meta_from_array(None, array.ndim, array.dtype)
    return dask_array.from_array(array, chunks, name=name, meta=meta, asarray=True)


def from_dask(source: Any, url: StoreLike, **arguments: Unpack[CreateArguments]) -> Array:
    """Compute a dask array into a new array, writing each shard once. As `create_array`."""
    dask_array = _dask_array()
    if not isinstance(source, dask_array.Array):
        raise InvalidArgumentError(
            f"from_dask takes a dask array, not {type(source).__name__}; try create_array(data=...)"
        )
    if any(math.isnan(length) for length in source.shape):
        raise InvalidArgumentError("the shape is unknown; call compute_chunk_sizes() first")
    if taken := {"shape", "data"} & arguments.keys():
        raise TypeError(f"from_dask() takes the {min(taken)} from the dask array")
    if arguments.get("overwrite"):
        _refuse_own_input(source, resolve(url, arguments.get("storage_options")).url)
    arguments.setdefault("dtype", source.dtype)
    array = create_array(url, shape=source.shape, **arguments)  # type: ignore[misc]
    if array.size:
        shard = array.shards or array.chunks
        blocks = tuple(map(_aligned, source.chunks, shard))
        # Another process would write to its own memory, and nothing would arrive here.
        scheduler = "threads" if array.url.startswith("memory://") else None
        dask_array.store(source.rechunk(blocks), array, lock=False, scheduler=scheduler)
    return array


def _refuse_own_input(source: Any, url: str) -> None:
    """Overwriting comes first, so the computation would find its input gone."""
    for name, layer in source.dask.layers.items():
        # `from_array` keeps its array in a layer of that name.
        array = layer.get(name) if name.startswith("original-") else None
        if isinstance(array, Array) and f"{array.url}/".startswith(f"{url}/"):
            raise InvalidArgumentError(f"{url}: the dask array reads from there")


def _aligned(blocks: Shape, shard: int) -> Shape:
    """The same blocks along an axis, with each border moved back to the border of a shard."""
    borders, at = {0, sum(blocks)}, 0
    for block in blocks[:-1]:
        at += block
        borders.add(at // shard * shard)
    return tuple(stop - start for start, stop in itertools.pairwise(sorted(borders)))
