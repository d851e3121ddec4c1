"""Strings, bytes and times, exchanged with zarr-python."""

import numpy as np
import pytest
import zarr
from zarr.dtype import VariableLengthBytes

import shardwise

pytestmark = pytest.mark.filterwarnings("ignore:The data type", "ignore:Numcodecs codecs")

WORDS = ["a", "", "größer", "日本語", "two words"]
SAMPLES = {
    "text": np.array(WORDS, "T"),
    "fixed text": np.array(WORDS),
    "fixed bytes": np.array([word.encode() for word in WORDS]),
    "bytes": np.array([b"\0", b"", b"\xff\0", b"abc", b"d"], object),
    "datetime": np.array(["2024-02-29T12:00", "NaT", "1901", "1970", "2200"], "M8[ns]"),
    "scaled datetime": np.arange(5).astype("M8[10s]"),
    "timedelta": np.array([1, -2, "NaT", 0, 10**12], "m8[ms]"),
}
each_type = pytest.mark.parametrize("values", SAMPLES.values(), ids=SAMPLES)


def fill(array, values):
    """In two overlapping parts, and leaving the last chunk unwritten."""
    array[:3], array[1:5] = values[:3], values[1:]


def assert_both_read(path, values):
    ours, theirs = shardwise.open_array(path)[...], zarr.open_array(path)[...]
    np.testing.assert_array_equal(ours[:5], values, strict=True)
    np.testing.assert_array_equal(ours, theirs, strict=True)


@each_type
@pytest.mark.parametrize("shards", [None, (4,)])
def test_we_write(tmp_path, values, shards):
    dtype = bytes if values.dtype == object else values.dtype
    fill(shardwise.create_array(tmp_path, shape=8, dtype=dtype, chunks=2, shards=shards), values)
    assert_both_read(tmp_path, values)


@each_type
@pytest.mark.parametrize("layout", [{}, {"shards": (4,)}, {"zarr_format": 2}], ids=str)
def test_zarr_python_writes(tmp_path, values, layout):
    dtype = VariableLengthBytes() if values.dtype == object else values.dtype
    fill(zarr.create_array(tmp_path, shape=(8,), dtype=dtype, chunks=(2,), **layout), values)
    assert_both_read(tmp_path, values)


@pytest.mark.parametrize(
    ("role", "name", "settings"),
    [
        ("filters", "delta", {"dtype": "<f4"}),
        ("filters", "bitround", {"keepbits": 10}),
        ("filters", "quantize", {"digits": 1, "dtype": "<f4"}),
        ("filters", "fixedscaleoffset", {"offset": 1, "scale": 2, "dtype": "<f4", "astype": "<i2"}),
        ("compressors", "adler32", {}),
        ("compressors", "crc32", {}),
        ("compressors", "fletcher32", {}),
        ("compressors", "shuffle", {"elementsize": 4}),
    ],
)
def test_filters_and_checksums_in_both_directions(tmp_path, role, name, settings):
    values = np.arange(8, dtype="f4") / 2
    codec = {"name": f"numcodecs.{name}", "configuration": settings}
    zarr.create_array(tmp_path, data=values, chunks=(4,), **{role: [codec]})
    ours = shardwise.open_array(tmp_path, "r+")
    np.testing.assert_array_equal(ours[...], values)
    ours[2:7] = values[2:7] = 9.5
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], values)
