"""How the chunks of an array are encoded, in terms that both Zarr versions share."""

from typing import NamedTuple

from shardwise.conversion.ome import Warn
from shardwise.conversion.options import ConvertOptions
from shardwise.format import creation, dtypes, v2
from shardwise.format.array_codecs import ARRAY_CODECS
from shardwise.format.compressors import blosc_shuffle
from shardwise.format.documents import Document
from shardwise.format.dtypes import DType
from shardwise.format.filters import CHECKSUMS
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.tiff import TIFF_COMPRESSORS

_SETTINGS = {
    "gzip": ("level",),
    "zstd": ("level", "checksum"),
    "blosc": ("cname", "clevel", "shuffle", "blocksize", "typesize"),
    "crc32c": (),
}
_PLAIN_ZSTD = {"name": "zstd", "configuration": {"checksum": False}}
_NUMCODECS_ONLY = ("bz2", "lz4", "lzma", "zlib", *TIFF_COMPRESSORS, *ARRAY_CODECS)
_LAYOUT_CODECS = ("transpose", "bytes", "endian", "vlen-utf8", "vlen-bytes")


class Encoding(NamedTuple):
    axes: Shape
    """The order in which a chunk's axes are stored."""
    big_endian: bool
    compressors: list[Document]
    """As Zarr v3 spells them."""

    def with_checksum(self) -> "Encoding":
        """Turns on zstd's own checksum, which costs four bytes a chunk."""
        compressors = [
            codec | {"configuration": codec["configuration"] | {"checksum": True}}
            if codec["name"] == "zstd"
            else codec
            for codec in self.compressors
        ]
        return self._replace(compressors=compressors)

    def to_v3(self, dtype: DType) -> list[Document]:
        serializer = creation.serializer(dtype)
        if self.big_endian:
            serializer = serializer | {"configuration": {"endian": "big"}}
        transpose = {"name": "transpose", "configuration": {"order": list(self.axes)}}
        return [*[transpose] * (self.axes != _in_order(self.axes)), serializer, *self.compressors]

    def to_v2(self, dtype: DType) -> Document:
        order = "C" if self.axes == _in_order(self.axes) else "F"
        return v2.encoding_fields(dtype, self.compressors, self.big_endian, order)


def _in_order(axes: Shape) -> Shape:
    return tuple(range(len(axes)))


def choose(
    source: ArrayMetadata, options: ConvertOptions, same_chunks: bool, warn: Warn
) -> tuple[Encoding, bool]:
    """Returns the new encoding, and whether the source's chunks are in it already."""
    chain = source.codec_chain
    axes = chain.axes
    listed = [codec for codec in chain.leaves() if codec.name not in _LAYOUT_CODECS]
    kept = [_portable(codec.name, codec.settings, source.dtype) for codec in listed]
    own = [codec for codec in kept if codec]
    if options.compression is not None:
        settings = {codec["name"]: codec for codec in own}
        wanted = [settings.get(it, it) if isinstance(it, str) else it for it in options.compression]
    else:
        wanted = [*own]
        lost = [old.name for old, new in zip(listed, kept) if not new]
        if set(lost) & set(_NUMCODECS_ONLY) and all(c["name"] == "crc32c" for c in own):
            wanted.insert(0, "zstd")
        for name in ARRAY_CODECS.keys() & lost:
            warn(f"Zarr v3 has no {name}, so its values are stored without loss, in more room")
        if set(lost) & set(CHECKSUMS) and {"name": "crc32c"} not in own:
            wanted.append("crc32c")
    wanted = [_PLAIN_ZSTD if codec == "zstd" else codec for codec in wanted]
    compressors = creation.compressor_list(wanted, source.dtype)
    if options.write_v2:
        one = [codec for codec in compressors if codec["name"] != "crc32c"][:1]
        if left_out := [codec["name"] for codec in compressors if codec not in one]:
            warn(f"Zarr v2 has one compressor and no checksum, so {left_out[0]} is left out")
        compressors = one
    plain = _in_order(axes)
    expressible = not options.write_v2 or axes in (plain, plain[::-1])
    # Readers differ on the order in which strings are serialized.
    expressible &= axes == plain or not source.dtype.hasobject
    # Whether a chunk is itself a shard, or lies in a codec around its shard.
    sharding = source.sharding
    nested = chain.shard_depth > bool(sharding) or bool(sharding and sharding.wrappers)
    stored = source.codec.stored
    big_endian = not stored.hasobject and stored != stored.newbyteorder("<")
    if big_endian:  # a record's fields may differ, and v2 has no word for it in low precision
        expressible &= stored == stored.newbyteorder(">") and not dtypes.is_low_precision(stored)
    if same_chunks and expressible and not nested and compressors == kept:
        return Encoding(axes, big_endian, compressors), True
    return Encoding(plain, False, compressors), False


def _portable(name: str, options: Document, dtype: DType) -> Document | None:
    """Spells a codec as Zarr v3 does. Returns None unless its specification has that codec."""
    if name not in _SETTINGS or options.get("location") == "start":
        return None
    settings = {key: options[key] for key in _SETTINGS[name] if options.get(key) is not None}
    if name == "blosc":
        typesize = settings.get("typesize") or (1 if dtype.hasobject else dtype.itemsize)
        shuffle = blosc_shuffle(settings.get("shuffle", 1), typesize)
        settings |= {"typesize": min(typesize, 255), "shuffle": shuffle}
        settings.setdefault("cname", "lz4")
    elif name == "gzip" and settings.get("level") == -1:
        settings["level"] = 6  # what zlib means by it
    elif name == "zstd":
        settings["checksum"] = bool(settings.get("checksum"))
    return creation.compressor_list({"name": name, "configuration": settings}, dtype)[0]
