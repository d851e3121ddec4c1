"""Checking everything about a new node before anything is written."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shardwise.engine.options import Options
from shardwise.errors import InvalidArgumentError, MetadataError, MissingExtraError, TimedOutError
from shardwise.format import dtypes, masks, v2
from shardwise.format.creation import Codec, ShapeLike, array_document, as_fill, as_shape
from shardwise.format.documents import Document
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.shard import WriteOrder
from shardwise.handles.array import ArrayHandle
from shardwise.handles.node import checked_attributes
from shardwise.handles.properties import NodeProperties, handle_of
from shardwise.handles.timeouts import in_time, timed
from shardwise.nodes.commit import Commit, files_of
from shardwise.nodes.parents import parents_of
from shardwise.nodes.replacing import is_published
from shardwise.plan.text import parse_size
from shardwise.plan.values import as_values, broadcast, computed, has_masked, is_missing
from shardwise.storage.base import Storage
from shardwise.storage.folders import folder_of
from shardwise.storage.zips import as_zip_file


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
    """An array to be created.

    Making one checks and converts, on the caller's thread. Its coroutines run on the loop.
    """

    def __init__(self, store: Storage, options: Options, arguments: ArrayArguments) -> None:
        if unknown := arguments.keys() - ArrayArguments.__optional_keys__:
            raise TypeError(f"create_array() got an unexpected keyword argument {min(unknown)!r}")
        rest: dict[str, Any] = dict(arguments)
        shape, dtype, data = (rest.pop(name, None) for name in ("shape", "dtype", "data"))
        self.store, self._overwrite = store, rest.pop("overwrite", False)
        if (wish := rest.pop("zarr_format", None)) not in (None, 2, 3):
            raise InvalidArgumentError(f"zarr_format must be 2, 3 or None, not {wish!r:.80}")
        self._zarr_format: int | None = wish and int(wish)
        chosen = Options.checked(
            True,
            subchunk_write_order=rest.pop("subchunk_write_order", options.order),
            write_empty_chunks=rest.pop("write_empty_chunks", options.write_empty_chunks),
        )
        self.options = dataclasses.replace(
            options, writable=True, order=chosen.order, write_empty_chunks=chosen.write_empty_chunks
        )
        if data is None and (shape is None or dtype is None):
            raise InvalidArgumentError(f"{store.url}: give both shape and dtype, or data")
        with self._checking():
            if "chunk_bytes" in rest:
                rest["chunk_bytes"] = parse_size(rest["chunk_bytes"], "chunk_bytes")
            if (given := rest.get("dimension_names")) is not None:
                rest["dimension_names"] = [given] if isinstance(given, str) else [*given]
            values, dtype = _typed(data) if dtype is None else (data, _stored_dtype(dtype))
            self._values = None if data is None else as_values(values, dtype)
            shape = np.shape(self._values) if shape is None else shape  # type: ignore[arg-type]
            inherited = _inherited(data, as_shape(shape, "shape", 0), dtype, rest)
        self._inherited_shards = inherited.pop("shards", "auto")
        is_inherited = "attributes" in inherited and rest.keys().isdisjoint(
            ("attributes", "fill_value")
        )
        self._source_format = getattr(data, "metadata", data).zarr_format if is_inherited else None
        rest = inherited | rest
        rest["attributes"] = checked_attributes(rest.get("attributes"))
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
            raise InvalidArgumentError(f"{self.store.url}: {error}") from error

    def _document_in(self, zarr_format: int) -> Document:
        shape, dtype, rest = self._layout
        if zarr_format == 3:
            rest = {"shards": self._inherited_shards} | rest
        with self._checking():
            if self._source_format not in (None, zarr_format) and rest.get("dimension_names"):
                rest = rest | self._same_mask(zarr_format)
            make: Callable[..., Document] = (
                array_document if zarr_format == 3 else v2.array_document
            )
            metadata = ArrayMetadata(document := make(shape, dtype, **rest))
            _try_out(metadata)
            if self._values is not None:
                broadcast(self._values, metadata.shape)
        return document

    def _same_mask(self, zarr_format: int) -> Document:
        """The arguments under which xarray masks, in this format, what it masked in the other."""
        _, dtype, given = self._layout
        fill, attributes = as_fill(given["fill_value"], dtype), {**given["attributes"]}
        if zarr_format == 2:
            return {"fill_value": masks.to_v2(fill, attributes), "attributes": attributes}
        lost = masks.to_v3(None if given["fill_value"] is None else fill, dtype, attributes)
        if lost is not None and np.any(self._values == lost):
            raise MetadataError(masks.lost_in_v3(lost, "zarr_format=2"))
        attributes.pop("_ARRAY_DIMENSIONS", None)
        return {"attributes": attributes}

    @property
    def replaces_first(self) -> bool:
        """Whether an array that is there would go before the new values are stored."""
        is_at_risk = self._overwrite and self.store.features.transactional
        return bool(is_at_risk and self.store.block(is_published(self.store)))

    @timed
    async def begin(self) -> ArrayHandle:
        """The array that takes the values. Call `publish` then, or after any failure `abandon`."""
        await refuse_new_zip(self.store)
        parents = await parents_of(self.store)
        zarr_format = parents.format_for(self.store, self._zarr_format)
        if zarr_format != self._document["zarr_format"]:
            self._document = self._document_in(zarr_format)
        self._files = files_of(self.store, self._document)
        self._commit = commit = Commit(self.store, parents)
        await commit.begin(self._document, self._overwrite)
        options = dataclasses.replace(self.options, is_unpublished=True)
        return ArrayHandle(commit.target, self._document, options, claim=commit.claim.check)

    @timed
    async def publish(self) -> ArrayHandle:
        assert self._commit
        await self._commit.publish(self._files)
        array = ArrayHandle(self.store, self._document, self.options)
        array.stored.note_change()  # the caches may hold chunks of an array that was replaced
        return array

    async def abandon(self, error: BaseException) -> None:
        if commit := self._commit:
            with contextlib.suppress(TimedOutError):  # the marker stays, and `error` is the news
                await in_time(self.store, self.options, lambda: commit.abandon(error))

    @timed
    async def create(self) -> ArrayHandle:
        try:
            array, values = await self.begin(), self._values
            if values is not None and (rest := array.begin_write(array.select(...), values)):
                await rest
            return await self.publish()
        except BaseException as error:
            await self.abandon(error)
            raise


async def refuse_new_zip(store: Storage) -> None:
    """Raises if the URL that the user gave names a zip file, where a folder would be made."""
    folder: Storage | None = store
    while folder and not store.features.adapted:
        is_in_url = len(folder.prefix) <= len(store.top)
        if is_in_url and as_zip_file(folder) and not await folder_of(folder).exists():
            raise InvalidArgumentError(
                f"{folder.url}: a zip file cannot be written in place; create the data in a "
                "folder, and `convert` that to this name"
            )
        folder = folder.parent()


def _typed(data: Any) -> tuple[Any, dtypes.DType]:
    """The values, and the type that stores them."""
    values = np.asanyarray(computed(data))
    if values.dtype.kind == "O":  # as pandas and h5py hold strings
        kinds = {type(item) for item in values.flat if not is_missing(item)}
        for kind, dtype in (str, dtypes.TEXT), (bytes, dtypes.BYTES):
            if kinds and all(issubclass(it, kind) for it in kinds):
                return values, dtype
    # Making an array of a list spells out a NaN among its strings, and drops its items' masks.
    is_kept = isinstance(data, list | tuple) and (values.dtype.kind in "SU" or has_masked(data))
    return data if is_kept else values, _stored_dtype(values.dtype)


def _inherited(data: Any, shape: Shape, dtype: dtypes.DType, given: Document) -> Document:
    """The arguments that an xarray object, or a stored array, gives along with its values."""
    found: Document = {}
    names = names_of(data)
    if hasattr(type(data), "shards") and hasattr(data, "fill_value"):  # ours, or zarr-python's
        found = {"attributes": dict(data.attrs), "fill_value": _stated_fill(data, dtype)}
        names = getattr(getattr(data, "metadata", data), "dimension_names", None)
        names = names or found["attributes"].get("_ARRAY_DIMENSIONS")
        if shape == data.shape and given.keys().isdisjoint(("chunks", "shards", "chunk_bytes")):
            with contextlib.suppress(NotImplementedError):  # zarr's word on a rectilinear grid
                found["chunks"] = tuple(max(side, 1) for side in data.chunks)
                if data.shards and "chunks_per_shard" not in given:
                    found["shards"] = data.shards
    if names and len(names) == len(shape):  # unless it is broadcast to more axes
        found["dimension_names"] = names
    return found


def _stated_fill(array: Any, dtype: dtypes.DType) -> Any:
    """Returns the fill value to inherit.

    None for a mere default, which xarray would take for a mask in Zarr v2, or a misfit.
    """
    fill, is_v2 = array.fill_value, getattr(array, "metadata", array).zarr_format == 2
    if isinstance(array, NodeProperties) and handle_of(array).document.get("fill_value") is None:
        return None
    try:
        own, default = (dtypes.fill_to_json(as_fill(it, dtype)) for it in (fill, None))
    except MetadataError:
        return None
    return fill if is_v2 or repr(own) != repr(default) else None


def names_of(data: Any) -> tuple[str, ...] | None:
    """The dimension names of an xarray object."""
    names = getattr(data, "dims", None)
    is_named = isinstance(names, tuple) and all(isinstance(name, str) for name in names)
    return names if is_named else None


def _try_out(metadata: ArrayMetadata) -> None:
    """Compresses a few bytes, as some libraries check their settings only then."""
    try:
        metadata.codec.chain.encode(bytes(min(metadata.codec.nbytes, 64 * metadata.dtype.itemsize)))
    except Exception as error:  # each library has its own type of error
        raise MetadataError(f"the compressors do not work: {error}") from error


def _stored_dtype(given: Any) -> dtypes.DType:
    if hasattr(given, "to_native_dtype"):  # a data type of zarr-python
        given = given.to_native_dtype()
    if isinstance(given, str):
        given = dtypes.TEXT if given == "string" else dtypes.named(given) or given
    if (dtype := np.dtype(given)).hasobject and dtype.kind != "T":
        raise MetadataError(
            "Python objects cannot be stored; for text or bytes, use dtype=str or bytes"
        )
    if dtype.kind == "T" or not dtype.itemsize and dtype.kind in "SU":  # noqa: RUF021
        return dtypes.BYTES if dtype.kind == "S" else dtypes.TEXT
    return dtypes.from_v3(dtypes.to_v3(dtype))  # in our byte order, and without padding
