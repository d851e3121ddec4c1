"""`decode=cf`: values as xarray decodes them. `Meaning` also knows gaps that xarray does not."""

import numpy as np

from shardwise.format import dtypes
from shardwise.format.dtypes import Array, DType
from shardwise.format.masks import MASK, PACKING
from shardwise.format.nodata import MOST_MARKS, NoData, number_in
from shardwise.service.protocol.exchange import HTTPError
from shardwise.service.routes.meaning import Meaning

_DURATIONS = {"days": "D", "hours": "h", "minutes": "m", "seconds": "s"}
_DURATIONS |= {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}
DATE_TEXT = np.dtype("U24")


class Decoder:
    """Chooses the gaps and the types as xarray does. `Meaning` masks and scales."""

    def __init__(self, meaning: Meaning) -> None:
        self._meaning, metadata = meaning, meaning.metadata
        attributes, stored = meaning.attributes, metadata.dtype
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
        numbers = {number_in(mark, stored, meaning.signed) for mark in marks} - {None}
        number = np.dtype(meaning.signed or dtypes.widened(metadata.fill).dtype)
        is_int64 = number == np.int64
        if attributes.keys() & PACKING:
            is_only_nan = number.kind == "f" and not numbers and marks != [None, None]
            number = number if is_only_nan else np.dtype(np.float64)
        elif number.kind != "f" and any(mark is not None for mark in marks):
            number = np.promote_types(number, np.float32)
        self.dtype = self._number = number
        self._duration = _DURATIONS.get(meaning.units or "")
        if meaning.calendar:
            self.dtype = DATE_TEXT if meaning.calendar.months else np.dtype("M8[ns]")
        elif self._duration and str(attributes.get("dtype")).startswith("timedelta64"):
            self.dtype = np.dtype("m8[ns]")
        elif attributes.get("dtype") == "bool":
            self.dtype = np.dtype(bool)
        if is_int64 and self.dtype.kind in "MmU":
            numbers.add(np.iinfo(np.int64).min)  # as xarray stores NaT
        self._no_data = NoData((*numbers,))

    def numbers(self, stored: Array) -> tuple[Array, Array]:
        """The scaled values in C order, and the gaps. Integers stay so unless they are scaled."""
        values, gaps = self._meaning.flat_with_gaps(stored, self._no_data)
        return self._meaning.scaled(values, self._number), gaps | np.isnan(values)

    def values(self, stored: Array) -> Array:
        if not self._is_numeric:
            return stored
        if " since " in (units := self._meaning.units or "") and not self._meaning.calendar:
            raise HTTPError(400, f"dates in {units!r:.80} and this calendar are not known")
        values, gaps = self.numbers(stored)
        if calendar := self._meaning.calendar:
            found = calendar.datetimes(values, gaps)
            if found is None:
                dates = [calendar.date(it, whole=True) for it in values[~gaps].tolist()]
                if None in dates:
                    raise HTTPError(400, "a date lies beyond the calendar; leave out decode")
                found = np.full(values.shape, "NaT", DATE_TEXT)
                found[~gaps] = dates
            return found.reshape(stored.shape)
        if self.dtype.kind == "m":
            unit = np.timedelta64(1, self._duration).astype(self.dtype)  # type: ignore[call-overload]
            values = np.where(gaps, np.timedelta64("NaT", "ns"), np.where(gaps, 0, values) * unit)
        elif self.dtype.kind == "f":
            values = np.where(gaps, np.nan, values.astype(self.dtype))
        return values.astype(self.dtype, copy=False).reshape(stored.shape)
