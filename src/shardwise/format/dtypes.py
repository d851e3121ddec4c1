"""Data types and fill values, as Zarr spells them."""

import base64
import math
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardwise.errors import MetadataError
from shardwise.format import limits
from shardwise.format.documents import expect, extension
from shardwise.format.extras import library

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

TEXT: DType = np.dtypes.StringDType()
BYTES: DType = np.dtype(object)  # bytes of variable length

_NUMBERS = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
}
_FLOAT8S = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu"
_LOW_PRECISION = {
    *("bfloat16", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
    *(f"float8_{bits}" for bits in _FLOAT8S.split()),
    *("int2", "int4", "uint2", "uint4"),
}
_V2_DTYPE = re.compile(
    r"[<>|=]?(b1|[iu][1248]|f[248]|c8|c16|[SUV][1-9]\d{0,7}|[Mm]8(\[(?!0)\w{1,12}\])?)"
)
_FLOAT_WORDS = {
    "NaN": math.nan,
    "Infinity": math.inf,
    "+Infinity": math.inf,
    "-Infinity": -math.inf,
}


def is_low_precision(dtype: DType) -> bool:
    """Whether the type comes from ml_dtypes. NumPy reports most of those as raw bytes."""
    return dtype.name in _LOW_PRECISION


def kind_of(dtype: DType) -> str:
    """Like `dtype.kind`, but "f", "i" or "u" for the types of ml_dtypes too."""
    return dtype.name[0].replace("b", "f") if is_low_precision(dtype) else dtype.kind


def widened(values: Array) -> Array:
    """The same numbers in a type of NumPy's own, if they are of low precision."""
    if not is_low_precision(values.dtype):
        return values
    return values.astype(np.float32 if kind_of(values.dtype) == "f" else np.int8)


def no_value(dtype: DType) -> Array | None:
    """NaN or NaT, if the type has one."""
    if kind_of(dtype) not in "fcMm":
        return None
    found = np.array("NaT" if dtype.kind in "Mm" else np.nan).astype(dtype)
    return found if np.isnan(found) else None  # the narrowest floats have none


def named(name: str) -> DType | None:
    """The numeric type of that name, or None if there is none."""
    if name in _LOW_PRECISION:
        library("ml_dtypes", "ml", f"data type {name}")  # importing it registers the names
    return np.dtype(name) if name in _NUMBERS or name in _LOW_PRECISION else None


def from_v3(data_type: object) -> DType:
    name, options = extension(data_type, "data_type")
    if (number := named(name)) is not None:
        return number
    if name in ("struct", "structured"):
        fields = expect(options.get("fields"), list, "fields")
        pairs = ([f.get("name"), f.get("data_type")] if type(f) is dict else f for f in fields)
        return _record([*pairs], from_v3)
    if name == "raw_bytes":
        return from_v2(f"V{expect(options.get('length_bytes'), int, 'length_bytes')}")
    if re.fullmatch("r[0-9]{1,9}", name) and not int(name[1:]) % 8:
        return from_v2(f"V{int(name[1:]) // 8}")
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
    """The type that Zarr v2 spells so, in the byte order in which it is stored."""
    if isinstance(text, list):
        return _record(text, from_v2)
    if isinstance(text, str) and text in _LOW_PRECISION:  # as tensorstore writes them
        return from_v3(text)
    try:
        if isinstance(text, str) and _V2_DTYPE.fullmatch(text):
            return np.dtype(text)
    except (TypeError, ValueError):
        pass
    raise MetadataError(f"data type {text!r:.80} is not supported")


def _record(fields: list[Any], parse: Callable[[object], DType]) -> DType:
    """Each field is a name, a type and perhaps a shape."""
    try:
        dtype = np.dtype([(name, parse(kind), *map(tuple, shape)) for name, kind, *shape in fields])
    except MetadataError:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise MetadataError(f"data type {fields!r:.200} is not valid: {error}") from error
    if dtype.hasobject or not 0 < dtype.itemsize <= limits.RECORD_BYTES:
        raise MetadataError(
            f"data type {fields!r:.200} is not supported: a record has a fixed size, of 1 byte to "
            f"{limits.RECORD_BYTES >> 20} MiB"
        )
    return dtype


def to_v2(dtype: DType) -> object:
    if dtype.names:
        fields = ((name, to_v2(dtype[name].base), dtype[name].shape) for name in dtype.names)
        return [[name, kind, [*shape]] if shape else [name, kind] for name, kind, shape in fields]
    return dtype.name if is_low_precision(dtype) else dtype.str


def to_v3(dtype: DType) -> object:
    if dtype.name in _NUMBERS or is_low_precision(dtype):
        return dtype.name
    if dtype.shape:
        raise MetadataError(f"Zarr v3 has no data type for a field that is an array: {dtype}")
    if dtype.names:
        fields = [{"name": name, "data_type": to_v3(dtype[name])} for name in dtype.names]
        return {"name": "struct", "configuration": {"fields": fields}}
    if dtype.kind in "TO":
        return "string" if dtype.kind == "T" else "variable_length_bytes"
    if dtype.kind in "SUV":
        names = {"S": "null_terminated_bytes", "U": "fixed_length_utf32", "V": "raw_bytes"}
        return {"name": names[dtype.kind], "configuration": {"length_bytes": dtype.itemsize}}
    if dtype.kind in "Mm":
        unit, scale = np.datetime_data(dtype)
        name = "numpy.datetime64" if dtype.kind == "M" else "numpy.timedelta64"
        return {"name": name, "configuration": {"unit": unit, "scale_factor": scale}}
    raise MetadataError(f"data type {dtype} is not supported")


def parse_fill(value: Any, dtype: DType) -> Array:
    """The fill value as a 0-d array of that type, bit for bit. Null is zero, or NaT."""
    try:
        return _parse_fill(value, dtype)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise MetadataError(f"fill value {value!r:.80} does not suit {dtype}") from error


def _parse_fill(value: Any, dtype: DType) -> Array:
    kind = kind_of(dtype)
    if kind == "V":
        return _parse_record(value, dtype)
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
    if value not in (number, str(number)) or (kind == "b" and number not in (0, 1)):
        raise ValueError
    if is_low_precision(dtype) and int(np.array(number).astype(dtype)) != number:
        raise ValueError
    return np.array(number, np.int64).view(dtype) if kind in "Mm" else np.array(number, dtype)


def _parse_record(value: Any, dtype: DType) -> Array:
    """A record's fill value is given field by field, or as its bytes in base64 or in a list."""
    fill = np.zeros((), dtype)
    if isinstance(value, dict) and dtype.names:
        for name, part in value.items():
            fill[name] = _parse_fill(part, dtype[name].base.newbyteorder("="))
    elif value not in (None, 0, ""):
        data = bytes(value) if type(value) is list else base64.b64decode(value)
        fill[()] = np.frombuffer(data, dtype).reshape(())
    return fill


def _parse_float(value: Any, dtype: DType) -> Array:
    if isinstance(value, str) and value.startswith("0x"):
        return np.array(int(value, 16), f"u{dtype.itemsize}").view(dtype)
    if is_low_precision(dtype) and str(value).endswith("="):  # tensorstore's, in Zarr v2
        return np.frombuffer(base64.b64decode(value), dtype).reshape(())
    with np.errstate(over="ignore"):
        return np.array(float(_FLOAT_WORDS.get(value, value)), dtype)


def fill_to_json(fill: Array) -> object:
    kind = kind_of(fill.dtype)
    if (names := fill.dtype.names) and not any(fill.dtype[name].shape for name in names):
        return {name: fill_to_json(fill[name]) for name in names}
    if kind == "V":
        return base64.b64encode(fill.tobytes()).decode()
    if kind == "c":
        return [fill_to_json(fill.real), fill_to_json(fill.imag)]
    if kind in "SO":
        return base64.b64encode(fill.item()).decode()
    if kind in "Mm":
        return fill.view(np.int64).item()
    if kind != "f" or np.isfinite(fill):
        return widened(fill).item()
    for word in ("NaN", "Infinity", "-Infinity"):
        if _parse_float(word, fill.dtype).tobytes() == fill.tobytes():
            return word
    return f"0x{fill.view(f'u{fill.itemsize}').item():0{2 * fill.itemsize}x}"
