"""From the arguments of `create_array` to the document of a Zarr v3 array."""

import datetime
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import Any, Literal, TypeAlias

import numpy as np

from shardwise.errors import MetadataError
from shardwise.format import dtypes, layout
from shardwise.format.compressors import blosc_shuffle
from shardwise.format.documents import Document, extension, lengths
from shardwise.format.dtypes import Array, DType
from shardwise.format.layout import Shape

ShapeLike: TypeAlias = int | Sequence[int]
Codec: TypeAlias = str | Mapping[str, Any]

_DEFAULTS: dict[str, Document] = {
    "zstd": {"level": 0, "checksum": True},
    "gzip": {"level": 5},
    "blosc": {"cname": "zstd", "clevel": 5, "shuffle": "shuffle", "blocksize": 0},
    "crc32c": {},
}
_LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}


def array_document(
    shape: ShapeLike,
    dtype: DType,
    *,
    chunks: ShapeLike | Literal["auto"] = "auto",
    shards: ShapeLike | Literal["auto"] | None = "auto",
    chunk_bytes: int = layout.AUTO_CHUNK_BYTES,
    chunks_per_shard: int | None = None,
    compressors: Codec | Sequence[Codec] | None = "zstd",
    fill_value: object = None,
    index_location: Literal["start", "end"] = "end",
    dimension_names: Iterable[str | None] | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> Document:
    """Raises `MetadataError` for most bad arguments. `ArrayMetadata` finds the rest."""
    shape = as_shape(shape, "shape", 0)
    (chunk_bytes,) = as_shape(chunk_bytes, "chunk_bytes", 1, 1)
    if chunks_per_shard is not None:
        (chunks_per_shard,) = as_shape(chunks_per_shard, "chunks_per_shard", 1, 1)
    data_type = dtypes.to_v3(dtype)
    inner, outer = _grids(shape, dtype, chunks, shards, chunk_bytes, chunks_per_shard)
    if index_location not in ("start", "end"):
        raise MetadataError(f"index_location must be 'start' or 'end', not {index_location!r}")

    codecs = [serializer(dtype), *compressor_list(compressors, dtype)]
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(outer or inner)}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": dtypes.fill_to_json(as_fill(fill_value, dtype)),
        "codecs": codecs if outer is None else [sharded(inner, codecs, index_location)],
        "attributes": dict(attributes or {}),
    }
    if dimension_names is not None:
        names = [dimension_names] if isinstance(dimension_names, str) else dimension_names
        document["dimension_names"] = list(names)
    return document


