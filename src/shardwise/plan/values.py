"""Pairing selections with the arrays that they are read into or written from."""

import sys
from typing import Any

import numpy as np

from shardwise.errors import InvalidArgumentError
from shardwise.format import dtypes
from shardwise.format.dtypes import Array, DType
from shardwise.plan.selection import Selection
from shardwise.plan.slabs import SLAB, slabs

Wanted = list[tuple[Selection, Array]]
"""Selections that are not empty, each with its aligned array."""
_LAZY = "dask.", "xarray.", "netCDF4"
_WITH_NAN = float, complex, np.inexact, np.datetime64, np.timedelta64


def allocate(selection: Selection, dtype: DType, out: Array | None) -> tuple[Array, Wanted]:
    """The array to read into. It is `out`, if that is given."""
    if out is not None:
        _check_out(out, selection.shape, dtype)
    result = np.empty(selection.shape, dtype) if out is None else out
    return result, [(selection, selection.align(result))] if result.size else []


def _check_out(out: Array, shape: tuple[int, ...], dtype: DType) -> None:
    if not (
        isinstance(out, np.ndarray)
        and out.shape == shape
        and out.flags.writeable
        and np.can_cast(dtype, out.dtype)
    ):
        given = f"{out.dtype} {out.shape}" if isinstance(out, np.ndarray) else type(out).__name__
        raise InvalidArgumentError(
            f"out must be a writable NumPy array of shape {shape} that can hold "
            f"{dtype}, not {given}"
        )


def rows_of(stack: Array, selections: list[Selection], dtype: DType) -> list[Array]:
    """The `out` of each selection, in an array that is to hold them all."""
    if len(shapes := {selection.shape for selection in selections}) > 1:
        one, other, *_ = sorted(shapes)
        raise InvalidArgumentError(f"out needs selections of one shape, not {one} and {other}")
    each = shapes.pop() if shapes else np.shape(stack)[1:]
    _check_out(stack, (len(selections), *each), dtype)
    return [stack[row, ...] for row in range(len(stack))]


def as_values(values: Any, dtype: DType, keeps_nan: bool = True) -> Array:
    """An array that converts to `dtype` without fail. A large one is converted later, in parts.

    Masked cells become NaN or NaT. `keeps_nan` is false for codecs that would garble those.
    """
    try:
        if values is None:
            raise TypeError("None is no value")
        values = _without_masks(computed(values), dtype, keeps_nan)
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and dtype.kind in "biufc":
            return np.asarray(values)
        if dtype.kind in "SUT":
            values = _without_missing_text(values)
        if isinstance(values, np.ndarray) and values.size > SLAB and _can_wait(values.dtype, dtype):
            return _tried_out(np.asarray(values), dtype)
        if isinstance(values, np.generic):
            array = np.empty((), dtype)
            array[()] = values  # this refuses what does not fit, where `asarray` would wrap it
        else:
            array = np.asarray(values, dtype)
        is_narrow = dtypes.is_low_precision(dtype) and dtypes.kind_of(dtype) in "iu"
        if is_narrow and not isinstance(values, np.ndarray):  # as NumPy checks its own integers
            wrapped = dtypes.widened(array) != np.asarray(values, np.int64)
            if wrapped.any():
                raise OverflowError("one is out of bounds")
        if dtype.kind == "O" and not all(isinstance(item, bytes) for item in array.flat):
            raise TypeError("each value must be bytes")
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidArgumentError(f"the values cannot be stored as {dtype}: {error}") from error
    return array


def unwrapped(values: Any) -> Any:
    """The dask array in an xarray object that holds one, and any other values as they are."""
    is_xarrays = type(values).__module__.startswith("xarray.")
    is_lazy = is_xarrays and isinstance(getattr(values, "chunks", None), tuple)
    return values.data if is_lazy else values


