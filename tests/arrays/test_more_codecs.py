"""Codecs that change values or take them whole, against zarr-python and their own libraries."""

import base64
import inspect
import io
import itertools
import json
import sys

import h5py
import imagecodecs
import imagecodecs.numcodecs
import numcodecs
import numpy as np
import pytest
import tifffile
import zarr
from cast_value_rs import cast_array
from kerchunk.utils import refs_as_store
from numpy.testing import assert_allclose, assert_array_equal

import shardwise
from shardwise.errors import CorruptDataError, MetadataError, MissingExtraError
from shardwise.format.requantizing import CastValue
from tests.pipeline.helpers import OURS
from tests.trust.samples import in_memory, metadata_file, v2
from tests.writing.helpers import counting, create, reopen

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
imagecodecs.numcodecs.register_codecs(verbose=False)
REALS = counting((16, 16), "f4") / 4
PICTURE = (np.indices((16, 16, 3)).sum(0) * 5).astype("u1")
CODECS = {
    "pcodec": (REALS, {}, 0),
    "zfpy": (REALS, {"mode": 4, "tolerance": 0.01}, 0.02),
    "imagecodecs_jpeg": (PICTURE, {"level": 95}, 12),
    "imagecodecs_jpeg2k": (PICTURE.astype("u2") * 9, {"reversible": True}, 0),
    "imagecodecs_jpegxl": (PICTURE, {"lossless": True}, 0),
    "imagecodecs_lerc": (REALS, {}, 0),
    "imagecodecs_png": (PICTURE, {}, 0),
    "imagecodecs_webp": (PICTURE, {"lossless": True}, 0),
}


def written_by_zarr(folder, name, version=2):
    values, options, _ = CODECS[name]
    layout = {"chunks": (8, *values.shape[1:]), "zarr_format": version}
    if version == 2:
        layout["compressors"] = numcodecs.get_codec({"id": name} | options)
    else:
        if name.startswith("image"):
            pytest.importorskip("imagecodecs.zarr").register_codecs()
        spelled = name if name.startswith("image") else f"numcodecs.{name}"
        layout |= {
            "serializer": {"name": spelled, "configuration": options},
            "shards": values.shape,
        }
    return zarr.create_array(folder, data=values, **layout)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", CODECS)
def test_array_codecs_in_both_directions(tmp_path, name, version):
    theirs, (values, _, error) = written_by_zarr(tmp_path / "a", name, version), CODECS[name]
    assert_array_equal(reopen(tmp_path / "a")[...], theirs[...], strict=True)
    reopen(tmp_path / "a")[...] = values[::-1]
    assert_allclose(theirs[...].astype(float), values[::-1], atol=error)
    with zarr.config.set(OURS | {"codec_pipeline.strict": True}):
        through = zarr.open_array(tmp_path / "a")
    assert_array_equal(through[3:], theirs[3:])
    shardwise.convert(tmp_path / "a", tmp_path / "copy", verify=True)
    assert_array_equal(zarr.open_array(tmp_path / "copy")[...], theirs[...])


@pytest.mark.parametrize("name", CODECS)
def test_a_chunk_of_another_size_or_cut_short_is_damaged(tmp_path, name):
    theirs, values = written_by_zarr(tmp_path, name), CODECS[name][0]
    chunk, codec = tmp_path / ".".join("0" * values.ndim), theirs.compressors[0]
    bodies = [codec.encode(values), codec.encode(values[:2]), b"", b"no such stream"]
    for body in [*bodies, chunk.read_bytes()[:-20]]:
        chunk.write_bytes(body)
        with pytest.raises(CorruptDataError, match=chunk.name):
            reopen(tmp_path)[0]


def test_no_damaged_png_reaches_the_library_that_it_could_crash(tmp_path):
    written_by_zarr(tmp_path, "imagecodecs_png")
    good = (chunk := tmp_path / "0.0.0").read_bytes()
    for body in good[:-20], good[:50] + bytes([good[50] ^ 1]) + good[51:]:
        chunk.write_bytes(body)
        with pytest.raises(CorruptDataError, match="fails its checksum"):
            reopen(tmp_path)[0]


@pytest.mark.parametrize("mode", [{"mode": 4, "tolerance": 0}, {"mode": 2, "rate": 8}, {}])
def test_each_mode_of_zfp_even_where_a_chunk_ends_in_zero(tmp_path, mode):
    codec = numcodecs.get_codec({"id": "zfpy"} | mode)
    theirs = zarr.create_array(tmp_path, data=np.eye(16, k=1), compressors=codec, zarr_format=2)
    np.testing.assert_array_equal(reopen(tmp_path)[...], theirs[...])


def test_a_codec_that_we_lack_is_named_with_its_extra(tmp_path, monkeypatch):
    written_by_zarr(tmp_path / "a", "zfpy")
    monkeypatch.setitem(sys.modules, "zfpy", None)
    with pytest.raises(MissingExtraError, match=r"zfpy.*shardwise\[codecs\]"):
        reopen(tmp_path / "a")
    create(tmp_path / "b", shards=None)
    document = json.loads((file := tmp_path / "b/zarr.json").read_text())
    file.write_text(json.dumps(document | {"codecs": ["numcodecs.pickle"]}))
    with pytest.raises(MetadataError, match="'pickle' is not supported"):
        reopen(tmp_path / "b")


