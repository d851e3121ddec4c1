"""OME-Zarr attributes, from 0.4 to 0.5 and back. What is off the spec is mended or passed on."""

import copy
import posixpath
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from shardwise.conversion.paths import ancestors
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document

Warn: TypeAlias = Callable[[str], object]
ShapeAt: TypeAlias = Callable[[str], tuple[int, ...] | None]
"""The shape of the array at a path below the group."""

_VERSIONED = ("multiscales", "image-label", "plate", "well")
# Formats that build on OME-Zarr, and whose own readers look for it where they put it.
_OTHER_OWNERS = {"spatialdata_attrs", "multiscaleSpatialImageVersion", "zarr_conventions"}
_AXIS_TYPES = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}


def objects(value: object) -> list[Document]:
    """The objects in a list, or the lone one."""
    return [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, dict)]


def texts(value: object) -> list[str]:
    return [x for x in value if isinstance(x, str)] if isinstance(value, list) else []


def path_of(item: Document) -> str:
    return posixpath.normpath(str(item.get("path"))).strip("/")


def _paths(parents: object, field: str) -> list[str]:
    items = [item for parent in objects(parents) for item in objects(parent.get(field))]
    return [path_of(item) for item in items if isinstance(item.get("path"), str | int)]


def _loose_fields(attributes: Document, name: str) -> Document:
    """The OME-Zarr 0.4 fields, known by form and place, as any group may have a "plate"."""
    image = bool(_paths(attributes.get("multiscales"), "datasets"))
    found = {
        **dict.fromkeys(("multiscales", "omero", "image-label"), image),
        "plate": any("wells" in plate for plate in objects(attributes.get("plate"))),
        "well": any("images" in well for well in objects(attributes.get("well"))),
        "bioformats2raw.layout": True,
        "labels": name == "labels" and isinstance(attributes.get("labels"), list),
        "series": name == "OME" and isinstance(attributes.get("series"), list),
    }
    return {field: value for field, value in attributes.items() if found.get(field)}


def fields_of(document: Document, name: str) -> Document:
    """A group's OME fields, of either version. `name` is that of its folder."""
    attributes = document.get("attributes") or {}
    wrapped = attributes.get("ome")
    return _loose_fields(attributes, name) | (wrapped if isinstance(wrapped, dict) else {})


def _has_other_owner(document: Document) -> bool:
    """Whether a group, with all below it, belongs to another format."""
    return not _OTHER_OWNERS.isdisjoint(document.get("attributes") or {})


def _is_lookalike(fields: Document, is_group: Callable[[str], bool]) -> bool:
    """Whether `multiscales` is another format's, such as a pyramid of xarray data sets."""
    images = objects(fields.get("multiscales"))
    versions = [image["version"] for image in images if isinstance(image.get("version"), str)]
    steps = [step for image in images for step in objects(image.get("coordinateTransformations"))]
    return (
        any(map(is_group, _paths(images, "datasets")))
        or not all(re.fullmatch(r"0\.[0-9](\.[0-9]+)?(-dev)?", version) for version in versions)
        or ("version" not in fields and any("output" in step for step in steps))
    )


def is_only_ome(nodes: Nodes, path: str, name: str) -> bool:
    """Whether no other format lays claim to a group. `name` is that of its folder."""

    def is_group(member: str) -> bool:
        return nodes.get(posixpath.join(path, member), {}).get("node_type") == "group"

    fields = fields_of(nodes[path], name)
    labels = [it for it in texts(fields.get("labels")) if it and is_group(it)]
    return (
        not any(_has_other_owner(nodes[group]) for group in (path, *ancestors(path)))
        and not _is_lookalike(fields, is_group)
        and all(
            is_only_ome(nodes, posixpath.join(path, it), posixpath.basename(it)) for it in labels
        )
    )


def is_image(nodes: Nodes, path: str, name: str) -> bool:
    """Whether a node is an image that may get levels. `name` is that of its folder."""
    is_group = nodes[path]["node_type"] == "group"
    return (
        is_group and "multiscales" in fields_of(nodes[path], "") and is_only_ome(nodes, path, name)
    )


def members(fields: Document) -> list[str]:
    """The paths of the nodes that a group's fields name."""
    return [
        *_paths(fields.get("multiscales"), "datasets"),
        *_paths(fields.get("plate"), "wells"),
        *_paths(fields.get("well"), "images"),
        *texts(fields.get("labels")),
    ]


def level_axes(fields: Document) -> dict[str, list[Any]]:
    """The names of the axes, by the path of each level. From 0.6 on an image has none."""
    return {
        path: [axis.get("name") for axis in objects(image.get("axes"))]
        for image in objects(fields.get("multiscales"))
        for path in _paths(image, "datasets")
    }


