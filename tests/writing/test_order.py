"""The order of a shard's chunks, byte for byte."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwise
from tests.writing.helpers import (
    ORDERS,
    counting,
    create,
    files,
    index_of,
    reopen,
    with_tensorstore,
)

GRIDS = [(5,), (3, 3), (4, 4), (2, 7), (6, 1, 3), (3, 5, 2), (2, 3, 2, 3)]


def z_code(place):
    rank = len(place)
    bits = itertools.product(range(8), range(rank))
    return sum((place[axis] >> bit & 1) << (bit * rank + axis) for bit, axis in bits)


KEYS = {"morton": z_code, "lexicographic": tuple, "colexicographic": lambda place: place[::-1]}


def check_bytes(folder, values, grid, order, at_start):
    """The shard is its chunks end to end, in that order, and its index."""
    shard = folder.joinpath("c", *"0" * len(grid)).read_bytes()
    chunks = {p: values[tuple(slice(2 * n, 2 * n + 2) for n in p)] for p in np.ndindex(grid)}
    index = index_of(shard, math.prod(grid), at_start)
    as_stored = sorted(
        (place for place in chunks if chunks[place].any()),
        key=KEYS.get(order, lambda place: index[np.ravel_multi_index(place, grid)]),
    )
    size = 16 * math.prod(grid) + 4
    body = shard[size:] if at_start else shard[:-size]
    assert body == b"".join(chunks[place].tobytes() for place in as_stored)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("grid", GRIDS, ids=str)
@pytest.mark.parametrize("mode", ["at once", "streamed", "index first"])
def test_whole_writes_and_rewrites_keep_the_order(request, tmp_path, order, grid, mode):
    if mode != "at once":
        request.getfixturevalue("streamed")
    rng, at_start = np.random.default_rng(len(grid)), mode == "index first"
    values = counting(shape := tuple(2 * n for n in grid))
    array = create(
        tmp_path,
        data=values,
        shape=shape,
        chunks=2,
        shards=shape,
        compressors=None,
        subchunk_write_order=order,
        index_location="start" if at_start else "end",
    )
    check_bytes(tmp_path, values, grid, order, at_start)
    for value in 0, -1, 0, -2:
        starts = rng.integers(0, shape)
        box = tuple(slice(start, start + 3) for start in starts)
        array[box] = values[box] = value
        check_bytes(tmp_path, values, grid, order, at_start)
    assert_array_equal(with_tensorstore(tmp_path), values)


def test_the_default_is_morton_with_axis_0_in_the_lowest_bit(tmp_path):
    names = np.add.outer([100, 110, 120], [0, 1, 2])
    shardwise.create_array(tmp_path, data=names, dtype="u1", chunks=1, compressors=None)
    stored = [f"{n - 100:02}" for n in (tmp_path / "c/0/0").read_bytes()[:9]]
    assert " ".join(stored) == "00 10 01 11 20 21 02 12 22"


@pytest.mark.parametrize(("first", "second"), [*itertools.permutations(ORDERS, 2)])
def test_a_rewrite_takes_the_order_of_its_own_array(tmp_path, first, second):
    values = counting((6, 10))
    layout = {"shape": (6, 10), "shards": (6, 10), "compressors": None}
    create(tmp_path, data=values, subchunk_write_order=first, **layout)
    reopen(tmp_path, subchunk_write_order=second)[0, 0] = values[0, 0] = -1
    check_bytes(tmp_path, values, (3, 5), second, False)


@pytest.mark.parametrize("order", ORDERS[:3])
def test_a_bucket_gets_the_same_bytes_as_a_disk(server, tmp_path, order):
    for place in tmp_path, server.s3():
        create(place, data=counting((7, 9)), shape=(7, 9), shards=6, subchunk_write_order=order)
    assert files(tmp_path) == {key[5:]: server.get(key) for key in server.objects}


def test_the_order_is_not_stored(tmp_path):
    for order in ORDERS:
        create(tmp_path / order, subchunk_write_order=order, write_empty_chunks=order == "morton")
    assert len(set(files(tmp_path).values())) == 1


def test_an_unknown_order_is_refused_on_opening_too(tmp_path):
    create(tmp_path)
    with pytest.raises(ValueError, match="colexicographic"):
        reopen(tmp_path, subchunk_write_order="hilbert")
