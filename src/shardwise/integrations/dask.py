"""To and from dask arrays, in blocks that line up with the shards."""

import contextlib
import itertools
import math
import threading
import uuid
from types import ModuleType
from typing import Any, Unpack

from shardwise.aio.opening import CreateArguments, plan_array
from shardwise.api.array import Array
from shardwise.api.node import block
from shardwise.errors import InvalidArgumentError, MissingExtraError, StoreError
from shardwise.traffic.opened import StoreLike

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
    arguments.setdefault("dtype", source.dtype)
    plan = plan_array(url, arguments | {"shape": source.shape})
    # No look at a graph can rule out that it reads what is to be replaced, so that goes last.
    if (staged := block(plan.stage()) if arguments.get("overwrite") else None) is None:
        _store(source, array := Array(block(plan.carry_out())))
        return array
    try:
        _store(source, Array(staged))
    except BaseException:
        with contextlib.suppress(StoreError):
            block(plan.discard(staged))
        raise
    try:
        array = Array(block(plan.carry_out(staged)))
    except BaseException as error:
        error.add_note(f"What was computed is kept at {staged.url}")
        raise
    block(plan.discard(staged))
    return array


def _store(source: Any, array: Array) -> None:
    if array.size:
        blocks = tuple(map(_aligned, source.chunks, array.shards or array.chunks))
        # Another process would write to its own memory, and nothing would arrive here.
        scheduler = "threads" if array.url.startswith("memory://") else None
        target = _Target(array)
        try:
            _dask_array().store(source.rechunk(blocks), target, lock=False, scheduler=scheduler)
        finally:
            target.close()


class _Target:
    """dask's threads run on after an error or Ctrl-C. Their writes must not."""

    def __init__(self, array: Array) -> None:
        self._array, self._closed, self._writing = array, False, 0
        self._changed = threading.Condition()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Target, (self._array,)

    def __setitem__(self, selection: Any, values: Any) -> None:
        with self._changed:
            if self._closed:
                return
            self._writing += 1
        try:
            self._array[selection] = values
        finally:
            with self._changed:
                self._writing -= 1
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._writing)


def _aligned(blocks: Shape, shard: int) -> Shape:
    """The same blocks along an axis, with each border moved back to the border of a shard."""
    borders, at = {0, sum(blocks)}, 0
    for length in blocks[:-1]:
        at += length
        borders.add(at // shard * shard)
    return tuple(stop - start for start, stop in itertools.pairwise(sorted(borders)))
