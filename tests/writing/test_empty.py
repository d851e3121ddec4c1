"""Chunks of nothing but the fill value."""

import json

import numpy as np
import pytest
import zarr

import shardwise
from shardwise.format import empty
from shardwise.format.empty import all_fill
from tests.support.memory import peak_so_far, traced
from tests.writing.helpers import counting, create, files, reopen

NUMBERS = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
OTHERS = ["M8[s]", "m8[ms]", "S1", "S3", "S12", "U1", "U3", "U6"]
SHAPES = [(), (1,), (7,), (300,), (1, 300), (300, 1), (1, 1, 5, 40), (3, 70), (9, 5, 6)]
LAYOUTS = {
    "C": lambda shape, dtype: np.empty(shape, dtype),
    "F": lambda shape, dtype: np.empty(shape, dtype, "F"),
    "strided": lambda shape, dtype: np.empty([2 * n for n in shape], dtype)[
        (np.s_[::2],) * len(shape)
    ],
    "reversed": lambda shape, dtype: np.flip(np.empty(shape, dtype)),
}


def fills(dtype):
    """Each with a value that differs from it as little as may be."""
    found = [np.zeros((), dtype), np.ones((), dtype)]
    found += [np.array(n, dtype) for n in (np.nan, -0.0)] if dtype.kind in "fc" else []
    for at, fill in enumerate(found):
        other = bytearray(fill.tobytes())
        other[-1 + at % 2] ^= 0x80 if dtype.kind in "fc" else 1
        yield fill, np.frombuffer(other, dtype)[0:1]


def plainly(stack, fill):
    return [
        stack[n : n + 1].tobytes() == fill.tobytes() * stack[:1].size for n in range(len(stack))
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", NUMBERS + OTHERS)
def test_the_check_agrees_with_comparing_whole_buffers(monkeypatch, dtype, layout):
    monkeypatch.setattr(empty, "FIRST_BLOCK", 16)
    dtype = np.dtype(dtype)
    for shape in SHAPES:
        size = int(np.prod(shape))
        borders = {first * 2**n - d for first in (16, 30, 40, 70) for n in range(5) for d in (0, 1)}
        places = [n for n in borders | {0, 1, size // 2, size - 1} if n < size]
        # A chunk for each place, counted in C order and in F order; then one that is all fill.
        spots = [np.unravel_index(n, shape, order) for order in "CF" for n in places]
        for fill, other in fills(dtype):
            stack = LAYOUTS[layout]((len(spots) + 1, *shape), dtype)
            stack[...] = fill
            for row, spot in enumerate(spots):
                stack[([row], *spot)] = other
            expected = plainly(stack, fill)
            assert expected == [False] * len(spots) + [True]
            assert all_fill(stack, fill).tolist() == expected


@pytest.mark.parametrize(("dtype", "fill", "other"), [("T", "", "a"), ("O", b"x", b"")])
def test_the_check_on_strings_of_any_length(dtype, fill, other):
    stack = np.full((4, 3, 700), fill, dtype)
    stack[0, 0, 0] = stack[1, 1, 350] = stack[2, -1, -1] = other
    assert all_fill(stack, np.array(fill, dtype)).tolist() == [False, False, False, True]


def test_the_check_on_one_chunk_repeated():
    for last in 0, 1:
        stack = np.broadcast_to(np.array([0] * 2000 + [last]), (3, 2001))
        assert all_fill(stack, np.array(0)).tolist() == [not last] * 3


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1 << 22,), (1, 1 << 22), (1, 1, 2048, 2048), (2048, 2048)])
def test_the_check_stops_early_and_copies_nothing(layout, shape):
    """A comparison allocates a byte for each value that it looks at."""
    if layout == "strided":
        stack = np.zeros((1, *shape, 2), "f4")[..., 0]
    else:
        stack = LAYOUTS[layout]((1, *shape), "f4")
        stack[...] = 0
    stack[(0, *np.unravel_index(3000, shape, "F" if layout == "F" else "C"))] = 1
    with traced():
        assert not all_fill(stack, np.zeros((), "f4"))[0]
        assert peak_so_far() < 1 << 17


@pytest.mark.parametrize("shards", [(4, 4), None])
@pytest.mark.parametrize("fill", [0, 7, np.nan])
def test_chunks_and_shards_of_fill_are_not_stored(writable, shards, fill):
    # A bucket cannot delete on condition, as a chunk that overhangs the array would need.
    shape = (8, 8) if writable[1] and not shards else (7, 7)
    given = {"shape": shape, "dtype": "f4", "fill_value": fill, "shards": shards, "data": 1}
    is_minio = writable[0].startswith("s3:")  # which keeps emptied chunks beside other writers
    array = create(writable, single_writer=is_minio, **given)
    values = np.full(shape, fill, "f4")
    values[0, 3] = values[6, 6] = 1
    array[...] = values
    assert array.stored_chunks() == [(0, 1), (3, 3)]


def test_no_file_stands_for_a_shard_of_fill(tmp_path):
    array = create(tmp_path, data=counting((8, 8)))
    array[:, 4:] = 0
    assert [*files(tmp_path)] == ["c/0/0", "c/1/0", "zarr.json"]


@pytest.mark.parametrize("shards", [(4, 4), None])
def test_write_empty_chunks_stores_just_those_that_were_written(writable, shards):
    array = create(writable, shards=shards, write_empty_chunks=True)
    array[:4, :4] = 0
    reopen(writable, write_empty_chunks=True)[7, 7] = 0
    assert array.stored_chunks() == [(0, 0), (0, 1), (1, 0), (1, 1), (3, 3)]


def test_only_the_fill_values_own_nan_is_empty(tmp_path):
    bits = np.array([0x7FC00000, 0xFFC00000, 0x7FC00001], "u4")
    array = create(
        tmp_path, data=bits.view("f4"), shape=3, dtype="f4", chunks=1, shards=3, fill_value=np.nan
    )
    assert array.stored_chunks() == [(1,), (2,)]
    assert array[...].tobytes() == bits.tobytes()


def test_values_count_as_they_are_stored(tmp_path):
    array = create(tmp_path, dtype="uint8")
    array[...] = np.full((8, 8), 0.25)
    assert array.stored_chunks() == []


def test_an_empty_string_is_stored_where_readers_disagree_on_the_fill_value(tmp_path):
    zarr.create_array(tmp_path, shape=2, dtype=str, chunks=(1,), zarr_format=2)
    file = tmp_path / ".zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"fill_value": 0}))
    shardwise.open_array(tmp_path, "r+")[:] = ["", "a"]
    assert zarr.open_array(tmp_path)[:].tolist() == ["", "a"]
