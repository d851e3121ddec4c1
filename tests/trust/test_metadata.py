"""Metadata is data, and means what the specifications say."""

import json
import lzma
import pickle

import numcodecs
import numpy as np
import pytest
import zarr

import shardwise
from shardwise.errors import CorruptDataError, MetadataError
from tests.trust.samples import BYTES, VALUES, codec, files_of, metadata_file, sharded, v2, v3

REFUSED = [
    (v3(shape=["8", 8]), "shape must be whole numbers"),
    (v3(shape=[8]), "must have 1 axes"),
    (v3(objects=[0, 4]), "must be positive"),
    (v3(node_type="table"), "node_type"),
    (v3(attributes=[1]), "attributes must be an object"),
    (v3(dimension_names=["y"]), "dimension_names"),
    (v3(data_type="r12"), "'r12' is not supported"),
    (v3(fill_value=2**31), "fill value"),
    (v3(fill_value=0.5), "fill value"),
    (v3(fill_value="NaN"), "fill value"),
    (v3([]), "exactly one"),
    (v3([BYTES, BYTES]), "exactly one"),
    (v3(["zstd", BYTES]), "'zstd' is not supported before"),
    (v3([BYTES, "jpeg"]), "'jpeg' is not supported"),
    (v3([BYTES, codec("gzip", level=10)]), "level"),
    (v3([codec("transpose", order=[0, 0]), BYTES]), "permutation"),
    (v3([sharded(chunks=(3, 2))]), "no whole number of chunks"),
    (v3([sharded(index=[BYTES, "gzip"])]), "fixed size"),
    (v3([sharded(location="middle")]), "index_location"),
    (v3(chunk_grid=codec("hexagonal")), "'hexagonal' is not supported"),
    (v3(chunk_key_encoding={"name": "x", "must_understand": False}), "'x' is not supported"),
    (v3(storage_transformers=[codec("offset")]), "'offset' is not supported"),
    (v3(offsets={"name": "offsets"}), "needs the extension 'offsets'"),
    (v3([codec("bytes", endian="little", bits=12)]), "setting 'bits'"),
    (v3(chunk_grid=codec("regular", chunk_shape=[4, 4], origin=[1, 1])), "setting 'origin'"),
    (v2(dtype=[["r", "|O"]]), "not supported"),
    (v2(dtype="<M8[0s]"), "not supported"),
    (v2(order="K"), "order"),
    (v2(compressor="zlib"), "must be an object"),
    (v2(dimension_separator="_"), "separator"),
    (v2(filters=[{"id": "shuffle", "elementsize": "four"}]), "elementsize"),
    (v2(filters=[{"id": "delta", "dtype": "|O"}]), "not supported"),
    (v2(filters=[{"id": "astype", "encode_dtype": "O", "decode_dtype": "i8"}]), "not supported"),
]


def test_bad_metadata_is_named(place):
    for document, cause in sorted(REFUSED, key=lambda pair: pair[0]["zarr_format"]):
        place.put(file := metadata_file(document))
        with pytest.raises(MetadataError, match=f"data/{min(file)}: .*{cause}"):
            place.open()
    for text in (b"", b"[]", b"null", b'{"zarr_format": 3', b"<html>", b"\xff\xfe\xfd"):
        place.put({"zarr.json": text})
        with pytest.raises(MetadataError, match=r"data/zarr.json: .*(JSON|must be an object)"):
            place.open()


def test_what_need_not_be_understood_is_ignored(disk):
    extra = {"name": "example.note", "must_understand": False}
    checksum = {"name": "crc32c", "must_understand": False}
    document = v3([BYTES, extra, checksum], storage_transformers=[extra], note=extra)
    disk.put(files_of(v3([BYTES, "crc32c"])) | metadata_file(document))
    assert (disk.open()[...] == VALUES).all()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["pickle", "msgpack2", "json2", "vlen-array", "categorize"])
