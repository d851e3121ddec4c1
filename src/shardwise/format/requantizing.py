"""The codecs `scale_offset` and `cast_value`, which store reals as small integers.

https://github.com/zarr-developers/zarr-extensions/tree/main/codecs
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwise.errors import MetadataError
from shardwise.format import dtypes
from shardwise.format.compressors import Buffer, CodecStep, unsuited
from shardwise.format.documents import Document, expect
from shardwise.format.dtypes import Array, DType
from shardwise.format.filters import flat_bytes

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "nearest-even": np.rint,
    "nearest-away": lambda x: np.trunc(x) + np.trunc(2 * (x - np.trunc(x))),
    "towards-zero": np.trunc,
    "towards-positive": np.ceil,
    "towards-negative": np.floor,
}


class Requantize(CodecStep):
    """Maps each value of `dtype` to one of `encoded`."""

    exact = True

    def __init__(self, name: str, dtype: DType, encoded: DType) -> None:
        for kind in dtype, encoded:
            if kind.kind not in "iuf" or dtypes.is_low_precision(kind):
                raise MetadataError(f"codec {name} is not supported for {kind}")
        self._name, self._dtype, self.encoded = name, dtype, encoded

    @abstractmethod
    def _map(self, values: Array, encoding: bool) -> Array:
        """Raises `ValueError` for a value that has no counterpart."""

    def encoded_size(self, size: int) -> int:
        return size // self._dtype.itemsize * self.encoded.itemsize

    def encode(self, data: Buffer) -> Buffer:
        try:
            with np.errstate(all="ignore"):
                return flat_bytes(self._map(np.frombuffer(data, self._dtype), True))
        except ValueError as error:
            raise MetadataError(f"codec {self._name} cannot store a value: {error}") from None

    def decode(self, data: Buffer, limit: int) -> Buffer:
        if len(data) != self.encoded_size(limit):
            raise ValueError(f"{len(data)} bytes is the wrong size for {self._name}")
        with np.errstate(all="ignore"):
            return flat_bytes(self._map(np.frombuffer(data, self.encoded), False))


class ScaleOffset(Requantize):
    def __init__(self, options: Document, dtype: DType) -> None:
        super().__init__("scale_offset", dtype, dtype)
        self._offset = dtypes.parse_fill(options.get("offset", 0), dtype)
        self._scale = dtypes.parse_fill(options.get("scale", 1), dtype)
        if not self._scale:
            raise MetadataError("codec scale_offset cannot have a scale of 0")

    @property
    def identity(self) -> object:
        return self._name, self._offset.tobytes(), self._scale.tobytes()

    def _map(self, values: Array, encoding: bool) -> Array:
        offset: Any = self._offset
        scale: Any = self._scale
        if self._dtype.kind == "f":
            return (values - offset) * scale if encoding else values / scale + offset  # type: ignore[no-any-return]
        wide = values.astype(np.int64 if values.itemsize < 4 else object)  # so as not to overflow
        offset, scale = int(offset), int(scale)
        if not encoding and (wide % scale).any():
            raise ValueError(f"it holds a value that is no multiple of the scale {scale}")
        wide = (wide - offset) * scale if encoding else wide // scale + offset
        return _to_integers(wide, self._dtype, None)


class CastValue(Requantize):
    def __init__(self, options: Document, dtype: DType) -> None:
        super().__init__("cast_value", dtype, dtypes.from_v3(options.get("data_type")))
        self._rounding = expect(options.get("rounding", "nearest-even"), str, "rounding")
        self._beyond = options.get("out_of_range")
        if self._rounding not in _ROUNDINGS or self._beyond not in (None, "clamp", "wrap"):
            raise MetadataError(f"codec cast_value cannot have {options!r:.200}")
        given = expect(options.get("scalar_map") or {}, dict, "scalar_map")
        with unsuited("cast_value"):
            self._special = {
                way == "encode": [
                    (dtypes.parse_fill(old, source), dtypes.parse_fill(new, target))
                    for old, new in given.get(way) or ()
                ]
                for way, source, target in (
                    ("encode", dtype, self.encoded),
                    ("decode", self.encoded, dtype),
                )
            }

    @property
    def identity(self) -> object:
        special = [
            [(old.tobytes(), new.tobytes()) for old, new in pairs]
            for pairs in self._special.values()
        ]
        return self._name, self.encoded, self._rounding, self._beyond, special

    def _map(self, values: Array, encoding: bool) -> Array:
        target, mapped = self.encoded if encoding else self._dtype, []
        for old, new in self._special[encoding]:
            mapped.append((np.isnan(values) if np.isnan(old) else values == old, new))
        for where, _ in mapped:
            values = np.where(where, 0, values)
        if target.kind == "f":
            result = _to_floats(values, target, self._rounding, self._beyond)
        else:
            if values.dtype.kind == "f":
                if not (finite := np.isfinite(values)).all():
                    raise ValueError(f"{target} has no {values[finite.argmin()]}")
                values = _ROUNDINGS[self._rounding](values.astype(np.float64))
            result = _to_integers(values, target, self._beyond)
        for where, new in reversed(mapped):  # of two entries for one value, the first counts
            result[where] = new
        return result


def _to_integers(whole: Array, target: DType, beyond: object) -> Array:
    limits = np.iinfo(target)
    low, high = whole < limits.min, whole >= limits.max + 1  # both are exact as floats too
    if not (low.any() or high.any()):
        return whole.astype(target)
    if beyond is None:
        raise ValueError(f"{whole[(low | high).argmax()]} is out of range for {target}")
    if beyond == "clamp":
        result = whole.astype(target)
        result[low], result[high] = limits.min, limits.max
        return result
    if whole.dtype.kind == "f":
        size = np.fmod(np.abs(whole), 2.0**64).astype(np.uint64)
        whole = np.where(whole < 0, -size, size)
    return whole.astype(target)


def _to_floats(values: Array, target: DType, rounding: str, beyond: object) -> Array:
    """NumPy rounds to the nearest even value. For other modes, take its neighbour where needed."""
    near = values.astype(target)
    if np.can_cast(values.dtype, target) and values.itemsize < 8:
        return near
    overflow = np.isinf(near) & np.isfinite(values)
    if beyond != "clamp" and overflow.any():
        raise ValueError(f"{values[overflow.argmax()]} is out of range for {target}")
    if rounding == "nearest-even":
        return near
    exact = values.astype(np.longdouble)
    other = np.nextafter(near, np.where(near < exact, np.inf, -np.inf).astype(target))
    is_better = {
        "nearest-away": (abs(other - exact) == abs(near - exact)) & (abs(other) > abs(near)),
        "towards-zero": abs(near) > abs(exact),
        "towards-positive": near < exact,
        "towards-negative": near > exact,
    }[rounding]
    return np.where(is_better & ~overflow, other, near)


REQUANTIZERS: dict[str, Callable[[Document, DType], Requantize]] = {
    "cast_value": CastValue,
    "scale_offset": ScaleOffset,
}
