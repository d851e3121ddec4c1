"""kerchunk's references in a folder: `.zmetadata`, and Parquet files with a row for each chunk."""

import functools
import io
import math
import posixpath
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from shardwise.concurrency.cache import Cache
from shardwise.concurrency.tasks import each
from shardwise.errors import (
    CorruptDataError,
    InvalidArgumentError,
    MetadataError,
    MissingExtraError,
)
from shardwise.format import documents
from shardwise.format.documents import expect
from shardwise.format.layout import Shape
from shardwise.store.contract import Store, as_folder, check_key
from shardwise.store.references.grants import Grants
from shardwise.store.references.json_file import Table
from shardwise.store.references.revalidated import ParsedFile
from shardwise.store.references.store import Reference, ReferenceStore, Span
from shardwise.store.sharing import ClientRef

T = TypeVar("T")
Rows: TypeAlias = list[Reference | None]

KEPT_BYTES = 64 << 20
ROW_BYTES = 200
_RANGES, _INLINE = {"path", "offset", "size"}, {"raw"}
_NO_FILE: Rows = []


class _Index(NamedTuple):
    """What `.zmetadata` says."""

    metadata: Table
    record_size: int
    grids: dict[str, Shape]
    """The number of chunks along each axis, by the path of the array."""

    def place_of(self, key: str) -> tuple[str, int, int] | None:
        """A chunk's array, file and row."""
        array, name = posixpath.split(key)
        if (grid := self.grids.get(array)) is None or not re.fullmatch(r"[0-9.]{1,999}", name):
            return None
        position = [int(it) for it in name.split(".") if it]
        if len(position) != len(grid) or not all(map(int.__lt__, position, grid)):
            return None
        return array, *divmod(int(np.ravel_multi_index(position, grid)), self.record_size)


def _index(name: str, data: bytes) -> _Index:
    try:
        fields, grids = documents.parse(data), {}
        files = expect(fields.get("metadata"), dict, "metadata")
        for key, file in files.items():
            if posixpath.basename(check_key(key)) == ".zarray":
                file = documents.parse(file.encode()) if isinstance(file, str) else file
                if expect(file, dict, key).get("dimension_separator") == "/":
                    raise MetadataError(f"{key} has slashes in its keys, which these cannot have")
                shape = documents.lengths(file.get("shape"), f"the shape in {key}", 0)
                chunks = documents.lengths(file.get("chunks"), "its chunks", 0, len(shape))
                counts = tuple(-(-length // (side or 1)) for length, side in zip(shape, chunks))
                grids[posixpath.dirname(key)] = counts or (1,)
            elif posixpath.basename(key) == "zarr.json":
                raise MetadataError("Parquet references to Zarr v3 are not supported")
        (size,) = documents.lengths([fields.get("record_size")], "record_size", 1)
    except (MetadataError, InvalidArgumentError) as error:
        raise MetadataError(f"{name}/.zmetadata: {error}") from None
    return _Index(Table(name, files, {}), size, grids)


def _rows(name: str, data: bytes) -> Rows:
    try:
        import pandas  # type: ignore[import-untyped]

        frame = pandas.read_parquet(io.BytesIO(data))
    except ImportError as error:
        raise MissingExtraError(f"{name}: needs a reader: pip install fastparquet") from error
    except Exception as error:
        raise _damaged(name, error) from None
    if {*frame.columns} not in (_RANGES, _INLINE, _RANGES | _INLINE):
        raise _damaged(name, "it lacks a column")
    names = "raw", "path", "offset", "size"
    columns = [frame[it].tolist() if it in frame else [0] * len(frame) for it in names]
    rows = Rows()
    for row in zip(*columns):
        match row:
            case bytes(inline), *_:
                rows.append(inline)
            case _, str(url), 0, 0:
                rows.append(Span(url))
            case _, str(url), int(offset), int(length) if min(offset, length) >= 0:
                rows.append(Span(url, offset, length))
            case _, _, 0, 0:
                rows.append(None)
            case _:
                raise _damaged(name, "it has a range without a file")
    return rows


def _damaged(name: str, cause: object) -> CorruptDataError:
    return CorruptDataError(f"{name}: is damaged ({cause}); make the references anew")


class _Files:
    def __init__(self, name: str, store: Store, folder: str) -> None:
        self._name, self._store, self._folder = name, store, as_folder(folder)
        self.index = ParsedFile(store, f"{self._folder}.zmetadata", functools.partial(_index, name))
        self._records = Cache[ParsedFile[Rows]](KEPT_BYTES)

    async def with_rows(
        self, index: _Index, array: str, record: int, use: Callable[[Rows], Awaitable[T]]
    ) -> T:
        """Where all the chunks of a file would be absent, there may be no file."""
        path = f"{as_folder(array)}refs.{record}.parq"
        count = min(index.record_size, math.prod(index.grids[array]) - record * index.record_size)
        name = f"{self._name}/{path}"

        async def use_rows(rows: Rows) -> T:
            if rows is not _NO_FILE and len(rows) < count:
                raise _damaged(name, "it lacks rows")
            return await use(rows)

        if not (file := self._records.get(path)):
            file = ParsedFile(self._store, self._folder + path, functools.partial(_rows, name))
            self._records.put(path, file, min(count * ROW_BYTES, KEPT_BYTES // 4))
        return await file.use(use_rows, lambda: _NO_FILE)


class ParquetReferences(ReferenceStore):
    def __init__(self, home: Store, key: str, grants: Grants) -> None:
        super().__init__(home, key, grants)
        self._files = ClientRef(_Files, self._identity, self.url, *self._own_folder)

    async def _with_index(self, use: Callable[[_Index], Awaitable[T]]) -> T:
        return await self._files.get().index.use(use, self._has_gone)

    async def _with_reference(self, key: str, use: Callable[[Reference | None], Awaitable[T]]) -> T:
        async def look_up(index: _Index) -> T:
            if (place := index.place_of(key)) is None:
                return await use(index.metadata.get(key))
            array, record, row = place
            return await self._files.get().with_rows(
                index, array, record, lambda rows: use(rows[row] if rows else None)
            )

        return await self._with_index(look_up)

    async def _references(self, folder: str, recursive: bool) -> dict[str, Reference]:
        async def gather(index: _Index) -> dict[str, Reference]:
            async def as_they_are(rows: Rows) -> Rows:
                return rows

            async def add(file: tuple[str, int]) -> None:
                array, first = file[0], file[1] * index.record_size
                rows = await self._files.get().with_rows(index, *file, as_they_are)
                rows = rows[: math.prod(index.grids[array]) - first]  # the last file is padded
                places = np.unravel_index(first + np.arange(len(rows)), index.grids[array])
                for position, row in zip(np.transpose(places).tolist(), rows):
                    if row is not None:
                        found[as_folder(array) + ".".join(map(str, position))] = row

            found = index.metadata.below(folder, recursive)
            files = (
                (array, record)
                for array, grid in index.grids.items()
                if as_folder(array) == folder or (recursive and as_folder(array).startswith(folder))
                for record in range(-(-math.prod(grid) // index.record_size))
            )
            await each(add, files, lambda: 8)
            return found

        return await self._with_index(gather)
