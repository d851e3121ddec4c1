"""Values as npy, raw bytes, JSON or PNG."""

import base64
import io
import json
import math
import struct
import zlib
from typing import Any

import numpy as np

from shardwise.format.dtypes import Array, DType, is_low_precision, kind_of, widened
from shardwise.service.protocol.content import BINARY, JSON
from shardwise.service.protocol.exchange import HTTPError
from shardwise.service.routes import colormaps
from shardwise.store.contract import Buffer

MEDIA_TYPES = {"npy": BINARY, "raw": BINARY, "json": JSON, "png": "image/png"}
MOST_VALUES = {"json": 1 << 20, "png": 1 << 24}
_SCRATCH = {"json": 128, "png": 20}  # bytes for each value while it is encoded

Contrast = tuple[float, float] | str | None


def check(name: str, shape: tuple[int, ...], dtype: DType, colormap: str | None = None) -> int:
    """Refuse, before reading, what cannot be encoded. Returns the memory that it will take."""
    count = math.prod(max(length, 1) for length in shape)  # empty lists take room too
    if count > MOST_VALUES.get(name, 2**62 // max(dtype.itemsize, 1)):
        raise HTTPError(400, f"{count:,} values are past the limit of format={name}")
    if dtype.hasobject and name != "json":
        raise HTTPError(400, "values of varying length need format=json")
    if name == "png" and (kind_of(dtype) not in "biuf" or not _picture_shape(shape)):
        raise HTTPError(
            400,
            "format=png needs real numbers of shape (rows, columns) or (rows, columns, 3 or 4), "
            f"not {dtype} of shape {shape}",
        )
    if colormap and len(_picture_shape(shape)) != 2:
        raise HTTPError(400, f"colormap needs one value for each pixel, not the shape {shape}")
    copies = 9 if is_low_precision(dtype) else 2
    return copies * math.prod(shape) * dtype.itemsize + count * _SCRATCH.get(name, 0)


def encode(name: str, values: Array) -> Buffer:
    """Encodes a slice in any format but png."""
    if name == "raw":
        return values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
    values = widened(values)  # .npy has no word for low precision either
    if name == "npy":
        np.save(file := io.BytesIO(), values, allow_pickle=False)
        return file.getbuffer()
    finite = values.dtype.kind in "biu" or (values.dtype.kind == "f" and np.isfinite(values).all())
    if values.dtype.kind == "m":  # `astype(str)` would cut a long one's unit off
        values = np.array([*map(str, values.flat)]).reshape(values.shape)
    listed = (values.astype(str) if values.dtype.kind == "M" else values).tolist()
    return json.dumps(listed if finite else _strict(listed), separators=(",", ":")).encode()


def picture(values: Array, gaps: Array, contrast: Contrast, colormap: str | None) -> Buffer:
    """Encodes a PNG. A gap is black, or with a colour map transparent."""
    pixels = _to_bytes(values, gaps, contrast).reshape(_picture_shape(values.shape))
    if colormap:
        pixels = colormaps.table(colormap)[pixels]
        pixels[(gaps | np.isnan(values)).reshape(pixels.shape[:2])] = 0
    return _png(pixels)


def _strict(value: Any) -> Any:
    """What JSON lacks is spelled as in a Zarr fill value."""
    if isinstance(value, list | tuple | np.ndarray):
        return [*map(_strict, value.tolist() if isinstance(value, np.ndarray) else value)]
    if isinstance(value, complex):
        return [_strict(value.real), _strict(value.imag)]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    return value if isinstance(value, int | str | None) else str(value)


def _picture_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Empty if it is no picture. Spare axes of length 1 are dropped."""
    kept = [*shape]
    while len(kept) > 2 and 1 in kept:
        kept.remove(1)
    fits = len(kept) == 2 or (len(kept) == 3 and kept[2] in (3, 4))
    return tuple(kept) if fits and 0 not in kept else ()


def _to_bytes(values: Array, gaps: Array, contrast: Contrast) -> Array:
    if contrast is None and values.dtype == np.uint8:
        return values
    scaled = values.astype(np.float64)
    scaled[gaps] = np.nan
    if isinstance(contrast, tuple):
        low, high = contrast
    elif values.dtype == bool:
        low, high = 0, 1
    else:
        finite = np.isfinite(scaled)
        low = scaled.min(where=finite, initial=np.inf)
        high = scaled.max(where=finite, initial=-np.inf)
    with np.errstate(all="ignore"):  # halves, since the whole span may overflow
        scaled /= 2
        scaled -= low / 2
        scaled /= high / 2 - low / 2
        scaled *= 255
    np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled)  # NaN becomes 0
    return np.rint(scaled, out=scaled).astype(np.uint8)


def _png(pixels: Array) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, *channels = pixels.shape
    colour = {3: 2, 4: 6}[channels[0]] if channels else 0
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each begins with its filter: none
    header = struct.pack(">4sIIBBxxx", b"IHDR", width, height, 8, colour)
    data = b"IDAT" + zlib.compress(rows.tobytes(), 1)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(data) + chunk(b"IEND")