def upgrade(attributes: Document, name: str, shape_at: ShapeAt, warn: Warn) -> Document:
    """Moves 0.4 fields under "ome", and mends them. `name` is that of the group's folder."""
    fields = copy.deepcopy(_loose_fields(attributes, name))
    if not fields:
        return attributes
    if "ome" in attributes:
        warn("has OME fields both under 'ome' and beside it; all are kept as they are")
        return attributes
    if isinstance(fields.get("multiscales"), dict):
        warn("multiscales is no list; made one")
        fields["multiscales"] = [fields["multiscales"]]
    for field in (*_VERSIONED, "omero"):
        for part in objects(fields.get(field)):
            if (version := part.pop("version", "0.4")) != "0.4":
                warn(f"{field} has version {version!r:.20}; read as 0.4")
    for image in objects(fields.get("multiscales")):
        _mend_image(image, shape_at, warn)
    for plate in objects(fields.get("plate")):
        _mend_plate(plate, warn)
    for omero in objects(fields.get("omero")):
        for channel in objects(omero.get("channels")):
            _mend_channel(channel, warn)
    rest = {field: value for field, value in attributes.items() if field not in fields}
    return {"ome": {"version": "0.5"} | fields} | rest


def downgrade(attributes: Document, warn: Warn) -> Document:
    """Moves 0.5 fields out from under "ome", as 0.4."""
    fields = copy.deepcopy(attributes.get("ome"))
    if not isinstance(fields, dict):
        return attributes
    rest = {field: value for field, value in attributes.items() if field != "ome"}
    if (version := fields.pop("version", "0.5")) != "0.5":
        warn(f"OME-Zarr {version!r:.20} has no 0.4 form; its attributes are kept as they are")
        return attributes
    if clashes := [field for field in fields if rest.get(field, fields[field]) != fields[field]]:
        warn(f"has {clashes[0]!r} both under 'ome' and beside it; all are kept as they are")
        return attributes
    for field in _VERSIONED:
        for part in objects(fields.get(field)):
            part["version"] = "0.4"
    return rest | fields


def _mend_image(image: Document, shape_at: ShapeAt, warn: Warn) -> None:
    levels = []
    for level in objects(image.get("datasets")):
        if (shape := shape_at(path_of(level))) is None:
            continue
        if level["path"] != path_of(level):
            warn(f"level path {level['path']!r:.80} is written as {path_of(level)!r}")
            level["path"] = path_of(level)
        levels.append((level, shape))
    if not levels:
        return
    full = levels[0][1]
    if not image.get("axes") and len(full) <= 5:
        image["axes"] = list("tczyx"[5 - len(full) :])
        warn(f"multiscales has no axes; taken as {', '.join(image['axes'])}")
    if (names := texts(image.get("axes"))) and names == image["axes"]:
        warn("the axes are bare names; given their usual types")
        types = [
            {"type": _AXIS_TYPES[n.lower()]} if n.lower() in _AXIS_TYPES else {} for n in names
        ]
        image["axes"] = [{"name": name} | kind for name, kind in zip(names, types)]
    for axis in objects(image.get("axes")):
        if "type" not in axis and (kind := _AXIS_TYPES.get(str(axis.get("name")).lower())):
            warn(f"axis {axis['name']} has no type; taken as {kind}")
            axis["type"] = kind
    for level, shape in levels:
        steps = objects(level.get("coordinateTransformations"))
        scales = [step for step in steps if step.get("type") == "scale"]
        if not scales and len(shape) == len(full):
            warn(f"level {level['path']} has no scale; worked out from its shape, in pixels")
            scales = [
                {"type": "scale", "scale": [a / b if b else 1.0 for a, b in zip(full, shape)]}
            ]
            others = [step for step in steps if step.get("type") != "identity"]
            level["coordinateTransformations"] = scales + others
        elif scales and steps[0] is not scales[0]:
            warn(f"level {level['path']} does not begin with its scale; kept as it is")
        elif not all(
            isinstance(s := x.get("scale"), list) and len(s) == len(shape) for x in scales
        ):
            warn(f"the scale of level {level['path']} does not fit its axes; kept as it is")


def _mend_plate(plate: Document, warn: Warn) -> None:
    plate["version"] = "0.5"  # validators still look for this one
    for well in objects(plate.get("wells")):
        sides = zip(("row", "column"), path_of(well).split("/"))
        for side, name in sides:
            names = [line.get("name") for line in objects(plate.get(f"{side}s"))]
            if f"{side}Index" not in well and name in names:
                warn(f"well {well['path']} has no {side}Index; worked out from its path")
                well[f"{side}Index"] = names.index(name)


def _mend_channel(channel: Document, warn: Warn) -> None:
    if isinstance(color := channel.get("color"), str) and color.startswith("#"):
        warn(f"omero color {color!r:.20} is written without its '#'")
        channel["color"] = color[1:]
    window = next(iter(objects(channel.get("window"))), {})
    for one, other in (("min", "start"), ("max", "end"), ("start", "min"), ("end", "max")):
        if one not in window and other in window:
            warn(f"an omero window has no {one}; taken from its {other}")
            window[one] = window[other]
    if "color" not in channel or not window.keys() >= {"min", "max"}:
        warn("an omero channel lacks its color or window; kept as it is")
