"""The parsed codec chain, and what the compressors hold on to and accept."""

import tracemalloc
import types
import zlib

import numpy as np
import pytest
import zstandard

from shardwise.format import chain, compressors
from tests.support.memory import traced

VALUES = np.random.default_rng(0).integers(0, 9, 50000, "u1").tobytes()


@pytest.mark.parametrize(
    "step",
    [
        *(compressors.Zstd({}), compressors.Blosc({}, 1), compressors.Lz4({}), compressors.Bz2({})),
        *(compressors.Lzma({}), compressors.Deflate({}, 31), compressors.Deflate({"level": 6}, 15)),
    ],
    ids=lambda step: type(step).__name__,
)
def test_a_result_holds_no_more_than_its_length(step):
    data = bytes(1 << 20)
    step.decode(step.encode(b"first use may import"), 100)
    with traced():
        encoded = step.encode(data)
        decoded = step.decode(encoded, 1 << 30)
        held = tracemalloc.get_traced_memory()[0]
    assert decoded == data
    assert held < len(encoded) + len(decoded) + 4096


@pytest.mark.parametrize("window", [15, 31])
def test_deflate_takes_members_and_padding_but_no_damage(window):
    step, whole = compressors.Deflate({}, window), zlib.compress(VALUES, 6, window)
    members = b"".join(zlib.compress(part, 6, window) for part in (VALUES[:99], VALUES[99:]))
    for sound in (whole, members, whole + bytes(3)):
        assert step.decode(memoryview(sound), len(VALUES)) == VALUES
    for damaged, cause in [
        (whole + whole, "more than"),
        (whole[:-1], "cut short"),
        (whole + b"x", "cut short"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "checksum"),
    ]:
        with pytest.raises(Exception, match=cause):
            step.decode(damaged, len(VALUES))


def transpose(*order):
    return {"name": "transpose", "configuration": {"order": list(order)}}


def shard(*codecs):
    settings = {"chunk_shape": [1, 1, 1], "codecs": list(codecs), "index_codecs": ["bytes"]}
    return {"name": "sharding_indexed", "configuration": settings}


def test_a_chain_is_followed_into_its_shards():
    inner = shard(transpose(1, 0, 2), "bytes", "numcodecs.zlib")
    parsed = chain.parse_v3([transpose(2, 0, 1), shard(inner), "crc32c"], 3)
    names = [codec.name for codec in parsed.leaves()]
    assert names == ["transpose", "transpose", "bytes", "zlib", "crc32c"]
    assert parsed.axes == np.empty((0, 1, 2)).transpose(2, 0, 1).transpose(1, 0, 2).shape
    assert parsed.shard_depth == 2
    assert [codec.stored for codec in parsed.of_chunks()] == [transpose(2, 0, 1), inner]


def test_a_v2_chain_is_its_filters_and_its_compressor():
    fields = {"filters": [{"id": "delta"}], "compressor": {"id": "zlib", "level": "4"}}
    parsed = chain.parse_v2(fields | {"order": "F"}, 3)
    found = [(codec.name, codec.settings) for codec in parsed.leaves()]
    assert found == [("delta", {}), ("zlib", {"level": 4})]
    assert (parsed.axes, parsed.shard_depth) == ((2, 1, 0), 0)


def test_zstd_needs_no_feature_that_only_some_builds_have(monkeypatch):
    """conda-forge's zstandard, built on the system's library, cannot compress many in one call."""
    real = zstandard.ZstdCompressor()
    monkeypatch.setattr(zstandard, "backend_features", {"buffer_types"})
    monkeypatch.setattr(
        compressors.Zstd, "_compressor", lambda _: types.SimpleNamespace(compress=real.compress)
    )
    frames = compressors.Zstd({}).encode_many([VALUES] * 4)
    assert [*map(zstandard.decompress, frames)] == [VALUES] * 4
