"""Choosing some variables of a data set, together with their coordinates."""

import posixpath
import re
from collections.abc import Iterable, Iterator

from shardwise.conversion import ome
from shardwise.conversion.paths import ancestors
from shardwise.conversion.survey import Survey
from shardwise.errors import InvalidArgumentError
from shardwise.format.documents import Document

# The attributes by which the CF conventions tie other variables to one.
_LINKS = (
    "coordinates", "bounds", "climatology", "grid_mapping", "cell_measures", "formula_terms",
    "geometry", "node_coordinates", "node_count", "part_node_count", "interior_ring",
)  # fmt: skip


def parse_variables(variables: str | Iterable[str] | None) -> list[str] | None:
    if variables is None:
        return None
    is_one = isinstance(variables, str) or not isinstance(variables, Iterable)
    names: list[object] = [variables] if is_one else [*variables]
    if not names or not all(isinstance(name, str) and name.strip("/ ") for name in names):
        raise InvalidArgumentError(f"variables must be one or more names, not {names!r:.80}")
    return [str(name) for name in names]


def keep_only(survey: Survey, names: list[str]) -> None:
    """Narrows a survey to these arrays or groups, their coordinates, and the groups above."""
    if survey.nodes[""]["node_type"] == "array":
        raise InvalidArgumentError(f"{survey.store.url}: is one array, so it has no variables")
    known = {*survey.nodes, *survey.unreadable}
    chosen = {path for name in names for path in _paths_for(name, known, survey)}
    kept = {path for path in known if chosen & {path, *ancestors(path)}}
    waiting = [*kept]
    while waiting:
        for path in {*_coordinates(waiting.pop(), survey, known)} - kept:
            kept.add(path)
            waiting.append(path)
    above = {parent for path in kept for parent in ancestors(path)} - kept
    for group in sorted(above & survey.nodes.keys()):
        fields = ome.fields_of(survey.nodes[group], posixpath.basename(group))
        if lost := {posixpath.join(group, it) for it in ome.members(fields)} - kept - above:
            raise InvalidArgumentError(
                f"{survey.store.below(group).url}: its OME-Zarr metadata names {min(lost)!r}, "
                "which these variables leave out; to convert one part, give that part's URL"
            )
    survey.narrow(kept, above)


def _paths_for(name: str, known: set[str], survey: Survey) -> list[str]:
    """The member of that name, or else each of a list with commas."""
    for paths in [name], [part for part in name.split(",") if part.strip()]:
        paths = [it if it in known else it.strip().strip("/") for it in paths]
        if paths and known.issuperset(paths):
            return paths
    arrays = [path for path, node in survey.nodes.items() if node["node_type"] == "array"]
    raise InvalidArgumentError(
        f"{survey.store.url}: has no variable {name!r:.80}; there are {', '.join(arrays):.400}"
    )


def _coordinates(path: str, survey: Survey, known: set[str]) -> Iterator[str]:
    """The arrays that an array's dimensions and attributes name, as xarray would keep them."""
    if (node := survey.nodes.get(path)) is None or node["node_type"] != "array":
        return
    dimensions, group = _dimensions(node), posixpath.dirname(path)
    for name in dimensions | {name for link in _LINKS for name in _names_in(node, link)}:
        # As in netCDF, the nearest one counts, in this group or in one above.
        folders = reversed(ancestors(path))
        places = (posixpath.normpath(posixpath.join("/", it, name)).lstrip("/") for it in folders)
        found = next((place for place in places if place in known), None)
        if found and survey.nodes.get(found, {}).get("node_type") != "group":
            yield found
    for name in _names_in(survey.nodes.get(group, {}), "coordinates"):
        other = survey.nodes.get(found := posixpath.join(group, name))
        if other and other["node_type"] == "array" and _dimensions(other) <= dimensions:
            yield found


def _dimensions(node: Document) -> set[str]:
    attributes = node.get("attributes") or {}
    return {*ome.texts(node.get("dimension_names") or attributes.get("_ARRAY_DIMENSIONS"))}


def _names_in(node: Document, attribute: str) -> list[str]:
    """In "area: cell_area" the first word is a role, but in "crs: x y" it is a variable too."""
    text = (node.get("attributes") or {}).get(attribute)
    if not isinstance(text, str):
        return []
    words = re.findall(r"([^\s:]+)\s*(:?)", text)
    return [word for word, colon in words if not colon or attribute == "grid_mapping"]
