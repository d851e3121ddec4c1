"""kerchunk's references in one JSON file: https://fsspec.github.io/kerchunk/spec.html"""

import base64
import bisect
import functools
import itertools
import json
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

from shardwise.concurrency import runtime
from shardwise.errors import CorruptDataError, MetadataError, NotFoundError
from shardwise.format.documents import METADATA_NAMES, expect
from shardwise.store.contract import Store
from shardwise.store.references.grants import Grants
from shardwise.store.references.revalidated import ParsedFile
from shardwise.store.references.store import Reference, ReferenceStore, Span
from shardwise.store.references.templates import render
from shardwise.store.sharing import ClientRef

T = TypeVar("T")

MOST_GENERATED = 5_000_000


class Table:
    """References by key, as JSON has them. Each is checked when it is used."""

    def __init__(self, name: str, entries: dict[str, Any], templates: dict[str, Any]) -> None:
        self._name, self._entries, self._templates = name, entries, templates

    @functools.cached_property
    def _keys(self) -> list[str]:
        return sorted(self._entries)

    def get(self, key: str) -> Reference | None:
        if key not in self._entries:
            return None
        try:
            match entry := self._entries[key]:
                case str() if entry.startswith("base64:"):
                    return base64.b64decode(entry.removeprefix("base64:"), validate=True)
                case str():
                    return entry.encode()
                case dict():
                    return json.dumps(entry).encode()
                case [str(url)]:
                    return Span(self._filled(url))
                case [str(url), int(offset), int(length)] if min(offset, length) >= 0:
                    return Span(self._filled(url), offset, length)
            raise ValueError("it is not text, [URL] or [URL, offset, length]")
        except ValueError as error:
            raise CorruptDataError(f"{self._name}/{key}: a damaged reference: {error}") from None

    def _filled(self, url: str) -> str:
        return render(url, self._templates) if self._templates else url

    def below(self, folder: str, recursive: bool) -> dict[str, Reference]:
        """As `ReferenceStore._references`."""
        keys, found = self._keys, dict[str, Reference]()
        at = bisect.bisect_left(keys, folder)
        while at < len(keys) and (key := keys[at]).startswith(folder):
            name, slash, _ = key[len(folder) :].partition("/")
            if slash and not recursive:
                found[f"{folder}{name}/"] = b""
                at = bisect.bisect_left(keys, f"{folder}{name}0")  # "0" comes after the slash
            else:
                found[key], at = self.get(key) or b"", at + 1
        return found


def _table(name: str, data: bytes) -> Table:
    try:
        entries, templates = expect(json.loads(data), dict, "the file"), {}
        if "version" in entries and not entries.keys().isdisjoint(("refs", "gen")):
            if (version := entries["version"]) != 1:
                raise MetadataError(f"references of version {version!r:.20} are not supported")
            templates = expect(entries.get("templates") or {}, dict, "templates")
            generators = expect(entries.get("gen") or [], list, "gen")
            entries = expect(entries.get("refs") or {}, dict, "refs")
            entries.update(_generated(generators, templates))
    except (ValueError, RecursionError) as error:
        raise MetadataError(f"{name}: is no sound file of references: {error}") from None
    if not any(key.endswith(METADATA_NAMES) for key in entries):
        raise NotFoundError(f"{name}: is a JSON file, but holds no references to a Zarr")
    return Table(name, entries, templates)


def _generated(generators: list[Any], templates: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    grids = [
        {name: _values(it) for name, it in expect(_field(one, "dimensions"), dict, "those").items()}
        for one in generators
    ]
    if sum(math.prod(map(len, grid.values())) for grid in grids) > MOST_GENERATED:
        raise MetadataError(f"its gen entries are past the limit of {MOST_GENERATED:,} references")
    for generator, grid in zip(generators, grids):
        is_range = "offset" in generator or "length" in generator
        parts = [_field(generator, it) for it in ("key", "url", *("offset", "length") * is_range)]
        for values in itertools.product(*grid.values()):
            names = templates | dict(zip(grid, values))
            key, url, *numbers = (render(part, names) for part in parts)
            yield key, [url, *map(int, numbers)]


def _field(generator: object, name: str) -> Any:
    if name not in (fields := expect(generator, dict, "a gen entry")):
        raise MetadataError(f"a gen entry lacks {name!r}")
    return fields[name]


def _values(dimension: object) -> Sequence[Any]:
    if isinstance(dimension, list):
        return dimension
    given = {"start": 0, "step": 1} | expect(dimension, dict, "a dimension")
    values = range(*(expect(_field(given, it), int, it) for it in ("start", "stop", "step")))
    return values[: MOST_GENERATED + 1]


class JSONReferences(ReferenceStore):
    def __init__(self, home: Store, key: str, grants: Grants) -> None:
        super().__init__(home, key, grants)
        parse = functools.partial(_table, self.url)
        self._file = ClientRef(ParsedFile[Table], self._identity, home, key, parse)

    async def _with_table(self, use: Callable[[Table], Awaitable[T]]) -> T:
        return await self._file.get().use(use, self._has_gone)

    async def _with_reference(self, key: str, use: Callable[[Reference | None], Awaitable[T]]) -> T:
        return await self._with_table(lambda table: use(table.get(key)))

    async def _references(self, folder: str, recursive: bool) -> dict[str, Reference]:
        work = runtime.current().work
        return await self._with_table(lambda table: work(table.below, folder, recursive))
