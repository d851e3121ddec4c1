"""From a parsed codec chain to the objects that run them."""

from collections.abc import Callable

import numpy as np

from shardwise.errors import MetadataError
from shardwise.format import compressors, dtypes, limits
from shardwise.format.array_codecs import ARRAY_CODECS
from shardwise.format.bits import BitRound, PackBits
from shardwise.format.chain import Codec, CodecChain, ShardCodec
from shardwise.format.chunk import ChunkCodec, CodecSteps, TextCodec
from shardwise.format.compressors import CodecStep
from shardwise.format.documents import Document, optional
from shardwise.format.dtypes import Array, DType
from shardwise.format.filters import CHECKSUMS, VALUE_FILTERS, Numcodec, Rearrange, Shuffle
from shardwise.format.layout import Shape
from shardwise.format.nested import NestedShard
from shardwise.format.requantizing import REQUANTIZERS, Requantize
from shardwise.format.shard import Sharding
from shardwise.format.tiff import (
    DELTA,
    FLOATPRED,
    PREDICTORS,
    TIFF_COMPRESSORS,
    Predictor,
    TiffCompressor,
)

_BYTE = np.dtype(np.uint8)
_TEXT_SERIALIZERS = {"vlen-utf8": dtypes.TEXT, "vlen-bytes": dtypes.BYTES}
_SERIALIZERS = ("bytes", "endian", "sharding_indexed", FLOATPRED, *_TEXT_SERIALIZERS, *ARRAY_CODECS)
_COMPRESSORS: dict[str, Callable[[Document], CodecStep]] = {
    "bz2": compressors.Bz2,
    "gzip": lambda options: compressors.Deflate(options, window=31),
    "lz4": compressors.Lz4,
    "lzma": compressors.Lzma,
    "zlib": lambda options: compressors.Deflate(options, window=15),
    "zstd": compressors.Zstd,
}
_FILTERS = (*VALUE_FILTERS, *REQUANTIZERS)
_FOR_VALUES = {*_SERIALIZERS, *_FILTERS, DELTA, "transpose"}
_KNOWN = {*_FOR_VALUES, *_COMPRESSORS, *TIFF_COMPRESSORS, *CHECKSUMS, "blosc", "shuffle"}


def from_v3(chain: CodecChain, shape: Shape, fill: Array) -> tuple[ChunkCodec, Sharding | None]:
    """The codec of the smallest part that can be read alone, and the shard around it, if any."""
    return _build(chain, shape, chain.first_axes, fill, outermost=True)


def _build(
    chain: CodecChain, shape: Shape, axes: Shape, fill: Array, outermost: bool = False
) -> tuple[ChunkCodec, Sharding | None]:
    """Only the `outermost` shard is read in parts. Any other becomes one step of the chain."""
    listed = [codec for codec in chain.codecs if codec.name in _KNOWN or not optional(codec.stored)]
    names = [codec.name for codec in listed]
    places = [at for at, name in enumerate(names) if name in _SERIALIZERS]
    # The packbits of numcodecs is a filter. The registered one takes the place of bytes.
    places = places or [at for at, codec in enumerate(listed) if codec.label == "packbits"]
    if unknown := [name for name in names if name not in _KNOWN]:
        raise _unsupported(unknown[0])
    if len(places) != 1:
        raise MetadataError(
            f"codecs {names} must hold exactly one that turns values into bytes, such as bytes"
        )
    before, serializer, after = listed[: places[0]], listed[places[0]], listed[places[0] + 1 :]
    while before and (order := before[0].order) is not None:  # these only change a view
        axes, before = tuple(axes[axis] for axis in order), before[1:]
    dtype, stored_shape, name = fill.dtype, tuple(shape[axis] for axis in axes), serializer.name
    tail = [_bytes_step(codec, dtype) for codec in after]
    if serializer.shard and not before and outermost:
        return _shard(serializer.shard, shape, axes, fill, tail)
    if dtype.hasobject or name in _TEXT_SERIALIZERS:
        if before or dtype != _TEXT_SERIALIZERS.get(name, _BYTE) or not dtype.hasobject:
            raise MetadataError(f"codecs {names} do not suit {dtype}")
        return TextCodec(shape, axes, dtype, tail), None

    steps: list[CodecStep] = []
    for codec in before:
        if (order := codec.order) is not None:
            steps.append(Rearrange(stored_shape, order, fill.dtype, fill.dtype))
            stored_shape = tuple(stored_shape[axis] for axis in order)
        elif codec.name == DELTA:
            steps.append(Predictor(DELTA, codec.settings, stored_shape, fill.dtype))
        elif codec.name in _FILTERS:
            step, encoded = _value_step(codec, fill.dtype)
            steps.append(step)
            _check_growth(steps)
            fill = _filtered_fill(step, fill, encoded)
        else:
            raise MetadataError(f"codec {codec.name!r:.80} is not supported before {name}")
    if shard := serializer.shard:
        inner, sharding = _shard(shard, stored_shape, shard.chunks.first_axes, fill, [])
        steps.append(NestedShard(sharding, inner, fill))
    elif name in ARRAY_CODECS:
        steps.append(ARRAY_CODECS[name](name, serializer.settings, stored_shape, fill.dtype))
    elif name == FLOATPRED:
        steps.append(Predictor(name, serializer.settings, stored_shape, fill.dtype))
    elif name == "packbits":
        steps.append(PackBits(serializer.settings, fill.dtype))
    elif (endian := serializer.settings.get("endian") or "little") not in ("little", "big"):
        raise MetadataError(f"endian must be 'little' or 'big', not {endian!r:.80}")
    elif not steps:
        dtype = dtype.newbyteorder("<" if endian == "little" else ">")
    elif (stored := fill.dtype.newbyteorder("<" if endian == "little" else ">")) != fill.dtype:
        steps.append(Rearrange((-1,), (0,), fill.dtype, stored))
    return ChunkCodec(shape, axes, dtype, steps + tail), None


