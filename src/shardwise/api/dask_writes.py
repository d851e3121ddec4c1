"""Computing a dask array into a stored one, in blocks that line up with the shards."""

import contextlib
import io
import itertools
import math
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from shardwise.api.dask_blocks import import_dask_array
from shardwise.api.node import block
from shardwise.concurrency.waiting import despite_ctrl_c, shield_steps
from shardwise.engine.progress import Advance, Progress, tracking
from shardwise.errors import StoreError
from shardwise.format import documents, dtypes
from shardwise.format.creation import array_document
from shardwise.format.layout import Shape
from shardwise.handles.array import ArrayHandle
from shardwise.handles.timeouts import in_time
from shardwise.plan.selection import Selection
from shardwise.plan.values import as_values, broadcast, unwrapped
from shardwise.storage.base import Storage
from shardwise.storage.folders import folder_of
from shardwise.storage.opening import is_zarrs, resolve
from shardwise.store.contract import scratch_name

_COMPUTED_AT_ONCE = 32 << 20  # bytes; a smaller array is computed whole, which is faster
# Packages whose tasks open an array only by a name or an object that the graph shows.
_TRANSPARENT = {"cloudpickle", "dask", "numpy", "pandas", "shardwise", "toolz", "xarray", "zarr"}

Lazily = Callable[[ArrayHandle], Any]
"""Gives an array as a dask array."""


def large_dask_array(handle: ArrayHandle, selection: Selection, values: Any) -> Any:
    """The dask array in `values`, if it is to be stored block by block."""
    if (dask_array := sys.modules.get("dask.array")) is None:
        return None
    values = unwrapped(values)
    most = min(_COMPUTED_AT_ONCE, handle.stored.budget.limits.computed_at_once)
    is_large = isinstance(values, dask_array.Array) and values.nbytes > most  # not if unknown
    return values if is_large and all(type(pick) is range for pick in selection.picks) else None


def assign(
    handle: ArrayHandle, selection: Selection, source: Any, progress: Progress, lazily: Lazily
) -> None:
    """Assigns as NumPy would, even if `source` reads the array itself."""
    with handle.checking_a_write():
        broadcast(np.broadcast_to(False, source.shape), selection.shape)
    if 0 in selection.shape:
        return
    block(handle.flush())
    dtype, keeps_nan = handle.metadata.dtype, handle.metadata.keeps_nan
    is_masked = isinstance(source._meta, np.ma.MaskedArray)  # noqa: SLF001
    may_be_refused = is_masked and (not keeps_nan or dtypes.no_value(dtype) is None)
    if is_masked or source.shape != selection.shape:  # broadcasting drops a mask
        meta = np.empty((0,) * source.ndim, dtype)
        source = source.map_blocks(_unmasked, dtype, keeps_nan, meta=meta)
    with contextlib.ExitStack() as stack:
        if may_be_refused or _may_read(source, handle.store):
            source = stack.enter_context(_staged(source, handle, lazily))
        store(source, handle, selection, stack.enter_context(tracking(progress, "write")))


def _unmasked(block: Any, dtype: dtypes.DType, keeps_nan: bool) -> dtypes.Array:
    return np.asarray(as_values(block, dtype, keeps_nan), dtype)


def store(source: Any, handle: ArrayHandle, selection: Selection, advance: Advance = None) -> None:
    """Computes and stores a dask array. `selection` is of slices and integers, and not empty."""
    dask_array, picks = import_dask_array(), list[Any](selection.picks)
    source = source[(0,) * max(0, source.ndim - len(selection.shape))]
    source = dask_array.broadcast_to(source, selection.shape)
    source = source[tuple(0 if length == 1 else slice(None) for length in source.shape)]
    source = source[tuple(None if len(pick) == 1 else slice(None) for pick in picks)]
    source = source[tuple(slice(None, None, 1 if pick.step > 0 else -1) for pick in picks)]
    picks = [pick if pick.step > 0 else pick[::-1] for pick in picks]
    blocks = tuple(map(_aligned, source.chunks, picks, handle.metadata.object_shape))
    # Another process would write to its own memory, and nothing would arrive here.
    scheduler = "threads" if handle.store.features.process_local else None
    try:
        with contextlib.closing(_Target(handle, picks, advance)) as target:
            dask_array.store(source.rechunk(blocks), target, lock=False, scheduler=scheduler)
    finally:
        handle.stored.note_change()  # this process's caches know nothing of other processes' writes


