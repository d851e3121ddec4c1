import io
import json

import numpy as np
import pytest
import xarray as xr
import zarr
from PIL import Image

VALUES = np.random.default_rng(0).integers(0, 4096, (6, 20, 30), "u2")


def test_selections(place, mount):
    place.array(VALUES, chunks=(1, 8, 8), shards=(2, 16, 16))
    for text, wanted in {
        "": VALUES,
        "1:3,:,5": VALUES[1:3, :, 5],
        "%5B-1,+::-3,%20...%5D": VALUES[-1, ::-3],
        "[3,1],:,[0,29]": VALUES[[3, 1], :, [0, 29]],
        "1,2,3": VALUES[1, 2, 3],
        "4:2": VALUES[4:2],
    }.items():
        got = np.load(io.BytesIO(place.get("slice", mount, f"?select={text}").body))
        np.testing.assert_array_equal(got, wanted, strict=True)
        raw = place.get("slice", mount, f"?select={text}&format=raw")
        assert (raw.body, raw.headers["X-Dtype"]) == (wanted.astype("<u2").tobytes(), "<u2")
        assert raw.headers["X-Shape"] == ",".join(map(str, wanted.shape))
        assert place.get("slice", mount, f"?select={text}&format=JSON").json() == wanted.tolist()


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        (np.array([1.5, np.nan, -np.inf], "f2"), [1.5, "NaN", "-Infinity"]),
        (np.array([1 + 2j]), [[1, 2]]),
        (np.array([True, False]), [True, False]),
        (np.array([2**64 - 1], "u8"), [2**64 - 1]),
        (np.array(["é<", ""], "T"), ["é<", ""]),
        (np.array([b"ab"]), ["YWI="]),
        (np.array(["2020-01-02", "NaT"], "M8[s]"), ["2020-01-02T00:00:00", "NaT"]),
    ],
)
def test_json_is_strict(place, values, wanted):
    place.array(values)
    for query, expected in (("", wanted), ("&select=0", wanted[0])):
        got = place.get("slice", "disk", f"?format=json{query}")
        assert json.loads(got.body, parse_constant=pytest.fail) == expected
    assert place.get("slice", "disk").status == (400 if values.dtype.kind == "T" else 200)


@pytest.mark.parametrize(
    ("values", "query", "pixels"),
    [
        (np.array([[10, 20]], "u1"), "", [[10, 20]]),
        (np.array([[10, 20]], "u1"), "&range=auto", [[0, 255]]),
        (np.array([[[-5, 20, 999]]], "i2")[..., None], "&range=0,100", [[0], [51], [255]]),
        (np.array([[-1e308, 1e308], [np.nan, np.inf]]), "", [[0, 255], [0, 255]]),
        (np.full((1, 2), np.nan), "", [[0, 0]]),
        (np.array([[True, True]]), "", [[255, 255]]),
        (colour := VALUES[:, :, :3].astype("u1"), "", colour),
        (colour := VALUES[:, :, :4].astype("u1"), "", colour),
    ],
)
def test_png(place, values, query, pixels):
    place.array(values)
    got = place.get("slice", "disk", f"?format=png{query}")
    assert got.headers["Content-Type"] == "image/png"
    np.testing.assert_array_equal(Image.open(io.BytesIO(got.body)), pixels)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "_FillValue": -9999},
        {"dtype": "f4", "_FillValue": -999.9},
        {"dtype": "f8", "missing_value": 1e6, "_FillValue": None},
        {"dtype": "u1", "_FillValue": 255},
        {"dtype": "i1", "_FillValue": -1, "_Unsigned": "true"},
    ],
)
def test_png_leaves_out_what_xarray_masks(place, encoding, zarr_format):
    data = xr.Dataset({"v": (("y", "x"), [[np.nan, 100, 120, 200]])})
    data.to_zarr(place.folder, encoding={"v": encoding}, zarr_format=zarr_format)
    xr.testing.assert_equal(xr.open_zarr(place.folder), data)
    for contrast in "auto", "100,200":
        got = place.get("slice", "disk", f"v?format=png&range={contrast}")
        assert np.asarray(Image.open(io.BytesIO(got.body))).tolist() == [[0, 0, 51, 255]]


def test_bad_or_excessive_requests_are_refused_before_any_chunk_is_read(place):
    group = zarr.create_group(place.folder)
    group.create_array("a", shape=(2**40,) * 3, dtype="u1", chunks=(4, 4, 4), shards=(256,) * 3)
    group.create_array("fat", shape=(2**40,), dtype="u1", chunks=(2**28,))
    place.upload()
    for rest, reason in {
        "": "is a group",
        "a": "bytes; the limit",
        "a?select=:2000:4,:2000:4,0": "chunks; the limit",
        "a?select=:2000000:256,0,0": "stored objects; the limit",
        "fat?select=:2000000000:268435456": "bytes of decoding",
        "fat?select=:2000000&format=json": "limit of format=json",
        "a?select=:,0:0,0&format=json": "limit of format=json",
        "a?select=:,:,0:0": "past the limit",
        "a?select=" + "None," * 70 + "0,0,0": "axes",
        "a?select=print(1)": "cannot read",
        "a?select=::0": "step",
        "a?select=0,0,0,0": "too many indices",
        "a?select=9999999999999999999": "out of bounds",
        "a?select=[9999999999999999999,-1]": "indices",
        "a?select=[0,1],[0,1,2],0": "shape mismatch",
        "a?select=0,0,:9&format=png": "format=png needs",
        "a?select=0,:9,:9&format=png&range=5,nan": "range must",
        "a?select=0,0,0&format=tiff": "format must",
        "a?selection=0,0,0": "parameters",
        "a?select=0&select=1": "parameters",
    }.items():
        got = place.get("slice", "s3", rest)
        assert (got.status, reason in got.json()["error"]) == (400, True), (rest, got.body)
    assert not [request for request in place.requests() if "/c/" in request.key]
    assert place.get("slice", "s3", "b").status == 404
