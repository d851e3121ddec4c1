"""The codecs that an array's document lists, parsed once into a model for both Zarr versions."""

import re
from typing import NamedTuple

from shardwise.errors import MetadataError
from shardwise.format import limits
from shardwise.format.documents import Document, expect, extension, lengths

Axes = tuple[int, ...]

_ALIASES = {f"imagecodecs_{name}": name for name in ("lzma", "zlib", "zstd")}


class Codec(NamedTuple):
    label: str
    """Its name as the document spells it."""
    settings: Document
    stored: object
    """Its entry in a Zarr v3 document."""
    order: Axes | None = None
    """The order of the axes, if it is a transpose."""
    shard: "ShardCodec | None" = None

    @property
    def name(self) -> str:
        name = self.label.removeprefix("numcodecs.")
        return _ALIASES.get(name, name)


class ShardCodec(NamedTuple):
    chunk_shape: tuple[int, ...]
    """Its axes are in the order that any transposes before the shard give them."""
    chunks: "CodecChain"
    indexes: "CodecChain"
    index_at_start: bool


class CodecChain(NamedTuple):
    codecs: list[Codec]
    """In the order of encoding."""
    first_axes: Axes
    """The order of the axes as the first codec gets them. Only Zarr v2 can reverse it."""

    def leaves(self) -> list[Codec]:
        """The codecs, with each shard replaced by those of its chunks."""
        return [
            leaf
            for codec in self.codecs
            for leaf in (codec.shard.chunks.leaves() if codec.shard else [codec])
        ]

    @property
    def axes(self) -> Axes:
        """The order of the axes in the innermost chunks."""
        axes = self.first_axes
        for codec in self.leaves():
            if codec.order:
                axes = tuple(axes[axis] for axis in codec.order)
        return axes

    @property
    def shard_depth(self) -> int:
        """How many levels of sharding there are: 0 for none, and more than 1 if they nest."""
        return sum(1 + codec.shard.chunks.shard_depth for codec in self.codecs if codec.shard)

    def of_chunks(self) -> list[Codec]:
        """The codecs that decode a chunk once it is taken out of its shard.

        Transposes before the shard apply to each chunk alike. Codecs after it wrap only the shard.
        """
        for at, codec in enumerate(self.codecs):
            if codec.shard:
                return self.codecs[:at] + codec.shard.chunks.codecs
        return self.codecs


def parse_v3(entries: object, rank: int, depth: int = 0) -> CodecChain:
    codecs = []
    for codec in _named(expect(entries, list, "codecs")):
        if codec.name == "transpose":
            codec = codec._replace(order=_order(codec.settings.get("order"), rank))
        elif codec.name == "sharding_indexed":
            codec = codec._replace(shard=_shard(codec.settings, rank, depth))
        codecs.append(codec)
    return CodecChain(codecs, tuple(range(rank)))


def parse_v2(document: Document, rank: int) -> CodecChain:
    """The filters, then the compressor."""
    entries = [*expect(document.get("filters") or [], list, "filters"), document.get("compressor")]
    codecs = _named([_as_in_v3(entry) for entry in entries if entry is not None])
    if (order := document.get("order", "C")) not in ("C", "F"):
        raise MetadataError(f"order must be 'C' or 'F', not {order!r:.80}")
    return CodecChain(codecs, _order(order, rank))


def _named(entries: list[object]) -> list[Codec]:
    if len(entries) > limits.CODECS:
        raise MetadataError(f"{len(entries)} codecs are past the limit of {limits.CODECS}")
    return [Codec(*extension(entry, "a codec"), entry) for entry in entries]


def _as_in_v3(entry: object) -> Document:
    """A v2 codec in the form of v3. Numbers may come as text, as netCDF has written them."""
    settings = dict(expect(entry, dict, "a codec"))
    for name, value in settings.items():
        if isinstance(value, str) and re.fullmatch("-?[0-9]{1,18}", value):
            settings[name] = int(value)
    return {"name": settings.pop("id", None), "configuration": settings}


def _order(order: object, rank: int) -> Axes:
    if order in ("C", "F"):  # from Zarr v2, and from drafts of v3
        return tuple(range(rank))[:: 1 if order == "C" else -1]
    axes = lengths(order, "a transpose's order", 0)
    if sorted(axes) != list(range(rank)):
        raise MetadataError(f"transpose order {order} is no permutation of {rank} axes")
    return axes


def _shard(settings: Document, rank: int, depth: int) -> ShardCodec:
    if depth >= limits.SHARD_NESTING:
        raise MetadataError(f"shards nest deeper than the limit of {limits.SHARD_NESTING}")
    if (location := settings.get("index_location") or "end") not in ("start", "end"):
        raise MetadataError(f"index_location must be 'start' or 'end', not {location!r:.80}")
    return ShardCodec(
        lengths(settings.get("chunk_shape"), "the inner chunk shape", 1, rank),
        parse_v3(settings.get("codecs"), rank, depth + 1),
        parse_v3(settings.get("index_codecs"), rank + 1, depth + 1),
        location == "start",
    )
