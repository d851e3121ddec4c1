"""Checking everything about a new node before anything is written."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shardwise.engine.options import Options
from shardwise.errors import InvalidArgumentError, MetadataError, MissingExtraError
from shardwise.format import dtypes, v2
from shardwise.format.creation import Codec, ShapeLike, array_document
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.shard import WriteOrder
from shardwise.handles.array import ArrayHandle
from shardwise.handles.node import checked_attributes
from shardwise.nodes.commit import Commit, files_of
from shardwise.nodes.parents import parents_of
from shardwise.nodes.replacing import is_published
from shardwise.plan.text import parse_size
from shardwise.plan.values import as_values, broadcast
from shardwise.traffic.folder import StoreFolder


class ArrayArguments(TypedDict, total=False):
    shape: ShapeLike | None
    dtype: DTypeLike | None
    data: ArrayLike | None
    chunks: ShapeLike | Literal["auto"]
    shards: ShapeLike | Literal["auto"] | None
    chunk_bytes: int | str
    chunks_per_shard: int
    compressors: Codec | Sequence[Codec] | None
    fill_value: Any
    index_location: Literal["start", "end"]
    dimension_names: Iterable[str | None] | None
    attributes: Mapping[str, Any] | None
    subchunk_write_order: WriteOrder
    write_empty_chunks: bool
    overwrite: bool
    zarr_format: Literal[2, 3] | None


class NewArray:
    """Making one checks and converts, on the caller's thread. Its coroutines run on the loop."""

    def __init__(self, store: StoreFolder, options: Options, arguments: ArrayArguments) -> None:
        if unknown := arguments.keys() - ArrayArguments.__optional_keys__:
            raise TypeError(f"create_array() got an unexpected keyword argument {min(unknown)!r}")
        rest: dict[str, Any] = dict(arguments)
        shape, dtype, data = (rest.pop(name, None) for name in ("shape", "dtype", "data"))
        self._store, self._overwrite = store, rest.pop("overwrite", False)
        if (wish := rest.pop("zarr_format", None)) not in (None, 2, 3):
            raise InvalidArgumentError(f"zarr_format must be 2, 3 or None, not {wish!r:.80}")
        self._zarr_format: int | None = wish and int(wish)
        chosen = Options.checked(
            True,
            subchunk_write_order=rest.pop("subchunk_write_order", options.order),
            write_empty_chunks=rest.pop("write_empty_chunks", options.write_empty_chunks),
        )
        self._options = dataclasses.replace(
            options, writable=True, order=chosen.order, write_empty_chunks=chosen.write_empty_chunks
        )
        rest["attributes"] = checked_attributes(rest.get("attributes"))
        if data is None and (shape is None or dtype is None):
            raise InvalidArgumentError(f"{store.url}: give both shape and dtype, or data")
        if "dimension_names" not in rest and (names := _names_in(data, shape)):
            rest["dimension_names"] = names
        with self._checking():
            if "chunk_bytes" in rest:
                rest["chunk_bytes"] = parse_size(rest["chunk_bytes"], "chunk_bytes")
            if (given := rest.get("dimension_names")) is not None:
                rest["dimension_names"] = [given] if isinstance(given, str) else [*given]
            data = np.asanyarray(data) if dtype is None else data
            dtype = _stored_dtype(data.dtype if dtype is None else dtype)
            self._values = None if data is None else as_values(data, dtype)
            shape = np.shape(self._values) if shape is None else shape  # type: ignore[arg-type]
        self._layout = shape, dtype, rest
        self._document = self._document_in(self._zarr_format or 3)
        self._commit: Commit | None = None

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except MissingExtraError:
            raise
        except (MetadataError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"{self._store.url}: {error}") from error

    def _document_in(self, zarr_format: int) -> Document:
        shape, dtype, rest = self._layout
        with self._checking():
            make: Callable[..., Document] = (
                array_document if zarr_format == 3 else v2.array_document
            )
            metadata = ArrayMetadata(document := make(shape, dtype, **rest))
            _try_out(metadata)
            if self._values is not None:
                broadcast(self._values, metadata.shape)
        return document

    @property
    def replaces_first(self) -> bool:
        """Whether an array that is there would go before the new values are stored."""
        is_at_risk = self._overwrite and self._store.features.transactional
        return bool(is_at_risk and self._store.block(is_published(self._store)))

    async def begin(self) -> ArrayHandle:
        """The array that takes the values. Call `publish` then, or after any failure `abandon`."""
        parents = await parents_of(self._store)
        zarr_format = parents.format_for(self._store, self._zarr_format)
        if zarr_format != self._document["zarr_format"]:
            self._document = self._document_in(zarr_format)
        self._files = files_of(self._store, self._document)
        self._commit = commit = Commit(self._store, parents)
        await commit.begin(self._document, self._overwrite)
        options = dataclasses.replace(self._options, is_unpublished=True)
        return ArrayHandle(commit.target, self._document, options, claim=commit.claim.check)

    async def publish(self) -> ArrayHandle:
        assert self._commit
        await self._commit.publish(self._files)
        array = ArrayHandle(self._store, self._document, self._options)
        array.stored.distrust()  # the caches may hold chunks of an array that was replaced
        return array

    async def abandon(self, error: BaseException) -> None:
        if self._commit:
            await self._commit.abandon(error)

    async def create(self) -> ArrayHandle:
        try:
            array, values = await self.begin(), self._values
            if values is not None and (rest := array.begin_write(array.select(...), values)):
                await rest
            return await self.publish()
        except BaseException as error:
            await self.abandon(error)
            raise


def _names_in(data: Any, shape: ShapeLike | None) -> tuple[str, ...] | None:
    """The dimension names of an xarray object, unless it is broadcast to more axes."""
    names = getattr(data, "dims", None)
    if not (isinstance(names, tuple) and all(isinstance(name, str) for name in names)):
        return None
    return names if shape is None or np.size(shape) == len(names) else None


def _try_out(metadata: ArrayMetadata) -> None:
    """Some libraries look at their settings only when they are given something to compress."""
    try:
        metadata.codec.chain.encode(bytes(min(metadata.codec.nbytes, 64 * metadata.dtype.itemsize)))
    except Exception as error:  # each library has its own type of error
        raise MetadataError(f"the compressors do not work: {error}") from error


def _stored_dtype(given: Any) -> dtypes.DType:
    if isinstance(given, str):
        given = dtypes.TEXT if given == "string" else dtypes.named(given) or given
    if (dtype := np.dtype(given)).hasobject and dtype.kind != "T":
        raise MetadataError(
            "Python objects cannot be stored; for text or bytes, use dtype=str or bytes"
        )
    if dtype.kind == "T" or not dtype.itemsize and dtype.kind in "SU":  # noqa: RUF021
        return dtypes.BYTES if dtype.kind == "S" else dtypes.TEXT
    return dtypes.from_v3(dtypes.to_v3(dtype))  # in our byte order, and without padding
