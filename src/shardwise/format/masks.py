"""Keeping what xarray masks: the fill value of a v2 array, but `_FillValue` of a v3 array."""

import base64
import struct
from typing import Any

import numpy as np

from shardwise.errors import MetadataError
from shardwise.format import dtypes
from shardwise.format.documents import Document
from shardwise.format.dtypes import Array as Values
from shardwise.format.dtypes import DType

MASK, PACKING = "_FillValue", {"scale_factor", "add_offset"}


def to_v3(fill: Values | None, dtype: DType, attributes: Document) -> Values | None:
    """Sets `_FillValue` to what xarray masks in v2: the fill value, or if null that attribute.

    Returns the mask if v3 has no way to say it. A copy is then true only if no cell holds it.
    """
    if fill is not None:
        attributes.pop(MASK, None)
    mask = parsed(attributes.get(MASK), dtype) if fill is None else fill
    if mask is None or (_is_idle(mask, attributes) and MASK not in attributes):
        return None
    if (text := _spelled(mask)) is not None:
        attributes[MASK] = text
    # In neither format does xarray mask dates, durations or records.
    return mask if text is None and dtype.kind in "SO" else None


def lost_in_v3(mask: Values, option: str) -> str:
    """Why an array that holds this mask cannot become Zarr v3."""
    return (
        f"xarray masks the cells that hold the fill value {mask.item()!r:.80} in Zarr v2, but has "
        f"no way to in v3; keep it in v2 with {option}, or if they are real values, set "
        "fill_value to null in its .zarray"
    )


def to_v2(fill: Values, attributes: Document) -> Values | None:
    """The fill value that masks the same; None for null. It takes the attribute's place."""
    mask = parsed(attributes.get(MASK), fill.dtype)
    if mask is None and attributes.get(MASK) is not None:
        return None  # no value of this type, so it stays an attribute
    attributes.pop(MASK, None)
    if mask is not None and not _is_idle(mask, attributes):
        return mask
    if _is_idle(fill, attributes):
        return fill
    # Readers differ on what a null date is, and NaT masks nothing.
    return np.array("NaT", fill.dtype) if fill.dtype.kind in "Mm" else None


def name_in_attribute(fill: Values | None, attributes: Document) -> None:
    """Says what a v2 level masks. Without dimension names, its fill value does not tell."""
    if fill is not None and fill.dtype.kind in "iuf" and not _is_idle(fill, attributes):
        attributes[MASK] = fill.item() if np.isfinite(fill) else _spelled(fill)


def normalize(attributes: Document, dtype: DType) -> None:
    """Gives the attribute of a v3 array one spelling, and drops it if it masks nothing."""
    if (mask := parsed(attributes.get(MASK), dtype)) is None:
        return
    if _is_idle(mask, attributes):
        del attributes[MASK]
    elif mask.dtype.kind in "biuf":
        attributes[MASK] = mask.item()


def _is_idle(mask: Values, attributes: Document) -> bool:
    """Whether a mask has no effect. NaN has none, except on the type that scaled values get."""
    scaled = mask.dtype.kind == "f" and attributes.keys() & PACKING
    return mask.dtype.kind in "fcMm" and bool(np.isnan(mask)) and not scaled


def _spelled(mask: Values) -> Any:
    """The attribute as xarray reads it in v3, or None if xarray has none for this type."""
    kind = mask.dtype.kind
    if kind == "c":
        return [_spelled(mask.real), _spelled(mask.imag)]
    if kind == "f":
        return base64.b64encode(struct.pack("<d", mask.item())).decode()
    if kind == "S":
        return mask.item().decode() if mask.item().isascii() else None
    return mask.item() if kind in "biuUT" else None


def parsed(value: Any, dtype: DType) -> Values | None:
    """An attribute as a value of that type, from a plain number or from xarray's spelling."""

    def number(part: Any) -> Any:
        packed = isinstance(part, str) and len(part) == 12 and part.endswith("=")
        return struct.unpack("<d", base64.b64decode(part))[0] if packed else part

    try:
        if dtype.kind in "SUT":
            fits = isinstance(value, str) and np.array(value, dtype).astype(str) == value
            return np.array(value, dtype) if fits else None
        if value is None or dtype.kind in "MmO":
            return None
        return dtypes.parse_fill(
            [*map(number, value)] if type(value) is list else number(value), dtype
        )
    except (MetadataError, ValueError, TypeError, struct.error):
        return None
