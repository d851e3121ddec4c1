"""Consolidated metadata: the documents of all nodes below a group, by path."""

from typing import TypeAlias

from shardwise.format.documents import V2_NAMES, Document, expect, from_v2, stored_files

Nodes: TypeAlias = dict[str, Document]

FILES = {3: "zarr.json", 2: ".zmetadata"}
"""Where a group keeps it, by Zarr version."""


def from_group(document: Document) -> Nodes | None:
    """The nodes listed in a v3 group's document, if it lists any."""
    field = document.get("consolidated_metadata")
    if not isinstance(field, dict) or field.get("kind") != "inline":
        return None
    nodes = expect(field.get("metadata"), dict, "consolidated metadata")
    return {path: expect(node, dict, f"consolidated node {path!r}") for path, node in nodes.items()}


def into_group(document: Document, nodes: Nodes) -> Document:
    listed = {
        path: {name: value for name, value in node.items() if name != "consolidated_metadata"}
        for path, node in sorted(nodes.items())
    }
    field = {"kind": "inline", "must_understand": False, "metadata": listed}
    return document | {"consolidated_metadata": field}


def is_for_references(zmetadata: Document) -> bool:
    """Whether it belongs to kerchunk's Parquet files, beside which no chunk is stored."""
    return "record_size" in zmetadata


def from_zmetadata(zmetadata: Document) -> Nodes:
    """The nodes of a v2 `.zmetadata`, the root among them under ""."""
    files = expect(zmetadata.get("metadata"), dict, "consolidated metadata")
    nodes = {}
    for key, fields in files.items():
        path, slash, name = key.rpartition("/")
        for kind, marker in V2_NAMES.items():
            if name == marker:
                nodes[path] = from_v2(kind, fields, files.get(f"{path}{slash}.zattrs"))
    return nodes


def nodes_in(file: Document, zarr_format: int) -> Nodes:
    """The nodes that the one of `FILES` lists."""
    return (from_group if zarr_format == 3 else from_zmetadata)(file) or {}


def to_zmetadata(nodes: Nodes) -> Document:
    files = {
        f"{path}/{name}".lstrip("/"): fields
        for path, node in sorted(nodes.items())
        for name, fields in stored_files(node).items()
    }
    return {"zarr_consolidated_format": 1, "metadata": files}
