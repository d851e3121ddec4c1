"""`decode=cf`: values as xarray decodes them. `Meaning` also knows gaps that xarray does not."""

import numpy as np

from shardwise.format import dtypes
from shardwise.format.dtypes import Array, DType
from shardwise.format.masks import MASK
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.nodata import MOST_MARKS, number_in
from shardwise.service.protocol.exchange import HTTPError
from shardwise.service.routes.meaning import Meaning

_DURATIONS = {"days": "D", "hours": "h", "minutes": "m", "seconds": "s"}
_DURATIONS |= {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}
DATE_TEXT = np.dtype("U23")


class Decoder:
    def __init__(self, metadata: ArrayMetadata, bounded: ArrayMetadata | None = None) -> None:
        """`bounded` is the coordinate whose bounds these are, which have its dates."""
        self.meaning = meaning = Meaning(metadata)
        if bounded and not meaning.units:
            meaning.calendar = Meaning(bounded).calendar
        attributes, stored = metadata.document.get("attributes") or {}, metadata.dtype
        self._is_numeric = dtypes.kind_of(stored) in "iuf"
        self.dtype: DType = stored
        """Of what `values` gives, unless dates lie beyond its range and are spelled out."""
        if not self._is_numeric:
            return
        mask, fill = attributes.get(MASK), metadata.document.get("fill_value")
        if metadata.zarr_format == 2 and meaning.names is not None and fill is not None:
            mask = fill
        missing = attributes.get("missing_value")
        marks = [mask, *(missing[:MOST_MARKS] if isinstance(missing, list) else [missing])]
        self._marks = {number_in(mark, stored, meaning.signed) for mark in marks} - {None}
        number = np.dtype(meaning.signed or dtypes.widened(metadata.fill).dtype)
        if "scale_factor" in attributes or "add_offset" in attributes:
            is_only_nan = number.kind == "f" and not self._marks and marks != [None, None]
            self._scaled = number = number if is_only_nan else np.dtype(np.float64)
        elif number.kind != "f" and any(mark is not None for mark in marks):
            number = np.promote_types(number, np.float32)
        self.dtype = number
        self._duration = _DURATIONS.get(meaning.units or "")
        if meaning.calendar:
            self.dtype = DATE_TEXT if meaning.calendar.months else np.dtype("M8[ns]")
        elif self._duration and str(attributes.get("dtype")).startswith("timedelta64"):
            self.dtype = np.dtype("m8[ns]")
        elif attributes.get("dtype") == "bool":
            self.dtype = np.dtype(bool)

    def numbers(self, stored: Array) -> tuple[Array, Array]:
        """Scales values, and tells which are gaps. Integers stay so unless they are scaled."""
        meaning, values = self.meaning, np.atleast_1d(dtypes.widened(stored))
        values = values.view(meaning.signed or values.dtype)
        gaps = np.isnan(values)
        if values.dtype == np.int64 and self.dtype.kind in "MmU":
            gaps |= values == np.iinfo(np.int64).min  # as xarray stores NaT
        for mark in self._marks:
            gaps |= values == mark
        if (meaning.scale, meaning.offset) != (1, 0):
            with np.errstate(all="ignore"):
                values = values.astype(self._scaled) * meaning.scale + meaning.offset
        return values, gaps

    def values(self, stored: Array) -> Array:
        if not self._is_numeric:
            return stored
        if " since " in (units := self.meaning.units or "") and not self.meaning.calendar:
            raise HTTPError(400, f"dates in {units!r:.80} and this calendar are not known")
        values, gaps = self.numbers(stored)
        if calendar := self.meaning.calendar:
            found = calendar.datetimes(values, gaps)
            if found is None:
                dates = (calendar.date(it, whole=True) for it in values.ravel().tolist())
                found = np.array([date or "NaT" for date in dates], DATE_TEXT)
                found[gaps.ravel()] = "NaT"
            return found.reshape(stored.shape)
        if self.dtype.kind == "m":
            unit = np.timedelta64(1, self._duration).astype(self.dtype)  # type: ignore[call-overload]
            values = np.where(gaps, np.timedelta64("NaT", "ns"), np.where(gaps, 0, values) * unit)
        elif self.dtype.kind == "f":
            values = np.where(gaps, np.nan, values.astype(self.dtype))
        return values.astype(self.dtype, copy=False).reshape(stored.shape)