def test_codecs_off_the_list_are_never_run(disk, tmp_path, name):
    payload = pickle.dumps(Touch(tmp_path / "ran"))
    for document in (
        v2(dtype="|O", filters=[{"id": name}]),
        v2(dtype="|O", filters=[{"id": "vlen-bytes"}], compressor={"id": name}),
        v2(compressor={"id": name}),
        v3([BYTES, f"numcodecs.{name}"]),
        v3([f"numcodecs.{name}", BYTES]),
        v3([sharded(index=[BYTES, f"numcodecs.{name}"])]),
    ):
        disk.put(metadata_file(document) | {"0.0": payload, "c/0/0": payload})
        with pytest.raises(MetadataError, match=f"'{name}' is not supported"):
            disk.open()[...]
    disk.put(metadata_file(v3([BYTES, codec("numcodecs.crc32", id=name)])))
    with pytest.raises(CorruptDataError):
        disk.open()[...]
    assert not (tmp_path / "ran").exists()


def test_lzma_gets_no_dictionary_of_any_size_it_asks_for(disk):
    greedy = bytearray(lzma.compress(bytes(64), lzma.FORMAT_ALONE))
    greedy[1:5] = b"\xff" * 4
    disk.put(metadata_file(v2(compressor={"id": "lzma", "format": 2})) | {"0.0": greedy})
    with pytest.raises(CorruptDataError, match="Memory usage limit"):
        disk.open()[0, 0]


FILTERS = [
    ("<i4", numcodecs.Delta("<i4", "<i2")),
    (">i4", numcodecs.Delta(">i4")),
    ("<f8", numcodecs.FixedScaleOffset(3, 10, "<f8", "<u2")),
    ("<f8", numcodecs.Quantize(1, "<f8")),
    ("<f4", numcodecs.BitRound(3)),
    ("<f8", numcodecs.AsType("<f4", "<f8")),
    ("|b1", numcodecs.PackBits()),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(("dtype", "chosen"), FILTERS, ids=str)
def test_filters_agree_with_zarr_python(tmp_path, dtype, chosen, version):
    values, settings = (VALUES % 7 * 7.31).astype(dtype), chosen.get_config()
    if version == 3:
        dtype, settings = dtype.replace(">", "<"), json.loads(json.dumps(settings))
        values = values.astype(dtype)  # zarr-python 3.4 garbles big-endian input to a filter
        if settings.get("dtype") == ">i4":
            settings |= {"dtype": "<i4", "astype": "<i4"}
        chosen = codec(f"numcodecs.{settings.pop('id')}", **settings)
    theirs = zarr.create_array(
        tmp_path, shape=(8, 8), chunks=(3, 5), dtype=dtype, filters=[chosen], zarr_format=version
    )
    theirs[...] = values
    ours, expected = shardwise.open_array(tmp_path, "r+"), theirs[...]
    np.testing.assert_array_equal(ours[...], expected)
    ours[...] = values[::-1]
    np.testing.assert_array_equal(theirs[...], expected[::-1])
    ours[1:7, 1:7] = values[1:7, 1:7]
    np.testing.assert_array_equal(theirs[1:7, 1:7], expected[1:7, 1:7])


def test_the_bytes_codec_sets_the_byte_order_whatever_a_filter_gave():
    narrow = codec("numcodecs.astype", encode_dtype=">i2", decode_dtype="<i4")
    assert files_of(v3([narrow, BYTES]))["c/0/0"] == VALUES[:4, :4].astype("<i2").tobytes()


def test_rounding_does_not_depend_on_the_byte_order(disk):
    for dtype in ("<f4", ">f4"):
        disk.put(files_of(v2(dtype=dtype, filters=[{"id": "bitround", "keepbits": 2}]), 1.3))
        assert (disk.open()[...] == 1.25).all()


@pytest.mark.parametrize(
    ("data_type", "fill", "stored"),
    [
        ("float32", "NaN", "7fc00000"),
        ("float32", "0x7fa00001", "7fa00001"),
        ("float16", "-Infinity", "fc00"),
        ("float16", 2049, "6800"),  # half to even
        ("float64", -0.0, "8000000000000000"),
        ("complex64", ["-Infinity", "NaN"], "ff8000007fc00000"),
        ("uint64", 2**64 - 1, "ffffffffffffffff"),
        ("bool", True, "01"),
    ],
)
def test_fill_values_bit_for_bit(disk, data_type, fill, stored):
    disk.put(metadata_file(v3(data_type=data_type, fill_value=fill)))
    assert disk.open()[:1, 0].byteswap().tobytes().hex() == stored
