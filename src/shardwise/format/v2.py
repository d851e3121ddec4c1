"""How Zarr v2 spells a new array."""

import base64
from collections.abc import Callable
from typing import Any

from shardwise.errors import MetadataError
from shardwise.format import creation, dtypes
from shardwise.format.compressors import BLOSC_SHUFFLES
from shardwise.format.documents import Document, extension
from shardwise.format.dtypes import Array, DType
from shardwise.format.metadata import ArrayMetadata


def array_document(shape: creation.ShapeLike, dtype: DType, **arguments: Any) -> Document:
    """As `creation.array_document`. The dimensions are named as xarray names them."""
    if not ((shards := arguments.get("shards")) is None or creation.is_auto(shards)):
        raise MetadataError("Zarr v2 has no shards, and a new array in a v2 group is Zarr v2")
    arguments["shards"] = None
    v3 = creation.array_document(shape, dtype, **arguments)
    metadata, (_, *compressors), attributes = ArrayMetadata(v3), v3["codecs"], v3["attributes"]
    if len(compressors) > 1 or {"name": "crc32c"} in compressors:
        raise MetadataError("Zarr v2 has one compressor, and no checksum")
    fill: Array | None = metadata.fill
    if (names := metadata.dimension_names) is not None:
        if None in names:
            raise MetadataError("Zarr v2 has no way to leave only some dimensions unnamed")
        attributes |= {"_ARRAY_DIMENSIONS": [*names]}
        if arguments.get("fill_value") is None and dtype.kind not in "Mm":
            fill = None  # or xarray would take every zero for a missing value
    fields = {"zarr_format": 2, "node_type": "array", "attributes": attributes}
    grid = {"shape": [*metadata.shape], "chunks": [*metadata.chunks], "dimension_separator": "."}
    encoding = encoding_fields(dtype, compressors, big_endian=False, order="C")
    return as_stored(fields | grid | encoding | {"fill_value": spell_fill(fill, False, _refuse)})


def _refuse(problem: str) -> None:
    raise MetadataError(problem)


def encoding_fields(
    dtype: DType, compressors: list[Document], big_endian: bool, order: str
) -> Document:
    """`compressors` has one codec or none, as Zarr v3 spells it."""
    compressor = None
    for name, options in (extension(codec, "a codec") for codec in compressors):
        compressor = {"id": name.removeprefix("numcodecs.")} | {
            key: BLOSC_SHUFFLES.index(value) if (name, key) == ("blosc", "shuffle") else value
            for key, value in options.items()
            if key != "typesize"
        }
    text = dtype.hasobject
    return {
        "dtype": "|O" if text else dtypes.to_v2(dtype.newbyteorder(">" if big_endian else "<")),
        "order": order,
        "filters": [{"id": creation.serializer(dtype)["name"]}] if text else None,
        "compressor": compressor,
    }


def as_stored(document: Document) -> Document:
    """Drops a compressor's `checksum`, which decoding does not need and some readers refuse."""
    if not (compressor := document.get("compressor")):
        return document
    return document | {"compressor": {k: v for k, v in compressor.items() if k != "checksum"}}


def spell_fill(value: Array | None, big_endian: bool, warn: Callable[[str], object]) -> Any:
    if value is None:
        return None
    if value.dtype.names or value.dtype.name == "float4_e2m1fn":  # as tensorstore reads float4
        stored = value.astype(value.dtype.newbyteorder(">" if big_endian else "<"))
        return base64.b64encode(stored.tobytes()).decode()
    fill = dtypes.fill_to_json(value)
    parts = fill if isinstance(fill, list) else [fill]
    if dtypes.kind_of(value.dtype) in "fc" and any(str(part).startswith("0x") for part in parts):
        warn(f"Zarr v2 cannot spell the fill value {fill}, so it becomes a plain NaN")
        parts = ["NaN" if str(part).startswith("0x") else part for part in parts]
    return parts if isinstance(fill, list) else parts[0]
