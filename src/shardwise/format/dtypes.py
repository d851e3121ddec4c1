"""Data types and fill values, as Zarr spells them."""

import base64
import math
import re
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import MetadataError
from shardwise.format.documents import expect, extension

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

TEXT: DType = np.dtypes.StringDType()
BYTES: DType = np.dtype(object)  # bytes of variable length

_NUMBERS = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
}
_V2_DTYPE = re.compile(
    r"[<>|=]?(b1|[iu][1248]|f[248]|c8|c16|[SU][1-9]\d{0,7}|[Mm]8(\[(?!0)\w{1,12}\])?)"
)
_FLOAT_WORDS = {
    "NaN": math.nan,
    "Infinity": math.inf,
    "+Infinity": math.inf,
    "-Infinity": -math.inf,
}


def from_v3(data_type: object) -> DType:
    name, options = extension(data_type, "data_type")
    if name in _NUMBERS:
        return np.dtype(name)
    if name == "string":
        return TEXT
    if name in ("variable_length_bytes", "bytes"):
        return BYTES
    if name == "null_terminated_bytes":
        return from_v2(f"S{expect(options.get('length_bytes'), int, 'length_bytes')}")
    if name == "fixed_length_utf32":
        return from_v2(f"U{expect(options.get('length_bytes'), int, 'length_bytes') / 4:.12g}")
    if name in ("numpy.datetime64", "numpy.timedelta64"):
        unit = f"[{options.get('scale_factor', 1)}{options.get('unit')}]".replace("[1generic]", "")
        return from_v2(f"{'M' if 'date' in name else 'm'}8{unit}")
    raise MetadataError(f"data type {name!r:.80} is not supported")


def from_v2(text: object) -> DType:
    """In the stored byte order."""
    try:
        if isinstance(text, str) and _V2_DTYPE.fullmatch(text):
            return np.dtype(text)
    except (TypeError, ValueError):
        pass
    raise MetadataError(f"data type {text!r:.80} is not supported")


def to_v3(dtype: DType) -> object:
    if dtype.name in _NUMBERS:
        return dtype.name
    if dtype.kind in "TO":
        return "string" if dtype.kind == "T" else "variable_length_bytes"
    if dtype.kind in "SU":
        name = "null_terminated_bytes" if dtype.kind == "S" else "fixed_length_utf32"
        return {"name": name, "configuration": {"length_bytes": dtype.itemsize}}
    if dtype.kind in "Mm":
        unit, scale = np.datetime_data(dtype)
        name = "numpy.datetime64" if dtype.kind == "M" else "numpy.timedelta64"
        return {"name": name, "configuration": {"unit": unit, "scale_factor": scale}}
    raise MetadataError(f"data type {dtype} is not supported")


def parse_fill(value: Any, dtype: DType) -> Array:
    """The fill value as a 0-d array of a native dtype, bit for bit. Null is zero, or NaT."""
    try:
        return _parse_fill(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise MetadataError(f"fill value {value!r:.80} does not suit {dtype}") from error


def _parse_fill(value: Any, dtype: DType) -> Array:
    kind = dtype.kind
    if kind in "SUTO":
        text = "" if value in (None, 0) else value  # v2 writers leave 0 on string arrays
        if kind in "SO":
            return np.array(bytes(text) if type(text) is list else base64.b64decode(text), dtype)
        return np.array(expect(text, str, "it"), dtype)
    if value is None:
        return np.array("NaT", dtype) if kind in "Mm" else np.zeros((), dtype)
    if kind == "f":
        return _parse_float(value, dtype)
    if kind == "c":
        real, imaginary = value if isinstance(value, list) else (value, 0)
        half = np.dtype(f"f{dtype.itemsize // 2}")
        pair = np.stack([_parse_float(real, half), _parse_float(imaginary, half)])
        return pair.view(dtype).reshape(())
    if kind in "Mm" and value == "NaT":
        return np.array(value, dtype)
    number = int(value)
    if number != value and str(number) != value or (kind == "b" and number not in (0, 1)):  # noqa: RUF021
        raise ValueError
    return np.array(number, np.int64).view(dtype) if kind in "Mm" else np.array(number, dtype)


def _parse_float(value: Any, dtype: DType) -> Array:
    if isinstance(value, str) and value.startswith("0x"):
        return np.array(int(value, 16), f"u{dtype.itemsize}").view(dtype)
    with np.errstate(over="ignore"):
        return np.array(float(_FLOAT_WORDS.get(value, value)), dtype)


def fill_to_json(fill: Array) -> object:
    kind = fill.dtype.kind
    if kind == "c":
        return [fill_to_json(fill.real), fill_to_json(fill.imag)]
    if kind in "SO":
        return base64.b64encode(fill.item()).decode()
    if kind in "Mm":
        return fill.view(np.int64).item()
    if kind != "f" or np.isfinite(fill):
        return fill.item()
    for word in ("NaN", "Infinity", "-Infinity"):
        if _parse_float(word, fill.dtype).tobytes() == fill.tobytes():
            return word
    return f"0x{fill.view(f'u{fill.itemsize}').item():0{2 * fill.itemsize}x}"
