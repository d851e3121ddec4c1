"""The registered `packbits` and `bitround`, and the spare bits of narrow types."""

import base64
from fractions import Fraction

import ml_dtypes
import numcodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwise
from shardwise.errors import CorruptDataError, MetadataError
from tests.trust.samples import BYTES, codec, files_of, in_memory, metadata_file, v2, v3


def document_of(values, codecs):
    fill = {"b": False, "c": [0, 0]}.get(values.dtype.kind, 0)
    return v3(codecs, values.shape, values.shape, data_type=values.dtype.name, fill_value=fill)


def read(files):
    return shardwise.open(in_memory(files).url)[...]


def packed(words, first, last):
    """With Python's integers, as the specification words it."""
    kept = last - first + 1
    number = sum((word >> first) % 2**kept << at * kept for at, word in enumerate(words))
    return number.to_bytes(-(-len(words) * kept // 8), "little")


@pytest.mark.parametrize(
    ("dtype", "numbers", "settings", "bits"),
    [
        (bool, [1, 0, 0, 1, 1, 1, 0, 1, 1], {}, (0, 0)),
        (ml_dtypes.int4, [-8, 7, -1], {}, (0, 3)),
        (ml_dtypes.uint2, [3, 0, 1, 2, 3], {"first_bit": None}, (0, 1)),
        (ml_dtypes.float6_e2m3fn, [1, -1.5, 7.5], {}, (0, 5)),
        ("u2", [4095, 1, 2048], {"last_bit": 11}, (0, 11)),
        ("i4", [-1024, 1020, -4], {"first_bit": 2, "last_bit": 10}, (2, 10)),
        ("i8", [-(2**63), 2**62 + 1], {}, (0, 63)),
        ("c8", [1 + 2j, -0.5j], {"start_bit": 20, "end_bit": 31}, (20, 31)),
    ],
)
@pytest.mark.parametrize("padding", ["none", "first_byte", "last_byte"])
def test_packbits_in_both_directions(dtype, numbers, settings, bits, padding):
    values = np.array(numbers).astype(dtype)
    words = values.view(f"u{values.real.itemsize}").tolist()
    body, spare = packed(words, *bits), bytes([-len(words) * (bits[1] - bits[0] + 1) % 8])
    chunk = {"none": body, "first_byte": spare + body, "last_byte": body + spare}[padding]
    document = document_of(values, [codec("packbits", padding_encoding=padding, **settings)])
    files = files_of(document, values)
    assert files["c/0"] == chunk
    assert read(files).tobytes() == values.tobytes()
    with pytest.raises(CorruptDataError, match="wrong size"):
        read(files | {"c/0": chunk[:-1]})


def test_packbits_of_a_large_chunk():
    values = np.random.default_rng(0).random(150_001) < 0.5
    files = files_of(document_of(values, ["packbits"]), values)
    assert files["c/0"] == np.packbits(values, bitorder="little").tobytes()
    assert_array_equal(read(files), values)


@pytest.mark.parametrize(
    "settings", [{"last_bit": 8}, {"first_bit": 3, "last_bit": 2}, {"padding_encoding": "x"}]
)
def test_packbits_with_impossible_settings(settings):
    with pytest.raises(MetadataError, match="packbits cannot have"):
        read(metadata_file(document_of(np.ones(2, "u1"), [codec("packbits", **settings)])))


def rounded(values, keep):
    return read(files_of(document_of(values, [codec("bitround", keepbits=keep), BYTES]), values))


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u8", "i8"])
@pytest.mark.parametrize("keep", [1, 3, 64])
def test_bitround_keeps_the_highest_bits_of_integers(dtype, keep):
    def nearest(number):
        step = 2 ** max(abs(number).bit_length() - keep, 0)
        near = round(Fraction(number, step)) * step
        return near if near <= limits.max else near - step

    limits = np.iinfo(dtype)
    numbers = [*range(max(limits.min, -128), 128), limits.min, limits.min + 1, limits.max]
    assert rounded(np.array(numbers, dtype), keep).tolist() == [*map(nearest, numbers)]


def test_bitround_of_floats():
    values = np.array([0.1, -12.3, 1234.5, 1.0625, 1.1875, np.inf, np.nan, -0.0], "f4")
    expected = numcodecs.BitRound(3).encode(values).view("f4")
    assert rounded(values, 3).tobytes() == expected.tobytes()
    assert rounded(values.view("c8"), 3).tobytes() == expected.tobytes()
    assert rounded(expected.astype(ml_dtypes.bfloat16) + 0, 3)[:5].tolist() == [*expected[:5]]
    assert rounded(values, 30).tobytes() == values.tobytes()
    assert np.isnan(rounded(np.array([0x7FFFFFFF], "u4").view("f4"), 3))


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float6_e3m2fn", "int4", "uint2"])
def test_the_spare_bits_of_a_narrow_type_are_ignored(name):
    values = np.array([1, 0, 1]).astype(name)
    chunk = (values.view("u1") | 0xC0).tobytes()
    in_v2 = v2(shape=[3], chunks=[3], dtype=name)
    assert read(metadata_file(in_v2) | {"0": chunk}).tobytes() == values.tobytes()
    in_v3 = document_of(values, ["bytes"])
    assert read(metadata_file(in_v3) | {"c/0": chunk}).tobytes() == values.tobytes()
    fill = base64.b64encode(bytes(3)).decode()
    record = v2(shape=[1], chunks=[1], dtype=[["a", name, [2]], ["b", "|u1"]], fill_value=fill)
    assert read(metadata_file(record) | {"0": chunk}).tobytes() == values[:2].tobytes() + chunk[2:]