def computed(values: Any) -> Any:
    """Lazy values as an array, with the mask that `np.asarray` would drop."""
    if isinstance(values, np.ndarray | np.generic):
        return values
    if isinstance(values, list | tuple):
        kinds = {*map(type, values)}
        if any(it in (list, tuple) or it.__module__.startswith(_LAZY) for it in kinds):
            return (list if isinstance(values, list) else tuple)(map(computed, values))
    dask_array = sys.modules.get("dask.array")
    if dask_array and isinstance(lazy := unwrapped(values), dask_array.Array):
        return lazy.compute()
    # A variable of netCDF4 gives a masked array.
    return np.asanyarray(values) if type(values).__module__.startswith("netCDF4") else values


def has_masked(values: Any) -> bool:
    """Whether a cell is masked, in an array or in nested lists of them."""
    if isinstance(values, np.ma.MaskedArray):
        return bool(np.ravel(np.ma.getmask(values), "K").view(bool).any())  # a record has several
    kinds = {*map(type, values)} if isinstance(values, list | tuple) else ()
    is_nested = any(issubclass(kind, list | tuple | np.ma.MaskedArray) for kind in kinds)
    return is_nested and any(map(has_masked, values))


def _without_masks(values: Any, dtype: DType, keeps_nan: bool) -> Any:
    """Puts NaN or NaT in masked cells. Raises if there are any, and the array holds neither."""
    if not has_masked(values):
        return values.data if isinstance(values, np.ma.MaskedArray) else values
    if not keeps_nan or (gap := dtypes.no_value(dtype)) is None:
        raise InvalidArgumentError(
            "some are masked, and this array has no NaN to mark them; choose what stands for "
            "them with .filled(value)"
        )
    if isinstance(values, list | tuple):
        return [_without_masks(item, dtype, keeps_nan) for item in values]
    filled = np.full(values.shape, gap)
    np.copyto(filled, values.data, "unsafe", where=~values.mask)
    return filled


def _without_missing_text(values: Any) -> Any:
    """Raises where a cast would spell out a missing string, as "None", "nan" or "<NA>"."""
    if hasattr(values, "__array__") and not np.isscalar(values):
        items = values = np.asanyarray(values)  # so that a lazy array is computed once
    else:
        items = np.asarray(values, object)
    if dtypes.kind_of(items.dtype) in "fcMm":
        has_missing = bool(np.isnan(items).any())
    else:
        has_mark = not isinstance(getattr(items.dtype, "na_object", ""), str)
        has_missing = (has_mark or items.dtype.kind == "O") and any(map(is_missing, items.flat))
    if has_missing:
        raise ValueError('one is missing, and Zarr has no mark for that; replace it, as by ""')
    return values


def is_missing(item: object) -> bool:
    """Whether it is None, NaN, NaT or a mark of pandas for a missing value."""
    if isinstance(item, str):
        return False
    is_nan = isinstance(item, _WITH_NAN) and item != item
    return item is None or bool(is_nan) or type(item).__name__ in ("NAType", "NaTType")


def _can_wait(given: DType, stored: DType) -> bool:
    """Whether converting can be put off. Python objects run their own code to convert, so no."""
    return given.kind == "S" if stored.kind == "O" else given.kind not in "OV"


def _tried_out(values: Array, dtype: DType) -> Array:
    """Convert slab by slab and drop the results, so that a bad value raises before any write."""
    kinds = values.dtype.kind + dtype.kind
    never_fails = values.dtype == dtype or kinds in ("cc", "cb", "SS", "UU", "SO")
    drops_imaginary = kinds in ("ci", "cu", "cf")  # NumPy warns of it, which one slab is enough for
    for slab in () if never_fails else slabs(values.shape):
        np.empty(values[slab].shape, dtype)[...] = values[slab]
        if drops_imaginary:
            return values.real
    return values


def broadcast(values: Array, shape: tuple[int, ...]) -> Array:
    extra = max(0, values.ndim - len(shape))
    try:
        return np.broadcast_to(values.reshape(values.shape[extra:]), shape)
    except ValueError:
        raise InvalidArgumentError(
            f"could not broadcast input array from shape {values.shape} into shape {shape}"
        ) from None