@pytest.mark.skipif(not hasattr(zarr.codecs, "CastValue"), reason="needs a newer zarr")
@pytest.mark.parametrize("shards", [None, (16, 16)])
def test_reflectances_stored_as_integers(tmp_path, shards):
    nothing = {"encode": [["NaN", 0]], "decode": [[0, "NaN"]]}
    filters = [
        {"name": "scale_offset", "configuration": {"offset": -0.1, "scale": 1000}},
        {"name": "cast_value", "configuration": {"data_type": "uint16", "scalar_map": nothing}},
    ]
    layout = {"shape": (16, 16), "chunks": (4, 4), "shards": shards, "fill_value": np.nan}
    theirs, again = (
        zarr.create_array(tmp_path / name, dtype="f4", filters=filters, **layout) for name in "ab"
    )
    theirs[:9] = reopen(tmp_path / "b")[:9] = REALS[:9] / 7
    assert_array_equal(reopen(tmp_path / "a")[...], theirs[...], strict=True)
    assert_array_equal(again[...], theirs[...])
    with pytest.raises(MetadataError, match=r"cast_value cannot store.*out of range for uint16"):
        reopen(tmp_path / "b")[0, 0] = 1000
    assert_array_equal(again[...], theirs[...])


@pytest.mark.skipif(not hasattr(zarr.codecs, "ScaleOffset"), reason="needs a newer zarr")
@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u8"])
def test_scaled_integers_never_wrap(tmp_path, dtype):
    scaling = {"name": "scale_offset", "configuration": {"offset": 1, "scale": 3}}
    theirs = zarr.create_array(tmp_path, shape=(2,), dtype=dtype, filters=[scaling], fill_value=1)
    most = np.iinfo(dtype).max // 3 + 1
    (ours := reopen(tmp_path))[:] = np.array([5, most], dtype)
    assert theirs[:].tolist() == ours[:].tolist() == [5, most]
    with pytest.raises(MetadataError, match="out of range"):
        ours[0] = most + 1


@pytest.mark.parametrize("beyond", [None, "clamp", "wrap"])
@pytest.mark.parametrize(
    "rounding",
    ["nearest-even", "nearest-away", "towards-zero", "towards-positive", "towards-negative"],
)
def test_casts_are_those_of_zarrs_library(rounding, beyond):
    numbers = [0, 0.5, 1.5, 2.5, 0.1, 127.5, 255.5, 2049, 2051, 2**24 + 1, 2**53 + 1, 1e30, np.nan]
    numbers += [-it for it in numbers]
    types = ["int8", "uint8", "int64", "uint64", "float16", "float32", "float64"]
    for source, target, number in itertools.product(types, types, numbers):
        is_whole = source[0] != "f"
        if (beyond == "wrap" and target[0] == "f") or (is_whole and not isinstance(number, int)):
            continue
        with np.errstate(all="ignore"):
            value = np.array([number]).astype(source)
        options = {"data_type": target, "rounding": rounding, "out_of_range": beyond}
        codec = CastValue(options, value.dtype)
        try:
            expected = cast_array(
                value, target_dtype=target, rounding_mode=rounding, out_of_range_mode=beyond
            )
        except ValueError:
            with pytest.raises(MetadataError):
                codec.encode(value.tobytes())
        else:
            found = np.frombuffer(codec.encode(value.tobytes()), target)
            assert_array_equal(found, expected, f"{value!r} to {target}")


def holding(chunk, values, **fields):
    """A Zarr v2 array of one chunk."""
    layout = {"shape": [*values.shape], "chunks": [*values.shape], "dtype": values.dtype.str}
    chunks = {".".join("0" * values.ndim): chunk}
    return shardwise.open(in_memory(metadata_file(v2(**layout | fields)) | chunks).url)


def check_cuts(stream, values, compressor, cuts):
    """A cut may go unnoticed only where it takes nothing but padding."""
    assert_array_equal(holding(stream, values, compressor=compressor)[...], values)
    for cut in cuts:
        try:
            found = holding(stream[:cut], values, compressor=compressor)[...]
        except CorruptDataError:
            continue
        assert_array_equal(found, values, f"cut at {cut}")


@pytest.mark.parametrize("mode", [{}, {"mode": 4, "tolerance": 0.01}, {"mode": 2, "rate": 8}])
def test_zfp_cut_in_its_header_or_its_last_block(mode):
    codec = numcodecs.get_codec({"id": "zfpy"} | mode)
    stream = codec.encode(np.random.default_rng(0).normal(100, 10, (8, 8)))
    check_cuts(stream, codec.decode(stream), codec.get_config(), range(-24, 24))


def test_a_jpeg_tile_that_shares_its_header_and_has_no_end_mark():
    whole = imagecodecs.jpeg_encode(PICTURE)
    body = whole.index(b"\xff\xda") + 14
    compressor = {"id": "imagecodecs_jpeg", "header": base64.b64encode(whole[:body]).decode()}
    check_cuts(whole[body:-2], imagecodecs.jpeg_decode(whole), compressor, range(-16, 4))


