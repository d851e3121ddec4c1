"""Consolidated metadata that is not the members' own. Readers believe it, and never see those."""

import contextlib
import json
from typing import Any

from shardwise.conversion.paths import within
from shardwise.conversion.survey import Survey
from shardwise.errors import MetadataError
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata


def outdated_entries(survey: Survey, layouts_only: bool = False) -> list[str]:
    """A message for each. With `layouts_only`, only those by which readers get other values."""
    problems = []
    for group, listed in survey.consolidated.items():
        whose = f"{survey.store.below(group).url}: its consolidated metadata"
        for name, own in within(survey.nodes, group).items():
            if name not in listed:
                if "zarr_format" in own and not layouts_only:  # an implied group has no format
                    problems.append(f"{whose} leaves out {name!r}")
            elif _essence(listed[name], layouts_only) != _essence(own, layouts_only):
                problems.append(f"{whose} for {name!r} is not that member's own")
    return problems


def _essence(document: Document, layout_only: bool) -> tuple[object, ...]:
    """What a document means, however its writer spelled it."""
    layout, names = None, None
    with contextlib.suppress(MetadataError):
        if document.get("node_type") == "array":
            array = ArrayMetadata(document)
            layout, names = (array.shape, array.dtype, array.layout), array.dimension_names
    return (layout,) if layout_only else (layout, names, as_text(document.get("attributes") or {}))


def as_text(value: Any) -> str:
    """JSON that is equal for equal values, NaN included."""
    return json.dumps(_plain(value), sort_keys=True, ensure_ascii=False)


def _plain(value: Any) -> Any:
    """JSON has one kind of number, and some writers spell 1.0 as 1."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_plain, value)]
    return int(value) if isinstance(value, float) and value.is_integer() else value