def _aligned(blocks: Shape, pick: range, shard: int) -> Shape:
    """The same blocks along an axis, with each border moved back to the border of a shard."""
    borders = {0, len(pick)}
    for at in itertools.accumulate(blocks[:-1]):
        if at < len(pick):
            borders.add(len(range(pick.start, pick[at] // shard * shard, pick.step)))
    return tuple(stop - start for start, stop in itertools.pairwise(sorted(borders)))


class _Target:
    """What dask stores into. Its threads outlive an error or Ctrl-C, so `close` stops writes."""

    def __init__(self, handle: ArrayHandle, picks: list[range], advance: Advance = None) -> None:
        self._handle, self._picks, self._advance = handle, picks, advance
        self._closed, self._writing, self._changed = False, 0, threading.Condition()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Target, (self._handle, self._picks)

    def __setitem__(self, slices: tuple[slice, ...], values: Any) -> None:
        picks = [pick[part] for pick, part in zip(self._picks, slices)]
        selection = Selection([*picks], (), tuple(map(len, picks)))
        with self._changed:
            if self._closed:
                return
            self._writing += 1
        try:
            if rest := self._handle.begin_write(selection, values):
                block(rest)
        finally:
            with self._changed:
                self._writing -= 1
                self._changed.notify_all()
        if self._advance:
            self._advance(math.prod(selection.shape) / math.prod(map(len, self._picks)))

    def close(self) -> None:
        def stop() -> None:
            with self._changed:
                self._closed = True
                self._changed.wait_for(lambda: not self._writing)

        despite_ctrl_c(stop)


def _may_read(source: Any, store: Storage) -> bool:
    """Whether a graph mentions an array, or has code that could open it unseen.

    A mention is an open array at that place, or text that ends in its name. The user's own
    functions and classes count as part of the graph, with the globals that they use.
    """
    import cloudpickle

    def place(folder: Storage) -> str:
        return str(folder_of(folder).real_path() or folder.url)

    ours, found, searched = place(store), False, dict[int, object]()
    packages = set[str]()
    names = {url.rstrip("/").rpartition("/")[2] for url in (ours, store.url)}

    class Search(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, thing: object) -> object:
            nonlocal found
            if isinstance(thing, FunctionType | BuiltinFunctionType | type):
                packages.add((thing.__module__ or "builtins").partition(".")[0])
            if isinstance(thing, str):
                found |= thing.rstrip("/").rpartition("/")[2] in names
            elif isinstance(thing, Storage) or is_zarrs(thing):
                other = resolve(thing)  # type: ignore[arg-type]
                is_unknown = store.features.adapted or other.features.adapted
                found |= is_unknown or f"{ours}/".startswith(f"{place(other)}/")
            elif _is_users_code(thing) and id(thing) not in searched:
                contents = _contents(thing)
                searched.update({id(thing): thing, id(contents): contents})
                return contents  # which is searched in its place
            elif not (isinstance(thing, np.ndarray) and thing.dtype.kind != "O"):
                return None
            return True

    try:
        Search(io.BytesIO()).dump(source.dask)
    except Exception:  # a lock, say, cannot be pickled, so assume the worst of the rest
        return True
    is_opaque = bool(packages - _TRANSPARENT - sys.stdlib_module_names)
    # Only a zip that is being written cannot delete, and nothing can open that by its name.
    return found or (is_opaque and store.features.deletes)


def _is_users_code(thing: object) -> bool:
    """Whether it is a function, a class or a module from a file that is not installed."""
    if not isinstance(thing, FunctionType | type | ModuleType):
        return False
    name = thing.__name__ if isinstance(thing, ModuleType) else str(thing.__module__)
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_known = name.partition(".")[0] in ("shardwise", *sys.stdlib_module_names)
    return bool(file) and not (is_known or "site-packages" in file or "dist-packages" in file)


def _contents(code: Any) -> object:
    """What it holds, where a pickle would give only its name."""
    if not isinstance(code, FunctionType):
        return [it for name, it in vars(code).items() if callable(it) or not name.startswith("__")]
    copy = FunctionType(code.__code__, code.__globals__, None, code.__defaults__, code.__closure__)
    copy.__kwdefaults__ = code.__kwdefaults__
    return copy


@contextlib.contextmanager
def _staged(source: Any, handle: ArrayHandle, lazily: Lazily) -> Iterator[Any]:
    """The same values, computed into a scratch array first."""
    dtype = handle.metadata.dtype
    kept = dtype if dtype.isnative else dtype.newbyteorder("=")
    if dtype.names:  # Zarr v3 has no type for some records, so they are kept as bytes
        kept = np.dtype((np.void, dtype.itemsize))
        source = source.astype(dtype).view(kept)
    document = array_document(source.shape, kept, chunks_per_shard=64)
    scratch = ArrayHandle(handle.store.child(scratch_name()), document, handle.options)
    folder, data = scratch.store, documents.serialize(document)
    try:
        block(in_time(folder, handle.options, lambda: folder.write("zarr.json", data)))
        store(source, scratch, scratch.select(...))
        yield lazily(scratch).view(dtype) if dtype.names else lazily(scratch)
    finally:
        try:
            block(in_time(folder, handle.options, lambda: shield_steps(folder_of(folder).remove())))
        except StoreError as error:
            warnings.warn(f"{folder.url}: is left over; delete it: {error}", stacklevel=2)
