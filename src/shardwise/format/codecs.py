"""From the codecs that metadata lists to the objects that run them."""

import re
from collections.abc import Callable

import numpy as np

from shardwise.errors import MetadataError
from shardwise.format import compressors, dtypes, limits
from shardwise.format.chunk import ChunkCodec, Steps, TextCodec
from shardwise.format.compressors import Step
from shardwise.format.documents import Document, expect, extension, lengths, optional
from shardwise.format.dtypes import Array, DType
from shardwise.format.filters import CHECKSUMS, VALUE_FILTERS, BitRound, Numcodec, Rearrange
from shardwise.format.nested import NestedShard
from shardwise.format.shard import Sharding

Shape = tuple[int, ...]
Listed = list[tuple[str, Document]]

_BYTE = np.dtype(np.uint8)
_TEXT_SERIALIZERS = {"vlen-utf8": dtypes.TEXT, "vlen-bytes": dtypes.BYTES}
_SERIALIZERS = ("bytes", "endian", "sharding_indexed", *_TEXT_SERIALIZERS)
_COMPRESSORS: dict[str, Callable[[Document], Step]] = {
    "bz2": compressors.Bz2,
    "gzip": lambda options: compressors.Deflate(options, window=31),
    "lz4": compressors.Lz4,
    "lzma": compressors.Lzma,
    "zlib": lambda options: compressors.Deflate(options, window=15),
    "zstd": compressors.Zstd,
}
_KNOWN = {*_SERIALIZERS, *_COMPRESSORS, *VALUE_FILTERS, *CHECKSUMS, "blosc", "shuffle", "transpose"}


def from_v3(codecs: object, shape: Shape, fill: Array) -> tuple[ChunkCodec, Sharding | None]:
    """The codec of the smallest part that can be read alone, and the shard around it, if any."""
    return _chain(_listed(codecs), shape, tuple(range(len(shape))), fill, depth=0)


def _listed(codecs: object) -> Listed:
    found = expect(codecs, list, "codecs")
    if len(found) > limits.CODECS:
        raise MetadataError(f"{len(found)} codecs are past the limit of {limits.CODECS}")
    named = (extension(codec, "a codec") for codec in found)
    listed = [(name.removeprefix("numcodecs."), options) for name, options in named]
    return [pair for pair, codec in zip(listed, found) if pair[0] in _KNOWN or not optional(codec)]


def _chain(
    listed: Listed, shape: Shape, axes: Shape, fill: Array, depth: int
) -> tuple[ChunkCodec, Sharding | None]:
    places = [at for at, (name, _) in enumerate(listed) if name in _SERIALIZERS]
    if len(places) != 1:
        raise MetadataError(
            f"codecs {[name for name, _ in listed]} must hold exactly one that turns values "
            "into bytes and is supported: bytes, sharding_indexed, vlen-utf8 or vlen-bytes"
        )
    before, (name, options), after = listed[: places[0]], listed[places[0]], listed[places[0] + 1 :]
    while before and before[0][0] == "transpose":  # these cost nothing: they only change a view
        axes = tuple(axes[axis] for axis in _transposition(before.pop(0)[1], len(shape)))
    dtype, stored_shape = fill.dtype, tuple(shape[axis] for axis in axes)
    tail = [_bytes_step(*codec, dtype) for codec in after]
    if name == "sharding_indexed" and not before and not depth:
        return _shard(options, shape, axes, fill, tail, depth)
    if dtype.hasobject or name in _TEXT_SERIALIZERS:
        if before or dtype != _TEXT_SERIALIZERS.get(name, _BYTE) or not dtype.hasobject:
            raise MetadataError(f"codecs {[name for name, _ in listed]} do not suit {dtype}")
        return TextCodec(shape, axes, dtype, tail), None

    steps: list[Step] = []
    for kind, settings in before:
        if kind == "transpose":
            order = _transposition(settings, len(shape))
            steps.append(Rearrange(stored_shape, order, fill.dtype, fill.dtype))
            stored_shape = tuple(stored_shape[axis] for axis in order)
        elif kind in VALUE_FILTERS:
            step, encoded = _value_step(kind, settings, fill.dtype)
            _check_growth(steps := [*steps, step])
            fill = _filtered_fill(step, fill, encoded)
        else:
            raise MetadataError(f"codec {kind!r:.80} is not supported before {name}")
    if name == "sharding_indexed":
        in_order = tuple(range(len(shape)))
        inner, sharding = _shard(options, stored_shape, in_order, fill, [], depth)
        steps.append(NestedShard(sharding, inner, fill))
    elif (endian := options.get("endian") or "little") not in ("little", "big"):
        raise MetadataError(f"endian must be 'little' or 'big', not {endian!r:.80}")
    elif not steps:
        dtype = dtype.newbyteorder("<" if endian == "little" else ">")
    elif (stored := fill.dtype.newbyteorder("<" if endian == "little" else ">")) != fill.dtype:
        steps.append(Rearrange((-1,), (0,), fill.dtype, stored))
    return ChunkCodec(shape, axes, dtype, steps + tail), None


