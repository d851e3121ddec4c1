"""An image's levels in any version of OME-Zarr: read as 0.5, and added to in its own spelling."""

import copy
import posixpath
from collections.abc import Collection

from shardwise.conversion import ome
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import Document


def as_current(nodes: Nodes, group: str, name: str) -> Document:
    """A copy of an image's document, with its axes and scales where 0.5 has them."""

    def shape_at(member: str) -> tuple[int, ...] | None:
        shape = nodes.get(posixpath.join(group, member), {}).get("shape")
        return tuple(shape) if isinstance(shape, list) else None

    attributes = ome.upgrade(nodes[group].get("attributes") or {}, name, shape_at, lambda _: None)
    document = nodes[group] | {"attributes": copy.deepcopy(attributes)}
    for image, stored in zip(_images(document), _images(nodes[group])):
        if "coordinateSystems" in image:
            _from_coordinate_systems(image)
        elif not _last_steps(stored):  # before 0.4, readers take levels to keep their depth
            for axis in ome.objects(image.get("axes"))[:-2]:
                axis.pop("type", None)
    return document


def add_datasets(attributes: Document, grown: Document, added: Collection[str]) -> None:
    """Gives stored attributes the levels at these paths, which the `grown` document has."""
    for stored, image in zip(_images({"attributes": attributes}), _images(grown)):
        new = [it for it in image["datasets"] if ome.path_of(it) in added]
        kept = [it for it in ome.objects(stored.get("datasets")) if ome.path_of(it) not in added]
        if new:
            stored["datasets"] = kept = kept[: len(image["datasets"]) - len(new)]
            kept += [_spelled(dataset, _last_steps(stored)) for dataset in new]
            stored.update({name: image[name] for name in ("type",) if name in image})


def _images(document: Document) -> list[Document]:
    return ome.objects(ome.fields_of(document, "").get("multiscales"))


def _last_steps(image: Document) -> list[Document]:
    return ome.objects(
        [{}, *ome.objects(image.get("datasets"))][-1].get("coordinateTransformations")
    )


def _from_coordinate_systems(image: Document) -> None:
    """In 0.6, each level has one transformation, into a system that has the axes."""
    output = [{}, *_last_steps(image)][-1].get("output")
    name = output.get("name") if isinstance(output, dict) else output
    systems = [it for it in ome.objects(image["coordinateSystems"]) if it.get("name") == name]
    image["axes"], image["coordinateTransformations"] = [*systems, {}][0].get("axes"), []
    for dataset in ome.objects(image.get("datasets")):
        steps = ome.objects(dataset.get("coordinateTransformations"))
        flat = [it for step in steps for it in ome.objects(step.get("transformations", step))]
        dataset["coordinateTransformations"] = flat


def _spelled(dataset: Document, before: list[Document]) -> Document:
    """A level of 0.5, in the manner of one that has the transformations `before`."""
    path = dataset["path"]
    if not before:
        return {"path": path}
    if "output" not in before[0]:
        return dataset
    sequence = {
        "type": "sequence",
        "transformations": dataset["coordinateTransformations"],
        "input": {"path": path} if isinstance(before[0].get("input"), dict) else path,
        "output": before[0]["output"],
    }
    return {"path": path, "coordinateTransformations": [sequence]}
