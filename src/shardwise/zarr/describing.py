"""From zarr's metadata objects to our model of the same array."""

import json
import warnings
from collections.abc import Iterator
from typing import Any

from zarr.core.buffer.cpu import buffer_prototype
from zarr.errors import ZarrFutureWarning, ZarrUserWarning

from shardwise.errors import MetadataError
from shardwise.format import documents, dtypes
from shardwise.format.metadata import ArrayMetadata


def describe(theirs: Any) -> ArrayMetadata:
    """Raises `MetadataError` for what only zarr can read."""
    for codec in codecs_of(theirs):
        # Under a known name, a class of the user's may do anything.
        if type(codec).__module__.partition(".")[0] not in ("zarr", "numcodecs", "imagecodecs"):
            raise MetadataError(f"the codec class {type(codec).__name__} is not zarr's own")
    with warnings.catch_warnings():  # zarr warns about storing the document, which we don't do
        for category in ZarrFutureWarning, ZarrUserWarning:
            warnings.simplefilter("ignore", category)
        try:
            files = theirs.update_attributes({}).to_buffer_dict(buffer_prototype)
        except (TypeError, ValueError) as error:  # as for an experimental grid
            raise MetadataError(f"zarr gives no document for it: {error}") from error
    document = json.loads(files["zarr.json" if theirs.zarr_format == 3 else ".zarray"].to_bytes())
    if theirs.zarr_format == 2:
        document = documents.from_v2("array", document, None)
    metadata = ArrayMetadata(documents.check_node(document))
    if metadata.edges:
        raise MetadataError("its chunk grid is rectilinear")
    if document["fill_value"] is None:  # zarr then leaves out chunks of its default, and so must we
        return ArrayMetadata(document | {"fill_value": dtypes.fill_to_json(metadata.fill)})
    return metadata


def codecs_of(theirs: Any) -> Iterator[Any]:
    """Every codec in zarr's metadata of an array, or in its sharding codec, at any depth."""
    if getattr(theirs, "zarr_format", 3) == 2:
        yield from filter(None, [*(theirs.filters or ()), theirs.compressor])
    for codec in (*getattr(theirs, "codecs", ()), *getattr(theirs, "index_codecs", ())):
        yield codec
        yield from codecs_of(codec)
