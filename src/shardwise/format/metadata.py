"""What an array's document means. Both Zarr versions give the same model."""

import functools
import math
import operator

import numpy as np

from shardwise.errors import MetadataError
from shardwise.format import chain, codecs, dtypes, rectilinear
from shardwise.format.documents import Document, expect, extension, lengths, optional
from shardwise.format.rectilinear import Edges
from shardwise.format.shard import Sharding

_WITHOUT_NAN = {"astype", "delta", "fixedscaleoffset", "imagecodecs_lerc", "zfpy"}


class ArrayMetadata:
    """An *object* is what one key holds: a shard, or the chunk of an unsharded array.

    On a rectilinear grid, `object_shape` and all that follows from it are those of the largest.
    """

    edges: tuple[Edges, ...] | None = None
    """For each axis, if the grid is rectilinear."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.zarr_format: int = document["zarr_format"]
        self.shape = lengths(document.get("shape"), "shape", 0)
        self.sharding: Sharding | None = None
        self.dimension_names: tuple[str | None, ...] | None = None
        if self.zarr_format == 3:
            self._read_v3(document)
        else:
            self.object_shape = self._chunk_shape(document.get("chunks"))
            self.codec_chain = chain.parse_v2(document, len(self.shape))
            self.codec = codecs.from_v2(self.codec_chain, self.object_shape, document.get("dtype"))
            stored = self.codec.stored
            native = stored if stored.hasobject else stored.newbyteorder("=")
            spelled = stored if stored.names else native  # a record is given as it is stored
            self.fill = dtypes.parse_fill(document.get("fill_value"), spelled).astype(native)
            self._set_keys("v2", document.get("dimension_separator") or ".")
        self.separator_is_assumed = (
            self.zarr_format == 2
            and len(self.shape) > 1
            and not document.get("dimension_separator")
        )
        self.dtype = self.fill.dtype
        self.chunks = self.codec.shape
        self.shards = self.object_shape if self.sharding else None
        # An unsharded object counts as a shard of one cell.
        self.grid = self.sharding.grid if self.sharding else (1,) * len(self.shape)
        self.strides = self.sharding.strides if self.sharding else self.grid
        self.cells = math.prod(self.grid)
        self.object_bytes = self.cells * self.codec.nbytes
        self.object_weight = self.cells * self.codec.weight
        self.object_counts = tuple(-(-n // step) for n, step in zip(self.shape, self.object_shape))
        if self.edges:
            self._use_edges(self.edges)

    def _use_edges(self, edges: tuple[Edges, ...]) -> None:
        self.object_counts = tuple(axis.count for axis in edges)
        for axis, chunk in zip(edges, self.chunks if self.sharding else ()):
            if odd := [side for side in axis.distinct_sides if side % chunk]:
                raise MetadataError(f"a shard's side of {odd[0]} is no whole number of {chunk}")

    def _read_v3(self, document: Document) -> None:
        for needed in expect(document.get("storage_transformers") or [], list, "transformers"):
            if not optional(needed):
                name, _ = extension(needed, "a storage transformer")
                raise MetadataError(f"storage transformer {name!r:.80} is not supported")
        name, options = extension(document.get("chunk_grid"), "chunk_grid")
        if name == "rectilinear":
            self.edges = rectilinear.edges_of(document, self.shape) or None
            self.object_shape = tuple(it.largest for it in self.edges or ())
        elif name == "regular":
            self.object_shape = self._chunk_shape(options.get("chunk_shape"))
        else:
            raise MetadataError(
                f"chunk grid {name!r:.80} is not supported, only 'regular' and 'rectilinear'"
            )
        if "fill_value" not in document:
            raise MetadataError("fill_value is missing")
        dtype = dtypes.from_v3(document.get("data_type"))
        self.fill = dtypes.parse_fill(document["fill_value"], dtype)
        self.codec_chain = chain.parse_v3(document.get("codecs"), len(self.shape))
        self.codec, self.sharding = codecs.from_v3(self.codec_chain, self.object_shape, self.fill)
        name, options = extension(document.get("chunk_key_encoding"), "chunk_key_encoding")
        self._set_keys(name, options.get("separator", "." if name == "v2" else "/"))
        if (names := document.get("dimension_names")) is not None:
            self.dimension_names = tuple(expect(names, list, "dimension_names"))
            if len(names) != len(self.shape) or not all(isinstance(n, str | None) for n in names):
                raise MetadataError(
                    f"dimension_names {names!r:.80} must name each axis, or be null"
                )

    def _chunk_shape(self, value: object) -> tuple[int, ...]:
        found = lengths(value, "the chunk shape", 0, len(self.shape))
        # Some writers give an empty axis an empty chunk.
        if any(chunk == 0 and length for chunk, length in zip(found, self.shape)):
            raise MetadataError(f"the chunk shape {list(found)} must be positive")
        return tuple(chunk or 1 for chunk in found)

    def _set_keys(self, encoding: str, separator: object) -> None:
        if encoding not in ("default", "v2"):
            raise MetadataError(f"chunk key encoding {encoding!r:.80} is not supported")
        if separator not in ("/", "."):
            raise MetadataError(f"the key separator must be '/' or '.', not {separator!r:.80}")
        self._separator = str(separator)
        fields = ["c"] * (encoding == "default") + ["%d"] * len(self.shape)
        self._key_format = self._separator.join(fields) or "0"

    def nested(self) -> "ArrayMetadata":
        """The same array with "/" in its keys, for v2 metadata that names no separator."""
        return ArrayMetadata(self.document | {"dimension_separator": "/"})

    @property
    def layout(self) -> object:
        """Equal for arrays that can read each other's objects, however the metadata differs."""
        fill = self.fill.item() if self.dtype.hasobject else self.fill.tobytes()
        sharding = self.sharding and self.sharding.identity
        grid = [axis.identity for axis in self.edges] if self.edges else self.object_shape
        return repr(grid), self._key_format, fill, self.codec.identity, sharding

    @property
    def has_uneven_chunks(self) -> bool:
        """Whether `chunks` is only the shape of the largest."""
        return bool(self.edges) and not self.sharding

    @functools.cached_property
    def keeps_nan(self) -> bool:
        """Whether a NaN passes its codecs, and leaves the values beside it as they are."""
        names = {codec.name for codec in self.codec_chain.leaves()}
        if "cast_value" in names and not (self.dtype.kind == "f" and np.isnan(self.fill)):
            return False  # it must map the fill value, but need not map any other NaN
        return names.isdisjoint(_WITHOUT_NAN)

    def key(self, position: tuple[int, ...]) -> str:
        """The key of the object at a position in the grid of objects."""
        return self._key_format % position

    def position(self, key: str) -> tuple[int, ...] | None:
        """The reverse of `key`; None for any other key."""
        fields = key.split(self._separator)[-len(self.shape) :] if self.shape else []
        if len(fields) != len(self.shape) or not all(f.isdecimal() and len(f) < 20 for f in fields):
            return None
        position = tuple(map(int, fields))
        return position if self.key(position) == key else None

    def chunk_position(self, position: tuple[int, ...], cell: int) -> tuple[int, ...]:
        """Where an object's cell is in the array's grid of chunks."""
        if self.edges and self.sharding:
            sides = zip(self._chunks_of(position), self.strides_of(position))
            return tuple(along.start + cell // stride % len(along) for along, stride in sides)
        return tuple(p * n + cell // s % n for p, n, s in zip(position, self.grid, self.strides))

    def find_chunk(self, chunk: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
        """The reverse of `chunk_position`."""
        if self.edges and self.sharding:
            position = tuple(int(e.index(c * n)) for e, c, n in zip(self.edges, chunk, self.chunks))
            within = map(range.index, self._chunks_of(position), chunk)
            return position, sum(map(operator.mul, within, self.strides_of(position)))
        position = tuple(map(operator.floordiv, chunk, self.grid))
        return position, sum(map(operator.mul, map(operator.mod, chunk, self.grid), self.strides))

    def cells_in_bounds(self, position: tuple[int, ...]) -> int:
        """How many of an object's chunks reach into the array."""
        if self.edges:
            spans = zip(self._chunks_of(position), self.shape, self.chunks)
            counts = (min(len(it), -(-length // side) - it.start) for it, length, side in spans)
            return math.prod(counts) if self.sharding else 1
        sides = zip(position, self.grid, self.shape, self.chunks)
        return math.prod(min(n, -(-length // chunk) - p * n) for p, n, length, chunk in sides)

    def shape_of(self, position: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one object of a rectilinear grid."""
        return tuple(int(axis.span(at)[1]) for axis, at in zip(self.edges or (), position))

    def strides_of(self, position: tuple[int, ...]) -> tuple[int, ...]:
        """As `strides`, for one object of a rectilinear grid."""
        grid = tuple(map(len, self._chunks_of(position)))
        return self.sharding.strides_for(grid) if self.sharding else self.strides

    def _chunks_of(self, position: tuple[int, ...]) -> list[range]:
        """Along each axis, the chunks of one shard of a rectilinear grid."""
        spans = map(Edges.span, self.edges or (), position)
        return [range(at // n, (at + side) // n) for (at, side), n in zip(spans, self.chunks)]

    def overhangs(self, position: tuple[int, ...]) -> bool:
        return any((p + 1) * n > end for p, n, end in zip(position, self.object_shape, self.shape))

    @property
    def largest_object(self) -> int:
        """The most that an object can need, unless its writer left gaps in it."""
        if not self.sharding:
            return self.codec.chain.encoded_size
        wrappers = self.sharding.wrappers
        return wrappers.encoded_size if wrappers else self.sharding.largest