def _grids(
    shape: Shape, dtype: DType, chunks: Any, shards: Any, chunk_bytes: int, per_shard: int | None
) -> tuple[Shape, Shape | None]:
    """The shapes of a chunk and of a shard. -1 is the whole axis."""
    wholes = [max(1, length) for length in shape]
    outer = None if shards is None or is_auto(shards) else as_sides(shards, "shards", len(shape))
    if not is_auto(chunks):
        given = as_sides(chunks, "chunks", len(shape))
        inner = tuple(whole if side == -1 else side for side, whole in zip(given, wholes))
    elif outer is not None:
        inner = layout.chunks_within(outer, dtype.itemsize, chunk_bytes, shape)
    else:
        inner = layout.auto_chunks(shape, dtype.itemsize, chunk_bytes)
    if is_auto(shards):
        count = per_shard or layout.chunks_per_auto_shard(inner, dtype.itemsize)
        return inner, layout.auto_shards(shape, inner, count)
    return inner, outer and tuple(
        -(-whole // chunk) * chunk if side == -1 else side
        for side, chunk, whole in zip(outer, inner, wholes)
    )


def as_sides(value: Any, what: str, rank: int | None = None) -> Shape:
    """A shape whose sides are positive, or -1 for the whole axis."""
    sides = _integers(value, what, rank)
    lengths([1 if side == -1 else side for side in sides], what, 1, rank)
    return tuple(sides)


def as_shape(value: Any, what: str, least: int, rank: int | None = None) -> tuple[int, ...]:
    return lengths(_integers(value, what, rank), what, least, rank)


def _integers(value: Any, what: str, rank: int | None) -> list[int]:
    """A lone integer stands for every axis."""
    try:
        given = [*value] if np.iterable(value) else [value] * (1 if rank is None else rank)
        if any(isinstance(n, bool) for n in given):  # h5py's `chunks=True` must not mean 1
            raise TypeError
        return [operator.index(n) for n in given]
    except TypeError:
        raise MetadataError(f"{what} must be whole numbers, not {value!r:.80}") from None


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def serializer(dtype: DType) -> Document:
    if dtype.hasobject:
        return {"name": "vlen-utf8" if dtype.kind == "T" else "vlen-bytes", "configuration": {}}
    return _LITTLE


def sharded(chunks: Sequence[int], codecs: list[Document], index_location: str = "end") -> Document:
    options = {
        "chunk_shape": list(chunks),
        "codecs": codecs,
        "index_codecs": [_LITTLE, {"name": "crc32c"}],
        "index_location": index_location,
    }
    return {"name": "sharding_indexed", "configuration": options}


def compressor_list(compressors: Any, dtype: DType) -> list[Document]:
    """The compressors as v3 codecs, with every setting spelled out, as other readers require."""
    if is_auto(compressors):
        compressors = "zstd"
    found = []
    for codec in compressors if isinstance(compressors, list | tuple) else [compressors]:
        codec = codec.strip().lower() if isinstance(codec, str) else codec
        if codec in (None, "none"):
            continue
        name, options = extension(_as_in_v3(codec, dtype), "a codec")
        if name in _DEFAULTS:
            typesize = 1 if dtype.hasobject else min(dtype.itemsize, 255)
            defaults = _DEFAULTS[name] | ({"typesize": typesize} if name == "blosc" else {})
            if unknown := options.keys() - defaults.keys():
                raise MetadataError(f"{name} has no setting {min(unknown)!r}, only {[*defaults]}")
            options = defaults | options
            for setting, value in options.items():
                if type(value) is not type(defaults[setting]) or (name, value) == ("gzip", -1):
                    raise MetadataError(f"{name} cannot have {setting} {value!r}")
        elif not name.startswith("numcodecs."):
            raise MetadataError(f"unknown compressor {name!r}; choose from {', '.join(_DEFAULTS)}")
        found.append({"name": name} | ({"configuration": options} if name != "crc32c" else {}))
    return found


def _as_in_v3(codec: Any, dtype: DType) -> object:
    """A codec of zarr-python or numcodecs, its dict in either version, or text like "zstd:9"."""
    if isinstance(codec, str) and (match := re.fullmatch(r"(\w+) *: *(-?[0-9]{1,9})", codec)):
        level = {"clevel" if match[1] == "blosc" else "level": int(match[2])}
        return {"name": match[1], "configuration": level}
    if hasattr(codec, "to_dict"):
        codec = codec.to_dict()
    elif hasattr(codec, "get_config"):
        codec = codec.get_config()
    if not isinstance(codec, Mapping):
        return codec
    if "id" not in codec:
        return dict(codec)
    options = {key: value for key, value in codec.items() if value is not None}
    if (name := str(options.pop("id"))) == "blosc":
        options["shuffle"] = blosc_shuffle(options.get("shuffle", 1), dtype.itemsize)
    is_in_v3 = name in _DEFAULTS and options.get("location") != "start"
    if is_in_v3:
        options.pop("location", None)
    return {"name": name if is_in_v3 else f"numcodecs.{name}", "configuration": options}


def as_fill(value: Any, dtype: DType) -> Array:
    if dtype.kind in "Mm" and value is None:
        return np.array("NaT", dtype)
    if dtype.kind in "Mm" and isinstance(value, str | datetime.date | datetime.timedelta):
        return np.array(value, dtype)
    if dtype.kind in "SO" and isinstance(value, str):  # in metadata it would be base64
        value = value.encode()
    if dtype.kind in "SUO" and isinstance(value, str if dtype.kind == "U" else bytes):
        if (fill := np.array(value, dtype)).item() != value:
            raise MetadataError(f"fill value {value!r:.80} does not fit {dtype}")
        return fill
    if dtypes.kind_of(dtype) == "V" and isinstance(value, tuple | bytes):
        return np.array(value, dtype)
    if isinstance(value, np.generic | np.ndarray) and not value.shape:
        if value.dtype == dtype or value.dtype.kind == dtype.kind in "Mm":
            return np.array(value, dtype)
        value = value.item()
    if isinstance(value, complex) and dtype.kind == "c":
        return np.array(value, dtype)
    parsed = dtypes.parse_fill(list(value) if isinstance(value, tuple) else value, dtype)
    is_finite = isinstance(value, int | float) and abs(value) < inf
    if dtypes.kind_of(dtype) == "f" and is_finite and not np.isfinite(parsed):
        raise MetadataError(f"fill value {value!r:.80} does not fit {dtype}")
    return parsed
