"""An array as an xarray variable, by xarray's conventions for Zarr.

https://docs.xarray.dev/en/stable/internals/zarr-encoding-spec.html
"""

import base64
import contextlib
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray
from xarray.backends import BackendArray
from xarray.core import indexing

from shardwise import aio
from shardwise.api.array import Array
from shardwise.errors import MetadataError
from shardwise.handles.array import ArrayHandle

DIMENSIONS = "_ARRAY_DIMENSIONS"

# As `open_zarr` does: by chunk up to xarray 2026.9, and by shard in 2026.12.
_PREFERS_SHARDS = tuple(map(int, xarray.__version__.split(".")[:2])) > (2026, 9)


def visible(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes without those that NCZarr keeps for itself."""
    return {name: value for name, value in attributes.items() if name[:3].lower() != "_nc"}


class LazyValues(BackendArray):
    def __init__(self, handle: ArrayHandle) -> None:
        self._blocking, self._array = Array(handle), aio.Array(handle)
        self.shape, self.dtype = self._array.shape, self._array.dtype
        self.whole: Any = None
        self.ends: dict[tuple[int, ...], Any] = {}
        """The first and the last value, from which xarray tells the type of a time."""

    async def fetch_ahead(self, whole: bool) -> None:
        if whole:
            self.whole = await self._array.read()
        elif self._array.size:
            ends = [(0,) * len(self.shape), tuple(length - 1 for length in self.shape)]
            self.ends = dict(zip(ends, await self._array.read_many(ends)))

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        if self.ends and isinstance(key, indexing.BasicIndexer):
            picked = [range(length)[part] for length, part in zip(self.shape, key.tuple)]
            shape = [len(axis) for axis in picked if isinstance(axis, range)]
            if set(shape) <= {1} and (at := tuple(int(np.min(p)) for p in picked)) in self.ends:
                return np.full(shape, self.ends[at], self.dtype)
        array = self._blocking
        indexer = array.vindex if isinstance(key, indexing.VectorizedIndexer) else array.oindex
        return np.asarray(indexer[key.tuple], self.dtype)

    async def async_getitem(self, key: indexing.ExplicitIndexer) -> Any:
        array = self._array
        indexer = array.vindex if isinstance(key, indexing.VectorizedIndexer) else array.oindex
        return np.asarray(await indexer.read(key.tuple), self.dtype)


class Member:
    """An array as a variable. `fill_as_mask` says if its fill value marks gaps, as in Zarr v2."""

    def __init__(self, handle: ArrayHandle, fill_as_mask: bool | None) -> None:
        array = aio.Array(handle)
        self.values, self.dimensions = LazyValues(handle), _dimensions(array, handle.document)
        self.attributes = dict(array.attrs) if array.zarr_format == 3 else visible(array.attrs)
        self.is_time = "since" in str(self.attributes.get("units"))
        preferred = array.shards if array.shards and _PREFERS_SHARDS else array.chunks
        self._encoding: dict[str, Any] = {
            "chunks": array.chunks,
            "shards": array.shards,
            "preferred_chunks": dict(zip(self.dimensions, preferred)),
        }
        if edges := handle.metadata.edges:  # which xarray could not write again
            sides = (axis.sides_within() for axis in edges)
            self._encoding = {"preferred_chunks": dict(zip(self.dimensions, sides))}
        if array.dtype.kind == "T":
            self._encoding["dtype"] = array.dtype
        if array.zarr_format == 2:
            self.attributes.pop(DIMENSIONS, None)
        if array.zarr_format == 2 if fill_as_mask is None else fill_as_mask:
            if handle.document.get("fill_value") is not None:
                self.attributes["_FillValue"] = array.fill_value
            return
        if array.zarr_format == 3:
            self._encoding["fill_value"] = array.fill_value
        if self.attributes.get("_FillValue") is not None:
            self.attributes["_FillValue"] = _missing_value(array)

    def variable(self) -> Any:
        whole = self.values.whole
        data = indexing.LazilyIndexedArray(self.values) if whole is None else whole
        return xarray.Variable(self.dimensions, data, self.attributes, self._encoding)


def _dimensions(array: aio.Array, document: Mapping[str, Any]) -> tuple[str, ...]:
    nczarr = document.get("_NCZARR_ARRAY", {}).get("dimrefs", ())
    names: Any = array.dimension_names or array.attrs.get(DIMENSIONS)
    names = names or [path.rpartition("/")[2] for path in nczarr]
    if not (
        isinstance(names, list | tuple)
        and len(names) == array.ndim
        and all(isinstance(name, str) for name in names)
    ):
        raise MetadataError(
            f"{array.url}: xarray needs a name for each axis, in dimension_names (Zarr v3) or "
            f"the attribute {DIMENSIONS} (v2); drop_variables= leaves this array out"
        )
    return tuple(names)


def _missing_value(array: aio.Array) -> Any:
    """Decodes a missing value. Only xarray stores bytes, and little-endian doubles, in base64."""

    def number(part: Any) -> Any:
        if isinstance(part, str) and part not in ("NaN", "nan", "Infinity", "-Infinity"):
            return struct.unpack("<d", base64.b64decode(part))[0]
        return np.asarray(float(part), np.finfo(array.dtype).dtype)[()]

    value, kind = array.attrs["_FillValue"], array.dtype.kind
    try:
        if kind == "c":
            return complex(*map(number, value))
        if kind == "f":
            return number(value)
        if kind == "O":
            return base64.b64decode(value)
        if kind == "S":
            return _bytes_meant(value, array.dtype)
        if kind in "UT":
            return np.asarray(str(value), array.dtype)[()]
        return {"i": int, "u": int, "b": bool}.get(kind, lambda it: it)(value)
    except (OverflowError, TypeError, ValueError, struct.error) as error:
        raise MetadataError(
            f"{array.url}: the attribute _FillValue, {value!r:.80}, does not suit {array.dtype}"
        ) from error


def _bytes_meant(text: str, dtype: np.dtype[Any]) -> bytes:
    """Decodes the base64 that xarray writes. Any other text stands for itself."""
    with contextlib.suppress(ValueError):
        decoded = base64.b64decode(text, validate=True)
        # A word such as "NULL" is valid base64 too, but not of text.
        is_word = len(text) <= dtype.itemsize and text.isalnum()
        is_text = decoded.isascii() and decoded.decode().isprintable()
        if len(decoded) <= dtype.itemsize and (is_text or not is_word):
            return decoded
    return bytes(np.asarray(text, dtype)[()])