def _filtered_fill(step: CodecStep, fill: Array, encoded: DType) -> Array:
    """The fill value as the next codec sees it, in the type that this filter gives."""
    if not isinstance(step, Numcodec | Requantize):
        return fill
    with np.errstate(all="ignore"), compressors.unsuited(f"on {fill.dtype}"):
        return np.frombuffer(step.encode(fill.tobytes()), encoded)[-1:].reshape(())


def _check_growth(steps: list[CodecStep]) -> None:
    """Bound the memory: a row of filters could widen the same bytes again and again."""
    filters = [step for step in steps if isinstance(step, Numcodec | Requantize)]
    if CodecSteps(filters, 1 << 20).encoded_size >> 20 > limits.FILTER_GROWTH:
        raise MetadataError(
            f"filters enlarge a chunk past the limit of {limits.FILTER_GROWTH}-fold"
        )


def _shard(
    shard: ShardCodec, shape: Shape, axes: Shape, fill: Array, wrappers: list[CodecStep]
) -> tuple[ChunkCodec, Sharding]:
    chunks = tuple(shard.chunk_shape[axes.index(axis)] for axis in range(len(shape)))
    if any(outer % inner for outer, inner in zip(shape, chunks)):
        raise MetadataError(f"a shard of {shape} is no whole number of chunks of {chunks}")
    grid = tuple(outer // inner for outer, inner in zip(shape, chunks))
    Sharding.check_grid(grid)
    codec, _ = _build(shard.chunks, chunks, axes, fill)
    index_shape, no_fill = (*(grid[axis] for axis in axes), 2), np.zeros((), np.uint64)
    index_codec, _ = _build(shard.indexes, index_shape, shard.indexes.first_axes, no_fill)
    return codec, Sharding(grid, axes, codec, index_codec, shard.index_at_start, wrappers)


def _value_step(codec: Codec, dtype: DType) -> tuple[CodecStep, DType]:
    if codec.name == "bitround":
        return BitRound(codec.settings, dtype), dtype
    make = REQUANTIZERS.get(codec.name)
    step = make(codec.settings, dtype) if make else Numcodec(codec.name, codec.settings, dtype)
    return step, step.encoded


def _bytes_step(codec: Codec, dtype: DType) -> CodecStep:
    name, options = codec.name, codec.settings
    if name in _COMPRESSORS:
        return _COMPRESSORS[name](options)
    if name == "blosc":
        return compressors.Blosc(options, 1 if dtype.hasobject else dtype.itemsize)
    if name == "crc32c" and options.get("location") != "start":
        return compressors.Crc32c()
    if name == "shuffle":
        return Shuffle(options, dtype.itemsize)
    if name in CHECKSUMS:
        return Numcodec(name, options, _BYTE)
    if name in TIFF_COMPRESSORS:
        return TiffCompressor(name)
    if name in _FOR_VALUES:
        raise MetadataError(f"codec {name!r} works on values, so it cannot serve as a compressor")
    raise _unsupported(name)


def _unsupported(name: str | None, where: str = "") -> MetadataError:
    return MetadataError(
        f"codec {name!r:.80} is not supported{where}; copy the array to other codecs with a "
        "library that has it, such as zarr-python"
    )


def from_v2(chain: CodecChain, chunks: Shape, data_type: object) -> ChunkCodec:
    if data_type == "|O":
        name = chain.codecs[0].name if chain.codecs else None
        if name not in _TEXT_SERIALIZERS:
            raise _unsupported(name, " for objects")
        tail = [_bytes_step(codec, _BYTE) for codec in chain.codecs[1:]]
        return TextCodec(chunks, chain.first_axes, _TEXT_SERIALIZERS[name], tail)
    stored = dtype = values = dtypes.from_v2(data_type)
    steps, shape = [], tuple(chunks[axis] for axis in chain.first_axes)
    for codec in chain.codecs:
        if codec.name in VALUE_FILTERS:
            step, dtype = _value_step(codec, dtype)
            values = dtype
        elif codec.name in PREDICTORS:
            step = Predictor(codec.name, codec.settings, shape, dtype)
        elif make := ARRAY_CODECS.get(codec.name):
            step, dtype = make(codec.name, codec.settings, shape, dtype), _BYTE
        else:
            step, dtype = _bytes_step(codec, values if codec.name == "shuffle" else dtype), _BYTE
        steps.append(step)
    _check_growth(steps)
    return ChunkCodec(chunks, chain.first_axes, stored, steps)
