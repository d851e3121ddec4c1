"""What an array's readers take as "no value", and keeping it out of a level's means."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from shardwise.format import dtypes, masks
from shardwise.format.documents import Document
from shardwise.format.dtypes import Array, DType
from shardwise.format.metadata import ArrayMetadata

# Those of CF, of rioxarray and of GeoTIFF.
_MARKS = (masks.MASK, "missing_value", "fill_value", "nodata", "nodatavals", "GDAL_NODATA")
_GEOREFERENCE = {"_CRS", "grid_mapping", "proj:code", "proj:epsg", "proj:wkt2"}
_LATITUDES = {"lat", "latitude"}
ATTRIBUTES = {*_MARKS, *_GEOREFERENCE, "valid_range", "valid_min", "valid_max", "_Unsigned"}
"""Those that decide it, and so must be on every level."""
_CODING = sorted({*masks.PACKING, *ATTRIBUTES, "units", "calendar"})
SENTINEL = 1e19  # a fill value from this size on, such as 1e20, is no measurement
MOST_MARKS = 256  # in a list; each costs a pass over the values


class NoData(NamedTuple):
    marks: tuple[Any, ...] = ()
    low: Any = None
    high: Any = None
    """Values beyond `low` and `high` are not valid."""
    meant: DType | None = None
    """The type of integers whose `_Unsigned` overrules the stored sign."""

    @classmethod
    def of(cls, level: ArrayMetadata, source: Document, axes: list[Any]) -> "NoData":
        """`source` is the document from which the level was converted."""
        attributes, dtype, meant = level.document.get("attributes") or {}, level.dtype, None
        sign = {"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower())
        if sign and dtype.kind in "iu":
            meant = np.dtype(f"{sign}{dtype.itemsize}")

        def numbers(value: Any) -> list[Any]:
            is_list = isinstance(value, list) and dtype.kind != "c"
            return [
                number_in(it, dtype, meant) for it in (value[:MOST_MARKS] if is_list else [value])
            ]

        # In Zarr v2 the fill value overrules the source's attribute, which the level then lacks.
        given = [*map(attributes.get, _MARKS), (source.get("attributes") or {}).get(masks.MASK)]
        is_map = attributes.keys() & _GEOREFERENCE or _LATITUDES & {str(n).lower() for n in axes}
        if level.fill and (is_map or abs(dtypes.widened(level.fill).item()) >= SENTINEL):
            given.append(dtypes.fill_to_json(level.fill))  # as GDAL reads it
        marks = {mark for value in given for mark in numbers(value)} - {None}
        bounds = numbers(attributes.get("valid_range"))
        if len(bounds) != 2 or None in bounds:
            bounds = [[*numbers(attributes.get(it)), None][0] for it in ("valid_min", "valid_max")]
        low, high = (None, None) if dtype.kind == "c" else bounds
        return cls(tuple(sorted(marks, key=str)), low, high, meant)

    def _tests(self) -> list[tuple[np.ufunc, Any]]:
        tests: list[tuple[np.ufunc, Any]] = [(np.less, self.low), (np.greater, self.high)]
        tests += [(np.equal, mark) for mark in self.marks]
        return [(test, number) for test, number in tests if number is not None]

    def among(self, values: Array) -> Array:
        """Which of these values, of the type that is meant, stand for no value."""
        gaps = np.zeros(values.shape, bool)
        for test, number in self._tests():
            gaps |= test(values, number)
        return gaps

    def spread(self, corners: list[Array], means: Array) -> None:
        """Makes a mean "no value" if one of its corners is, and only then."""
        for _ in self.marks:  # as when 0 is the mark, and -1 meets 1
            if (chance := np.isin(means, np.array(self.marks, means.dtype))).any():
                means[chance] = _next_value(means[chance], corners[0][chance].astype(means.dtype))
        for test, number in self._tests():
            for corner in corners:
                np.copyto(means, corner, "unsafe", where=test(corner, number))


def coding_of(document: Document) -> str:
    """Spells the attributes that say what an array's stored values stand for."""
    return repr([*map((document.get("attributes") or {}).get, _CODING)])


def number_in(value: Any, dtype: DType, meant: DType | None = None) -> Any:
    """An attribute as a value of the array. None for NaN, and for what the type cannot hold."""
    spellings = [value]
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            spellings.append(float(value))
    for kind in dtype, meant or dtype:
        for spelling in spellings:
            if (found := masks.parsed(spelling, kind)) is not None:
                found = dtypes.widened(found.view(meant or dtype))
                return None if np.isnan(found) else found.item()
    return None


def _next_value(values: Array, goals: Array) -> Array:
    """The nearest other values of the type, in the direction of the goals."""
    if values.dtype.kind in "iu":
        return values + (goals > values) - (goals < values)  # type: ignore[no-any-return]
    return np.nextafter(values, goals) if dtypes.kind_of(values.dtype) == "f" else goals
