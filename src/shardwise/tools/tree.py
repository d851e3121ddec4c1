"""A hierarchy in the form in which it is compared with another."""

import contextlib
import itertools
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from shardwise.concurrency.budget import Budget
from shardwise.concurrency.tasks import each
from shardwise.conversion import ome
from shardwise.conversion.arrays import names_of
from shardwise.conversion.differences import Side
from shardwise.conversion.plan import ConversionPlan
from shardwise.conversion.survey import Survey
from shardwise.conversion.wishes import Wishes
from shardwise.errors import NotFoundError
from shardwise.format import masks
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.tools.outdated import as_text

NAMES = "list of dimension names"
SHOWN = 80  # characters of a value


class Tree:
    """A hierarchy as converting it would spell it, so that Zarr v2 and v3 can be equal."""

    def __init__(self, survey: Survey, plan: ConversionPlan) -> None:
        self.plan, self.survey, self.documents = plan, survey, deepcopy(plan.nodes)
        self.nodes = {*survey.nodes}
        """Their paths, also of those that cannot be read."""
        self.files = dict.fromkeys(plan.files, survey.store)
        """The files that are not Zarr's own, each with the folder that its key is relative to."""
        self.problems = [*plan.unsupported, *(problem for _, problem in plan.damage)]
        self.sides = {it.path: Side(it.source, chunks, it.itemsize) for it, chunks in plan.arrays}

    @classmethod
    async def of(cls, survey: Survey, budget: Budget) -> "Tree":
        wishes = Wishes(None, "none", (), write_v2=False)
        plan = await ConversionPlan.of(survey, survey.store, wishes, budget, False, to_compare=True)
        return cls(survey, plan)

    @property
    def members(self) -> set[str]:
        return {*self.nodes, *self.files}

    async def ask_for(self, keys: Iterable[str]) -> None:
        """Finds those of the files that a host has but does not list."""

        async def ask(key: str) -> None:
            with contextlib.suppress(NotFoundError):
                await self.survey.store.head(key)
                self.files[key] = self.survey.store

        if not self.survey.store.features.blocking:
            await each(ask, {*keys} - self.files.keys())

    def facts(self, path: str) -> dict[str, str]:
        """What must be equal in both, as text."""
        document = self.documents[path]
        facts: dict[str, Any] = {"kind": document["node_type"]}
        attributes: Document = dict(document["attributes"])
        if document["node_type"] == "array":
            metadata = ArrayMetadata(document)
            facts |= {"shape": metadata.shape, "data type": str(metadata.dtype)}
            names = names_of(metadata) or attributes.get("_ARRAY_DIMENSIONS")
            if attributes.get("_ARRAY_DIMENSIONS", ()) == names:  # as a plain copy to v3 leaves it
                del attributes["_ARRAY_DIMENSIONS"]
            if names and names != [None] * len(metadata.shape):
                facts[NAMES] = names
            masks.normalize(attributes, metadata.dtype)
        elif not path:  # in Zarr v2 labels are known by their folder's name, which a copy may lack
            attributes = ome.upgrade(attributes, "labels", lambda _: None, lambda _: None)
        if isinstance(fields := attributes.get("ome"), dict):
            attributes = {name: value for name, value in attributes.items() if name != "ome"}
            attributes |= {f"ome.{name}": _unversioned(value) for name, value in fields.items()}
        facts |= {f"attribute {name!r}": value for name, value in attributes.items()}
        return {key: as_text(value) for key, value in facts.items()}


def _unversioned(field: Any) -> Any:
    """Before OME-Zarr 0.5 each part had a version, and some writers still give one."""
    if isinstance(field, list):
        return [*map(_unversioned, field)]
    return {k: v for k, v in field.items() if k != "version"} if isinstance(field, dict) else field


def differing_facts(
    name: str, mine: dict[str, str], theirs: dict[str, str], where: str
) -> dict[str, str]:
    """A message for each of a node's facts that differs."""
    found = {}
    for key in {**theirs, **mine}:
        if mine.get(key) != theirs.get(key):
            ours, wanted = excerpts(mine.get(key, "missing"), theirs.get(key, "missing"))
            found[key] = f"{name}: {key:.200} is {ours}, but {wanted} {where}"
    return found


def excerpts(*texts: str) -> list[str]:
    """Two texts, with long ones cut down to the part around their first difference."""
    pairs = enumerate(itertools.zip_longest(*texts))
    first = next((at for at, (one, other) in pairs if one != other), 0)
    start = max(0, first - SHOWN // 2) if max(map(len, texts)) > SHOWN else 0
    end = start + SHOWN
    return ["..." * (start > 0) + text[start:end] + "..." * (len(text) > end) for text in texts]
