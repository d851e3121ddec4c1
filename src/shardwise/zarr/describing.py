"""From zarr's metadata objects to our model of the same array."""

import contextlib
import json
import warnings
from collections.abc import Iterator
from typing import Any

from zarr.core.buffer.cpu import buffer_prototype
from zarr.core.metadata import ArrayV2Metadata, ArrayV3Metadata
from zarr.errors import ZarrFutureWarning, ZarrUserWarning

from shardwise.errors import MetadataError
from shardwise.format import documents, dtypes
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata


def describe(theirs: Any, document: Document) -> ArrayMetadata:
    """Our model of an array. Raises `MetadataError` for what only zarr can read."""
    for codec in codecs_of(theirs):
        # Under a known name, a class of the user's may do anything.
        if type(codec).__module__.partition(".")[0] not in ("zarr", "numcodecs", "imagecodecs"):
            raise MetadataError(f"the codec class {type(codec).__name__} is not zarr's own")
    metadata = ArrayMetadata(documents.check_node(document))
    if metadata.edges:
        raise MetadataError("its chunk grid is rectilinear")
    if document["fill_value"] is None:  # zarr then leaves out chunks of its default, and so must we
        return ArrayMetadata(document | {"fill_value": dtypes.fill_to_json(metadata.fill)})
    return metadata


def document_of(theirs: Any) -> Document:
    """What zarr would store for an array, without its attributes."""
    with _quietly():
        if theirs.zarr_format == 3:  # zarr's own way to store it may need an experimental setting
            document: Document = json.loads(json.dumps(theirs.to_dict() | {"attributes": {}}))
            return document
        files = theirs.update_attributes({}).to_buffer_dict(buffer_prototype)
    return documents.from_v2("array", json.loads(files[".zarray"].to_bytes()), None)


def as_zarr_reads(data: bytes) -> Document:
    """The `document_of` an array that zarr has opened from this file."""
    with _quietly():
        fields = json.loads(data)
        kind = ArrayV2Metadata if fields["zarr_format"] == 2 else ArrayV3Metadata
        return document_of(kind.from_dict(fields))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Without zarr's warnings about a document, which the user has had already."""
    with warnings.catch_warnings():
        for category in ZarrFutureWarning, ZarrUserWarning:
            warnings.simplefilter("ignore", category)
        try:
            yield
        except Exception as error:  # codecs may raise anything
            raise MetadataError(f"zarr gives no document for it: {error}") from error


def codecs_of(theirs: Any) -> Iterator[Any]:
    """Every codec in zarr's metadata of an array, or in its sharding codec, at any depth."""
    if getattr(theirs, "zarr_format", 3) == 2:
        yield from filter(None, [*(theirs.filters or ()), theirs.compressor])
    for codec in (*getattr(theirs, "codecs", ()), *getattr(theirs, "index_codecs", ())):
        yield codec
        yield from codecs_of(codec)
