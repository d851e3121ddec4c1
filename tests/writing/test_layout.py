"""Automatic chunks and shards."""

import math
import uuid

import numpy as np
import pytest

import shardwise
from shardwise.format import layout


def automatic(shape, dtype="float32", **arguments):
    url = f"memory://{uuid.uuid4().hex}"
    array = shardwise.create_array(url, shape=shape, dtype=dtype, **arguments)
    return array.chunks, array.shards


@pytest.mark.parametrize("seed", range(2))
def test_sizes_are_within_a_factor_of_two_of_the_aim(seed):
    rng = np.random.default_rng(seed)
    for _ in range(2500):
        rank = rng.integers(1, 7)
        shape = tuple(int(n) for n in 2 ** rng.uniform(0, 6 + 40 / rank, rank))
        itemsize = int(rng.choice([1, 2, 4, 8, 16]))
        usual = rng.random() < 0.5
        aim = 2**20 if usual else int(2 ** rng.uniform(6, 26))
        per_shard = 1000 if usual else int(2 ** rng.uniform(0, 14))
        chunks = layout.auto_chunks(shape, itemsize, aim)
        shards = layout.auto_shards(shape, chunks, per_shard)
        case = shape, itemsize, aim, per_shard, chunks, shards
        assert all(1 <= c <= n and s % c == 0 for n, c, s in zip(shape, chunks, shards)), case
        assert all(s < n + c for n, c, s in zip(shape, chunks, shards)), case
        whole = math.prod(shape) * itemsize
        assert min(aim, whole) / 2 <= math.prod(chunks) * itemsize <= 2 * aim, case
        every = math.prod(-(-n // c) for n, c in zip(shape, chunks))
        count = math.prod(shards) // math.prod(chunks)
        assert min(per_shard, every) / 2 <= count <= 2 * per_shard, case
        if usual and whole > 16 << 30:
            assert 0.5e9 <= math.prod(shards) * itemsize <= 2e9, case


@pytest.mark.parametrize("shape", [(10**9, 3), (10**8, 50), (10**7, 500), (0, 20), (10**6, 1)])
def test_tables_are_cut_along_the_rows_only(shape):
    chunks, shards = automatic(shape)
    assert chunks[1] == shards[1] == shape[1]
    assert 2**19 <= math.prod(chunks) * 4 <= 2**21


@pytest.mark.parametrize(
    "shape", [(50_000, 50_000), (40_009, 90_001), (4000, 4000, 4000), (900, 2000, 3000)]
)
def test_images_and_volumes_get_even_tiles(shape):
    for box in automatic(shape):
        assert max(box) <= 2 * min(box)


def test_short_axes_stay_whole():
    chunks, _ = automatic((20_000, 20_000, 3), "uint8")
    assert chunks[2] == 3
    assert abs(chunks[0] - chunks[1]) <= 2


@pytest.mark.parametrize("shape", [(), (1,), (10,), (100, 100), (1, 1, 1), (3, 50, 70)])
def test_a_small_array_is_one_chunk(shape):
    assert automatic(shape) == (shape, shape)


@pytest.mark.parametrize("shape", [(0,), (0, 0), (0, 512, 512), (5, 0)])
def test_an_empty_array_is_laid_out_for_growth(shape):
    chunks, shards = automatic(shape)
    assert 2**19 <= math.prod(chunks) * 4 <= 2**21
    assert 500 <= math.prod(shards) / math.prod(chunks) <= 2000


@pytest.mark.parametrize("size", [4096, 4096.0, "4KiB", " 4 kib "])
def test_the_aims_are_adjustable(size):
    assert automatic((1000, 1000), chunk_bytes=size, chunks_per_shard=16) == ((32, 32), (128, 128))


def test_either_may_be_given_and_the_other_follows():
    assert automatic((10**4, 10**4), chunks=(10, 20), chunks_per_shard=100) == (
        (10, 20),
        (100, 200),
    )
    assert automatic((10**4, 10**4), shards=(4096, 4096)) == ((512, 512), (4096, 4096))
    assert automatic((10**4, 10**4), shards=None) == ((512, 512), None)
    assert automatic((5, 5), chunks=(8, 2)) == ((8, 2), (8, 6))


def test_an_item_larger_than_the_aim_is_a_chunk():
    assert automatic((100, 100), "complex128", chunk_bytes=4)[0] == (1, 1)


@pytest.mark.parametrize(
    ("shape", "given", "chunks", "shards"),
    [
        ((9, 7), {"chunks": (1, -1), "shards": None}, (1, 7), None),
        ((9, 0), {"chunks": -1, "shards": -1}, (9, 1), (9, 1)),
        ((9, 7), {"chunks": (2, 3), "shards": (4, -1)}, (2, 3), (4, 9)),
        ((8, 101), {"shards": (1, -1), "chunk_bytes": 10}, (1, 10), (1, 110)),
    ],
)
def test_minus_one_is_the_whole_axis(tmp_path, shape, given, chunks, shards):
    array = shardwise.create_array(tmp_path, shape=shape, dtype="u1", **given)
    assert (array.chunks, array.shards) == (chunks, shards)
