"""Pairing selections with the arrays that they are read into or written from."""

import asyncio
import math
import tempfile
from typing import Any

import numpy as np

from shardwise.errors import InvalidArgumentError
from shardwise.format.dtypes import Array, DType
from shardwise.plan.selection import Selection

Wanted = list[tuple[Selection, Array]]
"""Selections that are not empty, each with its aligned array."""

SPOOL_BYTES = 256 << 20


def allocate(selection: Selection, dtype: DType, out: Array | None) -> tuple[Array, Wanted]:
    """The array to read into. It is `out` wherever that can be viewed as the selection needs."""
    if out is not None and not (
        isinstance(out, np.ndarray)
        and out.shape == selection.shape
        and out.flags.writeable
        and np.can_cast(dtype, out.dtype)
    ):
        given = f"{out.dtype} {out.shape}" if isinstance(out, np.ndarray) else type(out).__name__
        raise InvalidArgumentError(
            f"out must be a writable NumPy array of shape {selection.shape} that can hold "
            f"{dtype}, not {given}"
        )
    result = np.empty(selection.shape, dtype) if out is None else out
    try:
        return result, [(selection, selection.align(result, copy=False))] if result.size else []
    except ValueError:
        return allocate(selection, dtype, None)


def as_values(values: Any, dtype: DType) -> Array:
    """An array that converts to `dtype` without fail. Numbers are converted later, in batches."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and dtype.kind in "biufc":
        return np.asarray(values)
    try:
        if values is None:
            raise TypeError("None is no value")
        array = np.asarray(values, dtype)
        if dtype.kind == "O" and not all(isinstance(item, bytes) for item in array.flat):
            raise TypeError("each value must be bytes")
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgumentError(f"the values cannot be stored as {dtype}: {error}") from error
    return array


def broadcast(values: Array, shape: tuple[int, ...]) -> Array:
    extra = max(0, values.ndim - len(shape))
    try:
        return np.broadcast_to(values.reshape(values.shape[extra:]), shape)
    except ValueError:
        raise InvalidArgumentError(
            f"could not broadcast input array from shape {values.shape} into shape {shape}"
        ) from None


class Batch:
    """Copies of writes that wait. Past `memory` bytes they wait in temporary files."""

    def __init__(self, memory: int) -> None:
        self.depth, self.writes, self.storing = 0, Wanted(), asyncio.Lock()
        self._room, self._spool = memory, np.empty(0, np.uint8)

    def add(self, selection: Selection, values: Array) -> None:
        picks = [pick if isinstance(pick, range) else pick.copy() for pick in selection.picks]
        kept = self._allocate(values.shape, values.dtype)
        kept[...] = values
        aligned = selection.align(broadcast(kept, selection.shape))
        self.writes.append((selection._replace(picks=picks), aligned))

    def _allocate(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        self._room -= size
        if self._room >= 0 or dtype.hasobject:
            return np.empty(shape, dtype)
        if len(self._spool) < size:
            with tempfile.TemporaryFile() as file:
                self._spool = np.memmap(file, np.uint8, "w+", shape=max(size, SPOOL_BYTES))
        taken, self._spool = self._spool[:size], self._spool[size + -size % 16 :]
        return np.asarray(taken).view(dtype).reshape(shape)
