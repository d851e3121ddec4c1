"""The predictors and compressors of TIFF, under the names that imagecodecs gives them."""

from typing import Any

import numpy as np

from shardwise.errors import MetadataError
from shardwise.format.compressors import Buffer, CodecStep, check_inflated, unsuited
from shardwise.format.documents import Document, expect
from shardwise.format.dtypes import DType
from shardwise.format.extras import library
from shardwise.format.filters import flat_bytes
from shardwise.format.layout import Shape

DELTA, FLOATPRED = PREDICTORS = "imagecodecs_delta", "imagecodecs_floatpred"
TIFF_COMPRESSORS = "imagecodecs_lzw", "imagecodecs_packbits"


def _functions(name: str) -> tuple[Any, Any]:
    """The library's functions that encode and decode."""
    module, short = library("imagecodecs", "images", f"codec {name}"), name.partition("_")[2]
    return getattr(module, f"{short}_encode"), getattr(module, f"{short}_decode")


class TiffCompressor(CodecStep):
    def __init__(self, name: str) -> None:
        self._name, (self._encode, self._decode) = name, _functions(name)

    @property
    def identity(self) -> object:
        return self._name

    def encoded_size(self, size: int) -> int:
        return 2 * size + 1024

    def encode(self, data: Buffer) -> Buffer:
        return bytes(self._encode(bytes(data)))

    def decode(self, data: Buffer, limit: int) -> Buffer:
        decoded: bytes = self._decode(bytes(data), out=limit + 1)
        check_inflated(len(decoded), limit)
        return decoded


class Predictor(CodecStep):
    """Stores the differences between neighbours along an axis of the chunk."""

    exact = True

    def __init__(self, name: str, options: Document, shape: Shape, dtype: DType) -> None:
        self._name, self._shape, self._dtype = name, shape, dtype
        self._encode, self._decode = _functions(name)
        self._settings = {
            setting: expect(options.get(setting, default), int, setting)
            for setting, default in (("axis", -1), ("dist", 1))
        }
        if "shape" in options:  # Zarr v2 repeats it, and null means the flat bytes
            given = options["shape"]
            self._shape = (-1,) if given is None else tuple(expect(given, list, "shape"))
        with unsuited(name):
            if dtype.kind not in "iuf" or np.dtype(options.get("dtype", dtype) or "u1") != dtype:
                raise MetadataError(f"codec {name} cannot work on {dtype} with {options!r:.200}")

    @property
    def identity(self) -> object:
        return self._name, self._shape, self._settings

    def encoded_size(self, size: int) -> int:
        return size

    def _apply(self, function: Any, data: Buffer) -> Buffer:
        values = np.frombuffer(data, self._dtype).reshape(self._shape)
        return flat_bytes(function(values, **self._settings))

    def encode(self, data: Buffer) -> Buffer:
        with unsuited(self._name):
            return self._apply(self._encode, data)

    def decode(self, data: Buffer, limit: int) -> Buffer:
        return self._apply(self._decode, data)