def _filtered_fill(step: Step, fill: Array, encoded: DType) -> Array:
    if not isinstance(step, Numcodec):
        return fill
    with np.errstate(all="ignore"), compressors.unsuited(f"on {fill.dtype}"):
        return np.frombuffer(step.encode(fill.tobytes()), encoded)[-1:].reshape(())


def _check_growth(steps: list[Step]) -> None:
    """Each filter may claim narrower values than the last one gave, and widen them again."""
    filters = [step for step in steps if isinstance(step, Numcodec)]
    if Steps(filters, 1 << 20).encoded_size >> 20 > limits.FILTER_GROWTH:
        raise MetadataError(
            f"filters enlarge a chunk past the limit of {limits.FILTER_GROWTH}-fold"
        )


def _shard(
    options: Document, shape: Shape, axes: Shape, fill: Array, wrappers: list[Step], depth: int
) -> tuple[ChunkCodec, Sharding]:
    if depth >= limits.SHARD_NESTING:
        raise MetadataError(f"shards nest deeper than the limit of {limits.SHARD_NESTING}")
    stored = lengths(options.get("chunk_shape"), "the inner chunk shape", 1, len(shape))
    chunks = tuple(stored[axes.index(axis)] for axis in range(len(shape)))
    if any(outer % inner for outer, inner in zip(shape, chunks)):
        raise MetadataError(f"a shard of {shape} is no whole number of chunks of {chunks}")
    grid = tuple(outer // inner for outer, inner in zip(shape, chunks))
    Sharding.check_grid(grid)
    if (location := options.get("index_location") or "end") not in ("start", "end"):
        raise MetadataError(f"index_location must be 'start' or 'end', not {location!r:.80}")
    codec, _ = _chain(_listed(options.get("codecs")), chunks, axes, fill, depth + 1)
    index_codec, _ = _chain(
        _listed(options.get("index_codecs")),
        (*(grid[axis] for axis in axes), 2),
        tuple(range(len(shape) + 1)),
        np.zeros((), np.uint64),
        depth + 1,
    )
    return codec, Sharding(grid, axes, codec, index_codec, location == "start", wrappers)


def _transposition(options: Document, rank: int) -> Shape:
    order = options.get("order")
    if order in ("C", "F"):  # from drafts of the spec
        return tuple(range(rank))[:: 1 if order == "C" else -1]
    axes = lengths(order, "a transpose's order", 0)
    if sorted(axes) != list(range(rank)):
        raise MetadataError(f"transpose order {order} is no permutation of {rank} axes")
    return axes


def _value_step(name: str, options: Document, dtype: DType) -> tuple[Step, DType]:
    if name == "bitround":
        return BitRound(options, dtype), dtype
    step = Numcodec(name, options, dtype)
    return step, step.encoded


def _bytes_step(name: str, options: Document, dtype: DType) -> Step:
    if name in _COMPRESSORS:
        return _COMPRESSORS[name](options)
    if name == "blosc":
        return compressors.Blosc(options, 1 if dtype.hasobject else dtype.itemsize)
    if name == "crc32c" and options.get("location") != "start":
        return compressors.Crc32c()
    if name == "shuffle" and options.get("elementsize") == 0:  # netCDF's word for "as the type"
        options = options | {"elementsize": dtype.itemsize}
    if name in (*CHECKSUMS, "shuffle"):
        return Numcodec(name, options, _BYTE)
    raise MetadataError(f"codec {name!r:.80} is not supported")


def listed_in_v2(document: Document) -> Listed:
    """The filters and the compressor, by name and settings, in the order of encoding."""

    def as_in_v3(codec: object) -> Document:
        # netCDF's library has written numbers as text.
        settings = {
            name: int(value) if re.fullmatch(r"'-?[0-9]{1,18}'", repr(value)) else value
            for name, value in expect(codec, dict, "a codec").items()
        }
        return {"name": settings.pop("id", None), "configuration": settings}

    codecs = [*expect(document.get("filters") or [], list, "filters"), document.get("compressor")]
    return _listed([as_in_v3(codec) for codec in codecs if codec is not None])


def from_v2(document: Document, chunks: Shape) -> ChunkCodec:
    listed = listed_in_v2(document)
    if document.get("order", "C") not in ("C", "F"):
        raise MetadataError(f"order must be 'C' or 'F', not {document['order']!r:.80}")
    axes = _transposition({"order": document.get("order", "C")}, len(chunks))
    if document.get("dtype") == "|O":
        name = listed.pop(0)[0] if listed else None
        if name not in _TEXT_SERIALIZERS:
            raise MetadataError(f"codec {name!r:.80} is not supported for objects")
        tail = [_bytes_step(*codec, _BYTE) for codec in listed]
        return TextCodec(chunks, axes, _TEXT_SERIALIZERS[name], tail)
    stored = dtype = dtypes.from_v2(document.get("dtype"))
    steps = []
    for name, options in listed:
        if name in VALUE_FILTERS:
            step, dtype = _value_step(name, options, dtype)
        else:
            step, dtype = _bytes_step(name, options, dtype), _BYTE
        steps.append(step)
    _check_growth(steps)
    return ChunkCodec(chunks, axes, stored, steps)
