"""Batches of rows for training."""

import contextlib
import numbers
import warnings
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwise.api.array import Array
from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Use
from shardwise.concurrency.semaphore import Lease
from shardwise.concurrency.tasks import each
from shardwise.errors import InvalidArgumentError
from shardwise.format import dtypes
from shardwise.format.chunk import Ints
from shardwise.handles.array import ArrayHandle
from shardwise.handles.properties import handle_of
from shardwise.plan.shuffling import Epoch, Window
from shardwise.plan.strings import mean_length


def batches(
    arrays: Array | Sequence[Array],
    batch_size: int,
    *,
    shuffle: bool = True,
    seed: int = 0,
    epoch: int = 0,
    rank: int = 0,
    world_size: int = 1,
    start: int = 0,
) -> Iterator[Any]:
    """One epoch of rows: arrays for one array, tuples of them for a list. `start` counts batches.

    Blocks of chunks are shuffled, and then the rows of as many blocks as the budget has room for.
    """
    alone = not isinstance(arrays, list | tuple)
    handles = _checked_arrays([arrays] if alone else arrays)
    counts = {"seed": seed, "epoch": epoch, "rank": rank, "start": start}
    for name, value in (counts | {"batch_size": batch_size, "world_size": world_size}).items():
        least = int(name not in counts)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            raise InvalidArgumentError(f"{name} must be an integer from {least} up, not {value!r}")
    if rank >= world_size:
        raise InvalidArgumentError(f"rank must be less than world_size ({world_size}), not {rank}")
    budget = min((handle.stored.budget for handle in handles), key=lambda it: it.capacity)
    plan = Epoch(
        [handle.metadata for handle in handles],
        budget.limits.shuffle_window,
        (int(seed), int(epoch)) if shuffle else None,
        max(map(_string_length, handles)),
    )
    if wanted := plan.memory_to_mix():
        mebibytes = budget.limits.memory_for_shuffle_window(wanted) // 2**20 + 1
        warnings.warn(
            f"{handles[0].store.url}: so few of its chunks fit in memory that rows are hardly "
            "shuffled, and chunks may be fetched several times. Open the arrays with "
            f'max_memory="{mebibytes}MiB" or more, or store fewer '
            "rows in a chunk",
            stacklevel=2,
        )
    skipped = int(start) * int(batch_size)
    windows = plan.windows(int(rank), int(world_size), skipped)
    loaded = _load_ahead(handles, windows, budget, plan.row_bytes)
    return _into_batches(loaded, int(batch_size), plan.rows_each(int(world_size)) - skipped, alone)


def _string_length(handle: ArrayHandle) -> int:
    """Measures the strings of the first chunk, which is the same on every rank. 0 for numbers."""
    if not handle.metadata.dtype.hasobject:
        return 0
    (sample,) = handle.read_blocking([handle.select(tuple(map(slice, handle.metadata.chunks)))])
    return mean_length(np.ravel(sample))


def _checked_arrays(arrays: Any) -> list[ArrayHandle]:
    for array in arrays:
        if not isinstance(array, Array):
            raise InvalidArgumentError(
                f"batches takes a shardwise.Array or a list of them, not {type(array).__name__}"
            )
        if not array.ndim:
            raise InvalidArgumentError(f"{array.url}: has no axes, and so no rows")
    if not arrays:
        raise InvalidArgumentError("batches needs at least one array")
    if len({*map(len, arrays)}) > 1:
        lengths = ", ".join(f"{array.url} has {len(array)}" for array in arrays)
        raise InvalidArgumentError(f"the arrays must have equally many rows, but {lengths}")
    return [*map(handle_of, arrays)]


class _Loaded(NamedTuple):
    values: list[dtypes.Array]
    order: Ints
    job: runtime.Job[None]
    lease: Lease | None


def _load_ahead(
    handles: list[ArrayHandle], windows: Iterator[Window], budget: Budget, row_bytes: int
) -> Generator[_Loaded, None, None]:
    """Yields windows while it fetches the next, if there is memory to spare for that."""
    owner, loading = runtime.current(), list[_Loaded]()
    shapes = [(handle.metadata.shape[1:], handle.metadata.dtype) for handle in handles]

    def begin(window: Window, force: bool) -> bool:
        rows = sum(map(len, window.runs))
        if (lease := budget.lease_if_free(Use.KEEP, rows * row_bytes)) or force:
            values = [np.empty((rows, *shape), dtype) for shape, dtype in shapes]
            job = runtime.Job(_fill(handles, values, window), owner.loop)
            loading.append(_Loaded(values, window.order, job, lease))
            job.start()
        return bool(lease or force)

    try:
        coming = next(windows, None)
        while loading or coming:
            if coming and not loading and begin(coming, force=True):
                coming = next(windows, None)
            loading[0].job.wait()
            if coming and begin(coming, force=False):
                coming = next(windows, None)
            yield loading[0]
            owner.check_not_forked("this iterator")
            del loading[0]
    finally:
        for it in loading:
            it.job.cancel()


async def _fill(handles: list[ArrayHandle], values: list[dtypes.Array], window: Window) -> None:
    needed = [*window.needed()]

    async def fill_one(pair: tuple[ArrayHandle, dtypes.Array]) -> None:
        handle, array = pair
        selections = [handle.select(slice(run.start, run.stop)) for run, _ in needed]
        outs = [array[at : at + len(run)] for run, at in needed]
        await handle.read(selections, outs, reads_ahead=False)

    await each(fill_one, [*zip(handles, values)])


def _into_batches(
    windows: Generator[_Loaded, None, None], size: int, left: int, alone: bool
) -> Iterator[Any]:
    """Cuts windows into batches. A batch may have rows of several windows."""
    batch, filled = list[dtypes.Array](), 0
    with contextlib.closing(windows):
        for values, order, _, lease in windows:
            while len(order):
                length = min(size, left)
                batch = batch or [np.empty((length, *it.shape[1:]), it.dtype) for it in values]
                rows, order = order[: length - filled], order[length - filled :]
                for number, target in enumerate(batch):
                    # With "raise", NumPy would copy through a buffer.
                    values[number].take(rows, 0, target[filled : filled + len(rows)], "clip")
                if (filled := filled + len(rows)) == length:
                    yield batch[0] if alone else tuple(batch)
                    batch, filled, left = [], 0, left - length
            del values, order, _, lease  # free this window before another is fetched
