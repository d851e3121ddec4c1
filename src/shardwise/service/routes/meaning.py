"""What an array's values stand for, by the CF conventions that xarray reads: gaps, scale, dates."""

from typing import Any

import numpy as np

from shardwise.format import dtypes
from shardwise.format.documents import Document
from shardwise.format.dtypes import Array, DType
from shardwise.format.masks import MASK
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.nodata import NoData, number_in
from shardwise.service.routes.calendars import Calendar

LONGEST_TEXT = 500


class Meaning:
    def __init__(self, metadata: ArrayMetadata) -> None:
        self.metadata, dtype = metadata, metadata.dtype
        self.attributes = attributes = metadata.document.get("attributes") or {}
        self._kind = kind = dtypes.kind_of(dtype)
        names = metadata.dimension_names or attributes.get("_ARRAY_DIMENSIONS")
        fits = isinstance(names, list | tuple) and len(names) == len(metadata.shape)
        self.names = [name and str(name) for name in names or ()] if fits else None
        scale, offset = (
            number_in(it[0] if isinstance(it, list) and it else it, np.dtype(float))
            for it in map(attributes.get, ("scale_factor", "add_offset"))
        )
        self._scale, self._offset = 1 if scale is None else scale, offset or 0
        self._is_scaled = (self._scale, self._offset) != (1, 0)
        self._no_data = NoData()
        if kind in "iuf":
            fill = metadata.document.get("fill_value")
            # In Zarr v2, xarray keeps its mask in the fill value. But 0 is every writer's default.
            is_mask = metadata.zarr_format == 2 and self.names and (fill or self._is_scaled)
            source = {"attributes": {MASK: fill} if is_mask else {}}
            self._no_data = NoData.of(metadata, source, self.names or [])
        self.signed = self._no_data.meant
        """The type of integers whose `_Unsigned` overrules the stored sign."""
        self._set_units(attributes)
        self.has_numbers = kind in "biufc" and not (self.calendar and len(metadata.shape) < 2)
        is_wide = kind in "iu" and dtype.itemsize == 8
        self.numbers_are_exact = not (is_wide or kind == "c" or self.calendar)

    def _set_units(self, attributes: Document) -> None:
        units = attributes.get("units", attributes.get("unit"))
        self.units = units if isinstance(units, str) else None
        self.calendar = None
        if self.units and self._kind in "iuf":
            self.calendar = Calendar.of(self.units, attributes.get("calendar"))

    def inherit_dates(self, coordinate: "Meaning") -> None:
        """Gives bounds their coordinate's units and calendar, where they name none."""
        if " since " in (coordinate.units or ""):
            self._set_units(coordinate.attributes | self.attributes)

    def flat_with_gaps(self, values: Array, no_data: NoData | None = None) -> tuple[Array, Array]:
        """The unscaled numbers in C order, and which of them stand for no value."""
        values = dtypes.widened(values).ravel()
        values = values.view(self.signed or values.dtype)
        return values, (no_data or self._no_data).among(values)

    def scaled(self, values: Array, dtype: DType) -> Array:
        """Applies the scale and the offset, in that type. Without them, the values stay."""
        with np.errstate(all="ignore"):
            return values.astype(dtype) * self._scale + self._offset if self._is_scaled else values

    def numbers(self, values: Array) -> Array:
        """Converts values for a browser: in C order, NaN for a gap, a complex one's magnitude."""
        values, gaps = self.flat_with_gaps(values)
        with np.errstate(all="ignore"):
            if self._kind in "bc":
                values = np.abs(values) if self._kind == "c" else values.view(np.uint8)
            if self._is_scaled:
                # No more digits than so narrow a type can mean.
                kind = np.float32 if values.itemsize <= 2 or values.dtype == "f4" else np.float64
                values = self.scaled(values, np.dtype(np.float64)).astype(kind)
            if gaps.any() or values.dtype == np.float16 or values.itemsize >= 8:
                values = values.astype(np.promote_types(values.dtype, np.float32))
                values[gaps] = np.nan
        return np.asarray(values, values.dtype.newbyteorder("<"))

    def texts(self, values: Array) -> list[str | None]:
        """Spells the values in C order, with None for a gap."""
        flat, gaps = self.flat_with_gaps(values)
        values = self.numbers(values) if self._kind in "iuf" and self._is_scaled else flat
        if self._kind in "fMm":
            gaps |= np.isnan(values)
        return [None if gap else self._text(value) for value, gap in zip(values, gaps)]

    def _text(self, value: Any) -> str:
        if self.calendar:
            return self.calendar.date(value.item()) or f"{value} {self.units}"
        if isinstance(value, np.datetime64):
            return str(np.datetime_as_string(value, "auto")).replace("T", " ")
        text = repr(bytes(value)) if isinstance(value, bytes) else str(value)
        return text if len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + "…"