@pytest.mark.parametrize("name", ["lzw", "packbits"])
def test_the_compressors_of_tiff_cut_short_or_too_long(name):
    compressor = {"id": f"imagecodecs_{name}"}
    encode = getattr(imagecodecs, f"{name}_encode")
    check_cuts(encode(PICTURE.tobytes()), PICTURE, compressor, range(-8, 4))
    with pytest.raises(CorruptDataError):
        holding(encode(PICTURE.tobytes() * 2), PICTURE, compressor=compressor)[...]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("compression", "predictor", "values", "byteorder"),
    [
        ("lzw", False, PICTURE, "<"),
        ("lzw", True, PICTURE.astype("u2") * 200, ">"),
        ("lzw", True, REALS, ">"),
        ("zlib", True, REALS, "<"),
        ("zstd", True, counting((16, 16), "i2"), "<"),
        ("lzma", False, REALS, "<"),
        ("packbits", False, PICTURE, "<"),
    ],
    ids=range(7),
)
def test_references_to_a_compressed_tiff(
    tmp_path, compression, predictor, values, byteorder, version
):
    options = {"compression": compression, "predictor": predictor, "byteorder": byteorder}
    tifffile.imwrite(tmp_path / "a.tif", values, rowsperstrip=8, **options)
    with tifffile.imread(tmp_path / "a.tif", aszarr=True) as tiff:
        if version == 3 and "zarr_format" not in inspect.signature(tiff.write_fsspec).parameters:
            pytest.skip("needs a newer tifffile")
        how = {"zarr_format": 3} if version == 3 else {}
        tiff.write_fsspec(text := io.StringIO(), str(tmp_path), **how)
    store = refs_as_store(json.loads(text.getvalue()), remote_protocol="file")
    assert_array_equal(shardwise.open(store)[...], values, strict=True)
    if compression == "lzw":
        shardwise.convert(store, tmp_path / "copy")
        copy = zarr.open_array(tmp_path / "copy")
        assert copy.compressors
        assert_array_equal(copy[...], values)


@pytest.mark.parametrize("predictor", ["delta", "floatpred"])
def test_a_predictor_is_written_as_its_library_reads_it(tmp_path, predictor):
    settings = {"id": f"imagecodecs_{predictor}", "shape": (8, 16), "dtype": "<f4"}
    codecs = {"filters": [numcodecs.get_codec(settings)], "zarr_format": 2}
    codecs["compressors"] = imagecodecs.numcodecs.Lzw()
    theirs = zarr.create_array(tmp_path, shape=(16, 16), dtype="f4", chunks=(8, 16), **codecs)
    reopen(tmp_path)[...] = REALS
    assert_array_equal(theirs[...], REALS)


@pytest.mark.parametrize("size", [0, 8])
def test_a_checksum_before_the_shuffle_as_netcdf_orders_them(size):
    values, filters = counting((5,), "f8") / 7, h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    filters.set_chunk((5,))
    filters.set_fletcher32()
    filters.set_shuffle()
    with h5py.File(io.BytesIO(), "w") as file:
        stored = file.create_dataset("v", data=values, dcpl=filters)
        _, chunk = stored.id.read_direct_chunk((0,))
    assert len(chunk) == 44
    listed = [{"id": "fletcher32"}, {"id": "shuffle", "elementsize": size}]
    assert_array_equal(holding(chunk, values, filters=listed)[...], values)


@pytest.mark.parametrize(
    ("name", "short", "spelled_out", "other"),
    [
        ("scale_offset", {"scale": 2}, {"offset": 0, "scale": 2.0}, {"scale": 4}),
        (
            "cast_value",
            {"data_type": "int16"},
            {"rounding": "nearest-even", "data_type": "int16"},
            {"data_type": "int16", "scalar_map": {"decode": [[1, 2]]}},
        ),
        ("numcodecs.zfpy", {}, {"mode": 4, "tolerance": -1}, {"mode": 4, "tolerance": 1}),
        ("numcodecs.lzma", {}, {"format": 1, "preset": 3}, {"format": 2}),
    ],
)
def test_a_codec_that_is_only_spelled_anew_is_no_replacement(
    tmp_path, name, short, spelled_out, other
):
    """zarr-python adds or drops the default settings whenever it stores attributes."""
    create(tmp_path, shape=4, dtype="f4", chunks=4, shards=None)
    document = json.loads((tmp_path / "zarr.json").read_text())

    def store(settings):
        codec, plain = {"name": name, "configuration": settings}, document["codecs"][0]
        codecs = {"numcodecs.zfpy": [codec], "numcodecs.lzma": [plain, codec]}.get(name)
        (tmp_path / "new").write_text(json.dumps(document | {"codecs": codecs or [codec, plain]}))
        (tmp_path / "new").replace(tmp_path / "zarr.json")

    store(short)
    (array := reopen(tmp_path))[...] = 1
    store(spelled_out)
    assert array[...].tolist() == [1] * 4
    store(other)
    with pytest.raises(MetadataError, match="was replaced"):
        array[...]
