"""Batches of rows for training."""

import contextlib
import numbers
import operator
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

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

Column: TypeAlias = Array | np.ndarray


class Batches(Iterator[Any]):
    """The batches of one epoch. Its length is their number, however many have been taken."""

    def __init__(self, batches: Generator[Any, None, None], count: int) -> None:
        self._batches, self._count = batches, count

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return self._count

    def close(self) -> None:
        """Stops fetching ahead."""
        self._batches.close()


def batches(
    arrays: Array | Sequence[Column] | Mapping[Any, Column],
    batch_size: int,
    *,
    rows: Any = None,
    drop_last: bool = False,
    shuffle: bool = True,
    seed: int = 0,
    epoch: int = 0,
    rank: int = 0,
    world_size: int = 1,
    start: int = 0,
) -> Batches:
    """One epoch of rows: arrays for one array, tuples for a list, and dicts for a dict.

    Blocks of chunks are shuffled, and then the rows of as many blocks as the budget has room for.
    `rows` chooses some, as an index would in NumPy. `start` counts batches.
    """
    columns, pack = _columns_of(arrays)
    handles = [handle_of(column) for column in columns if isinstance(column, Array)]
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
        _chosen_rows(rows, len(columns[0])),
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
    size = int(batch_size)
    left = max(0, plan.rows_each(int(world_size)) - int(start) * size)
    left -= left % size if drop_last else 0
    windows = plan.windows(int(rank), int(world_size), int(start) * size)
    loaded = _load_ahead(handles, plan, windows, budget, is_numbered=len(handles) < len(columns))

    def complete(batch: list[dtypes.Array]) -> Any:
        stored = iter(batch)
        return pack([next(stored) if isinstance(it, Array) else it[batch[-1]] for it in columns])

    return Batches(_into_batches(loaded, size, left, complete), -(-left // size))


def _string_length(handle: ArrayHandle) -> int:
    """Measures the strings of the first chunk, which is the same on every rank. 0 for numbers."""
    if not handle.metadata.dtype.hasobject:
        return 0
    (sample,) = handle.read_blocking([handle.select(tuple(map(slice, handle.metadata.chunks)))])
    return mean_length(np.ravel(sample))


def _columns_of(arrays: Any) -> tuple[list[Column], Callable[[list[dtypes.Array]], Any]]:
    """The arrays, and what puts a batch of each into the form in which they were given."""
    if isinstance(arrays, Mapping):
        names = [*arrays]
        return _checked({it: arrays[it] for it in names}), lambda batch: dict(zip(names, batch))
    if isinstance(arrays, list | tuple):
        return _checked(dict(enumerate(arrays))), tuple
    return _checked({0: arrays}), operator.itemgetter(0)


def _checked(arrays: dict[Any, Any]) -> list[Column]:
    def name(key: object) -> str:
        return arrays[key].url if isinstance(arrays[key], Array) else f"NumPy array {key!r:.80}"

    for key, array in arrays.items():
        if not isinstance(array, Array | np.ndarray):
            raise InvalidArgumentError(
                "batches takes a shardwise.Array, or a list or dict of them and of NumPy arrays; "
                f"not {type(array).__name__}"
            )
        if not array.ndim:
            raise InvalidArgumentError(f"{name(key)}: has no axes, and so no rows")
    if not any(isinstance(array, Array) for array in arrays.values()):
        raise InvalidArgumentError("batches needs at least one array that is a shardwise.Array")
    if len({*map(len, arrays.values())}) > 1:
        lengths = ", ".join(f"{name(key)} has {len(array)}" for key, array in arrays.items())
        raise InvalidArgumentError(f"the arrays must have equally many rows, but {lengths}")
    return [*arrays.values()]


def _chosen_rows(rows: Any, length: int) -> Ints | None:
    """The numbers of the rows that a slice, a range, a list or a mask chooses."""
    if rows is None:
        return None
    if isinstance(rows, slice):
        return np.arange(*rows.indices(length))
    given = np.asarray(sorted(rows) if isinstance(rows, Set) else rows)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise InvalidArgumentError(
            "rows must be a slice, a list of integers, or a mask with an entry for each row; "
            f"not {given.dtype} of shape {given.shape}"
        )
    if given.dtype == bool:
        if len(given) != length:
            raise InvalidArgumentError(f"rows is a mask of {len(given)}, for {length} rows")
        return np.flatnonzero(given)
    for extreme in map(int, (given.min(), given.max()) if given.size else ()):
        if not -length <= extreme < length:
            raise InvalidArgumentError(f"rows has {extreme}, but the arrays have {length} rows")
    return given.astype(np.int64) % max(length, 1)


class _Loaded(NamedTuple):
    values: list[dtypes.Array]
    order: Ints
    job: runtime.Job[None]
    lease: Lease | None


def _load_ahead(
    handles: list[ArrayHandle],
    plan: Epoch,
    windows: Iterator[Window],
    budget: Budget,
    is_numbered: bool,
) -> Generator[_Loaded, None, None]:
    """Yields windows while it fetches the next, if there is memory to spare for that.

    If it `is_numbered`, the rows' numbers follow the arrays' values.
    """
    owner, loading = runtime.current(), list[_Loaded]()
    shapes = [(handle.metadata.shape[1:], handle.metadata.dtype) for handle in handles]

    row_bytes = plan.row_bytes + 8 * is_numbered

    def begin(window: Window, force: bool) -> bool:
        rows = sum(map(len, window.runs))
        if (lease := budget.lease_if_free(Use.KEEP, rows * row_bytes)) or force:
            values = [np.empty((rows, *shape), dtype) for shape, dtype in shapes]
            job = runtime.Job(_fill(handles, plan, values, window), owner.loop)
            if is_numbered:
                values = [*values, np.r_[*map(plan.index_of, window.runs)]]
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


async def _fill(
    handles: list[ArrayHandle], plan: Epoch, values: list[dtypes.Array], window: Window
) -> None:
    needed = [*window.needed()]

    async def fill_one(pair: tuple[ArrayHandle, dtypes.Array]) -> None:
        handle, array = pair
        selections = [handle.select(plan.index_of(run)) for run, _ in needed]
        outs = [array[at : at + len(run)] for run, at in needed]
        await handle.read(selections, outs, reads_ahead=False)

    await each(fill_one, [*zip(handles, values)])


def _into_batches(
    windows: Generator[_Loaded, None, None],
    size: int,
    left: int,
    complete: Callable[[list[dtypes.Array]], Any],
) -> Generator[Any, None, None]:
    """Cuts windows into batches, until `left` rows are used. A batch may span several windows."""
    batch, filled = list[dtypes.Array](), 0
    with contextlib.closing(windows):
        for values, order, _, lease in windows if left else ():
            while len(order):
                length = min(size, left)
                batch = batch or [np.empty((length, *it.shape[1:]), it.dtype) for it in values]
                rows, order = order[: length - filled], order[length - filled :]
                for number, target in enumerate(batch):
                    # With "raise", NumPy would copy through a buffer.
                    values[number].take(rows, 0, target[filled : filled + len(rows)], "clip")
                if (filled := filled + len(rows)) == length:
                    yield complete(batch)
                    batch, filled, left = [], 0, left - length
                    if not left:
                        return
            del values, order, _, lease  # free this window before another is fetched
