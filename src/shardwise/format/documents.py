"""Metadata as JSON, and the checks that its fields share.

In memory every node is one *document* shaped like `zarr.json`. For Zarr v2 that is `.zarray` or
`.zgroup` with "node_type" and the `.zattrs` as "attributes" added.
"""

import json
from typing import Any, TypeAlias, TypeVar

import numpy as np

from shardwise.errors import MetadataError
from shardwise.format import limits

T = TypeVar("T")
Document: TypeAlias = dict[str, Any]

V2_NAMES = {"array": ".zarray", "group": ".zgroup"}
NODE_NAMES = ("zarr.json", ".zgroup", ".zarray")  # any one makes a folder a node
METADATA_NAMES = (*NODE_NAMES, ".zattrs", ".zmetadata")
_JSON_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer"}


def parse(data: bytes) -> Document:
    if not data:
        raise MetadataError("not valid JSON: the file is empty, as after a copy that was cut short")
    try:
        value = json.loads(data)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise MetadataError(f"not valid JSON: {error}") from error
    level: list[Any] = [expect(value, dict, "the metadata")]
    for _ in range(limits.METADATA_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return dict(value)
    raise _too_deep()


def _too_deep() -> MetadataError:
    return MetadataError(f"nested deeper than the limit of {limits.METADATA_DEPTH} levels")


def serialize(document: Document) -> bytes:
    try:
        data = json.dumps(document, indent=2, default=_plain).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise MetadataError(f"cannot be stored as JSON: {error}") from error
    check_size(len(data))
    parse(data)  # never write what we would refuse to read
    return data


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufUT":
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def check_size(size: int) -> None:
    if size > limits.METADATA_BYTES:
        raise MetadataError(f"larger than the limit of {limits.METADATA_BYTES >> 20} MiB")


def expect(value: object, kind: type[T], what: str) -> T:
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)  # JSON has one kind of number, and some writers spell 3 as 3.0
    if not isinstance(value, kind) or isinstance(value, bool):
        raise MetadataError(f"{what} must be {_JSON_KINDS[kind]}, not {value!r:.80}")
    return value


def lengths(value: object, what: str, least: int, rank: int | None = None) -> tuple[int, ...]:
    """Check a shape: a list of integers from `least` up, with `rank` of them if that is given."""
    found = expect(value, list, what)
    if len(found) > limits.RANK:
        raise MetadataError(f"{what} has {len(found)} axes; the limit is {limits.RANK}")
    if rank not in (None, len(found)):
        raise MetadataError(f"{what} {found} must have {rank} axes, like the array")
    found = [int(n) if isinstance(n, float) and n.is_integer() else n for n in found]
    if not all(type(n) is int and least <= n <= limits.LENGTH for n in found):
        raise MetadataError(
            f"{what} must be whole numbers from {least} to 2**62, not {found!r:.200}"
        )
    return tuple(found)


def extension(value: object, what: str) -> tuple[str, Document]:
    """The name and configuration of a codec, data type, grid or key encoding."""
    if isinstance(value, str):
        return value, {}
    fields = expect(value, dict, what)
    name = expect(fields.get("name"), str, f"the name of {what}")
    options = expect(fields.get("configuration") or {}, dict, f"the configuration of {name:.80}")
    if name in _SETTINGS and (unknown := options.keys() - _SETTINGS[name]):
        raise MetadataError(f"{name} has the setting {min(unknown)!r:.80}, which is not supported")
    return name, options


def optional(value: object) -> bool:
    """Whether an extension says that a reader who does not know it may ignore it."""
    return isinstance(value, dict) and value.get("must_understand") is False


def from_v2(kind: str, fields: object, attributes: object) -> Document:
    return expect(fields, dict, V2_NAMES[kind]) | {
        "node_type": kind,
        "attributes": attributes or {},
    }


def stored_files(document: Document) -> dict[str, Document]:
    """The files that hold a node's document, by name. The one that makes it a node is last."""
    if document["zarr_format"] == 3:
        return {"zarr.json": document}
    fields = {k: v for k, v in document.items() if k not in ("node_type", "attributes")}
    return {".zattrs": document.get("attributes") or {}, V2_NAMES[document["node_type"]]: fields}


def own_file(document: Document) -> str:
    """The name of the file that makes it a node."""
    return "zarr.json" if document["zarr_format"] == 3 else V2_NAMES[document["node_type"]]


def check_node(document: Document) -> Document:
    """Check what arrays and groups have in common."""
    if document.get("zarr_format") not in (2, 3):
        raise MetadataError(f"zarr_format must be 2 or 3, not {document.get('zarr_format')!r:.80}")
    if document.get("node_type") not in ("array", "group"):
        raise MetadataError(
            f"node_type must be 'array' or 'group', not {document.get('node_type')!r:.80}"
        )
    expect(document.get("attributes") or {}, dict, "attributes")
    if document["zarr_format"] == 3:
        for name, value in document.items():
            if name not in _V3_FIELDS and not optional(value):
                raise MetadataError(f"needs the extension {name!r:.80}, which is not supported")
    return document


# These say where values lie, so to ignore a setting could give wrong ones. A compressor's
# settings matter only to the writer.
_SETTINGS = {
    "bytes": {"endian"},
    "cast_value": {"data_type", "out_of_range", "rounding", "scalar_map"},
    "default": {"separator"},
    "packbits": {"padding_encoding", "first_bit", "last_bit", "start_bit", "end_bit"},
    "rectilinear": {"chunk_shapes", "kind"},
    "regular": {"chunk_shape"},
    "scale_offset": {"offset", "scale"},
    "sharding_indexed": {"chunk_shape", "codecs", "index_codecs", "index_location"},
    "transpose": {"order"},
    "v2": {"separator"},
}
_V3_FIELDS = {
    *("zarr_format", "node_type", "attributes", "consolidated_metadata", "shape", "data_type"),
    *("chunk_grid", "chunk_key_encoding", "fill_value", "codecs", "dimension_names"),
    "storage_transformers",
}
