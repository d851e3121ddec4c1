"""From a dask array to a stored one, in blocks that line up with the shards."""

import contextlib
import itertools
import math
import threading
from typing import Any, Unpack

from shardwise.api.array import Array
from shardwise.api.dask_blocks import import_dask_array
from shardwise.api.node import block
from shardwise.errors import InvalidArgumentError, StoreError
from shardwise.format.layout import Shape
from shardwise.handles.opening import CreateArguments, new_array
from shardwise.nodes.creating import erase_scratch
from shardwise.traffic.folder import StoreLike


def from_dask(source: Any, url: StoreLike, **arguments: Unpack[CreateArguments]) -> Array:
    """Compute a dask array into a new array, writing each shard once. As `create_array`."""
    dask_array = import_dask_array()
    if not isinstance(source, dask_array.Array):
        raise InvalidArgumentError(
            f"from_dask takes a dask array, not {type(source).__name__}; try create_array(data=...)"
        )
    if any(math.isnan(length) for length in source.shape):
        raise InvalidArgumentError("the shape is unknown; call compute_chunk_sizes() first")
    if taken := {"shape", "data"} & arguments.keys():
        raise TypeError(f"from_dask() takes the {min(taken)} from the dask array")
    arguments.setdefault("dtype", source.dtype)
    new = new_array(url, arguments | {"shape": source.shape})
    # No look at a graph can rule out that it reads what is to be replaced, so that goes last.
    if (staged := block(new.stage()) if arguments.get("overwrite") else None) is None:
        _store(source, array := Array(block(new.create())))
        return array
    try:
        _store(source, Array(staged))
    except BaseException:
        with contextlib.suppress(StoreError):
            block(erase_scratch(staged.store))
        raise
    return Array(block(new.create(staged)))


def _store(source: Any, array: Array) -> None:
    if array.size:
        blocks = tuple(map(_aligned, source.chunks, array.shards or array.chunks))
        # Another process would write to its own memory, and nothing would arrive here.
        scheduler = "threads" if array.url.startswith("memory://") else None
        target = _Target(array)
        try:
            import_dask_array().store(
                source.rechunk(blocks), target, lock=False, scheduler=scheduler
            )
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
    borders = {0, sum(blocks)}
    for at in itertools.accumulate(blocks[:-1]):
        borders.add(at // shard * shard)
    return tuple(stop - start for start, stop in itertools.pairwise(sorted(borders)))
