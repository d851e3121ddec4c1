"""From an array's document to that of its converted form."""

import base64
import math
import struct
from typing import Any

import numpy as np

from shardwise.conversion import encoding, grids
from shardwise.conversion.ome import Warn
from shardwise.conversion.options import Shape, Wishes
from shardwise.format import creation, dtypes, layout
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata

CHUNKS_PER_SHARD = 1000
LARGEST_AUTO_SHARD = 2 << 30  # decoded; a shard is also the work that a kill can undo


def converted(
    source: ArrayMetadata, wishes: Wishes, axes: list[Any] | None, in_group: bool, warn: Warn
) -> tuple[Document, bool]:
    """Also whether chunks can be copied undecoded. `axes` are given for an OME-Zarr level."""
    rank, chunks = len(source.shape), wishes.chunk or source.chunks
    if len(chunks) != rank:
        warn(f"has {rank} axes, so keeps its chunks {source.chunks} rather than take {chunks}")
        chunks = source.chunks
    codecs, repack = encoding.choose(source, wishes, chunks == source.chunks, warn)
    attributes = dict(source.document.get("attributes") or {})
    names = _dimension_names(source, attributes, axes, warn)
    for_xarray = axes is None and names is not None and source.dtype.kind in "iuf"
    if wishes.write_v2:
        if names is not None and names != axes:
            attributes["_ARRAY_DIMENSIONS"] = names
        fill = _v2_fill(source, warn)
        if for_xarray and in_group and source.zarr_format == 3:
            fill = _mask_to_v2(fill, attributes, warn)
        fields = {"zarr_format": 2, "node_type": "array", "attributes": attributes}
        grid = {"shape": list(source.shape), "chunks": list(chunks), "dimension_separator": "/"}
        return fields | grid | codecs.to_v2(source.dtype) | {"fill_value": fill}, repack
    if for_xarray and source.zarr_format == 2:
        _mask_to_v3(source, attributes)
    shards = _shards(source, chunks, wishes.shard, warn)
    document = creation.array_document(
        source.shape,
        source.dtype,
        chunks=chunks,
        shards=shards,
        dimension_names=names,
        attributes=attributes,
    )
    inner = codecs.to_v3(source.dtype)
    document["codecs"] = inner if shards is None else [creation.sharded(chunks, inner)]
    document["fill_value"] = dtypes.fill_to_json(source.fill)
    return extensions(source.document) | document, repack


def extensions(document: Document) -> Document:
    """The fields that a reader need not understand, which travel along."""
    return {
        name: value
        for name, value in document.items()
        if isinstance(value, dict) and value.get("must_understand") is False
        if name != "consolidated_metadata"
    }


def _shards(source: ArrayMetadata, chunks: Shape, wish: Shape | str, warn: Warn) -> Shape | None:
    if wish == "none":
        return None
    if not isinstance(wish, str) and len(wish) != len(chunks):
        warn(f"has {len(chunks)} axes, so gets automatic shards rather than {wish}")
        wish = "auto"
    if wish == "auto":
        fitting = LARGEST_AUTO_SHARD // (math.prod(chunks) * source.dtype.itemsize)
        return layout.auto_shards(source.shape, chunks, max(1, min(fitting, CHUNKS_PER_SHARD)))
    counts = grids.counts(source.shape, chunks)
    if isinstance(wish, str):
        grid = {"single": counts, "chunk": (1,) * len(chunks), "superchunk": (2,) * len(chunks)}[
            wish
        ]
    else:
        grid = grids.counts(wish, chunks)
    return grids.times(tuple(max(1, min(pair)) for pair in zip(grid, counts)), chunks)


def _dimension_names(
    source: ArrayMetadata, attributes: Document, axes: list[Any] | None, warn: Warn
) -> list[Any] | None:
    """Takes xarray's attribute out of `attributes`, where the names replace it."""

    def fit(names: object) -> bool:
        return isinstance(names, list) and [*map(type, names)] == [str] * len(source.shape)

    names = None if source.dimension_names is None else list(source.dimension_names)
    if source.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes:
        if fit(attributes["_ARRAY_DIMENSIONS"]):
            names = attributes.pop("_ARRAY_DIMENSIONS")
        else:
            warn("_ARRAY_DIMENSIONS does not name each axis; kept as an attribute")
    if axes is None:
        return names
    if not fit(axes):
        warn(f"has {len(source.shape)} axes, but its multiscales names {axes}")
        return names
    if names not in (None, axes):
        warn(f"its dimensions {names} are renamed to the image's axes {axes}")
    return axes


def _v2_fill(source: ArrayMetadata, warn: Warn) -> Any:
    if source.zarr_format == 2 and source.document.get("fill_value") is None:
        return None
    fill = dtypes.fill_to_json(source.fill)
    parts = fill if isinstance(fill, list) else [fill]
    if source.dtype.kind in "fc" and any(str(part).startswith("0x") for part in parts):
        warn(f"Zarr v2 cannot spell the fill value {fill}, so it becomes a plain NaN")
        parts = ["NaN" if str(part).startswith("0x") else part for part in parts]
    return parts if isinstance(fill, list) else parts[0]


# xarray masks the fill value of a v2 array, but the attribute `_FillValue` of a v3 array.


def _mask_to_v3(source: ArrayMetadata, attributes: Document) -> None:
    if source.document.get("fill_value") is not None and not np.isnan(source.fill):
        attributes["_FillValue"] = source.fill.item()
    if source.dtype.kind == "f" and isinstance(mask := attributes.get("_FillValue"), int | float):
        attributes["_FillValue"] = base64.b64encode(struct.pack("<d", mask)).decode()


def _mask_to_v2(fill: Any, attributes: Document, warn: Warn) -> Any:
    mask = attributes.get("_FillValue")
    if isinstance(mask, str) and len(mask) == 12:
        try:
            (number,) = struct.unpack("<d", base64.b64decode(mask))
        except (ValueError, struct.error):
            return fill
        mask = attributes["_FillValue"] = dtypes.fill_to_json(np.array(number))
    if mask == fill:
        del attributes["_FillValue"]
    elif str(fill) in ("0", "0.0"):
        return None  # which reads as zero, and masks nothing
    elif mask is not None or fill != "NaN":
        warn(f"xarray will mask the fill value {fill} in Zarr v2, as it did not in v3")
    return fill
