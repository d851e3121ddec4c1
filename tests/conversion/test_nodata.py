"""What readers take as "no value" stays so in every level, and nothing else becomes it."""

import numpy as np
import pytest
import xarray
import zarr

import shardwise
from tests.conversion.helpers import (
    against,
    by_zarr,
    document,
    is_equal,
    multiscales,
    v2_array,
    v2_group,
)

pytestmark = pytest.mark.filterwarnings("ignore")

V2 = {"zarr_format": 2, "dimension_names": None}
DIMENSIONS = {"_ARRAY_DIMENSIONS": ["y", "x"]}


def heights(dtype, gap):
    """Each level has 15 where it is made from 10 and 20, and a gap in its first corner."""
    values = np.tile(np.array([10, 20], dtype), (8, 4))
    values[1, 0] = gap
    return values


def assert_gap_spreads(path, gap, levels="123"):
    for name in levels:
        expected = np.full_like(found := by_zarr(path / name), 15)
        expected[0, 0] = gap
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("dtype", "gap", "attributes", "options"),
    [
        ("i2", -99, {"missing_value": [-98, -99], "_FillValue": -97}, {}),
        ("f4", 1e20, {"missing_value": 1e20}, {}),
        ("f8", -9999, {"_FillValue": "AAAAAICHw8A="}, {"dimension_names": None}),
        ("i2", 500, {"valid_range": [0, 100]}, {}),
        ("f4", -1, {"valid_min": 0}, {}),
        ("u1", 255, {"nodata": 255.0}, {}),
        ("i4", -1, {"GDAL_NODATA": "-1.0"}, {}),
        ("i2", -99, {"_CRS": {"url": "EPSG:4326"}}, {"fill_value": -99}),
        ("f4", 9.96921e36, {}, {"fill_value": 9.96921e36}),
        ("u2", 0, DIMENSIONS, V2 | {"fill_value": 0}),
        ("i2", -99, DIMENSIONS, V2 | {"fill_value": -99}),
        ("i2", -99, {"_FillValue": -99}, V2 | {"fill_value": 0}),
    ],
)
@pytest.mark.parametrize("write_v2", [False, True])
def test_a_gap_is_never_blended(src, dst, tmp_path, dtype, gap, attributes, options, write_v2):
    options = {"dimension_names": ["y", "x"], "chunks": (4, 4)} | options
    zarr.create_array(src, data=heights(dtype, gap), attributes=attributes, **options)
    shardwise.convert(src, first := tmp_path / "first", levels=2, write_v2=write_v2)
    shardwise.convert(first, dst, levels=4, verify=True)
    assert_gap_spreads(dst, gap)
    assert document(dst / "3")["attributes"] == document(dst / "0")["attributes"]
    assert is_equal(first, src) and is_equal(dst, src) and is_equal(dst, first)


def test_xarray_masks_in_each_level_what_it_masks_in_a_v2_image(src, dst):
    v2_group(src, multiscales("yx", 1))
    v2_array(src / "0", heights("i2", -99), (4, 4), fill_value=-99, attributes=DIMENSIONS)
    shardwise.convert(src, dst, levels=2)
    for level, other in "01", "10":
        read = xarray.open_zarr(dst, drop_variables=other, consolidated=False)[level]
        assert read.isnull().sum() == 1


def test_an_images_background_is_a_value(src, dst):
    v2_group(src, multiscales("yx", 1))
    v2_array(src / "0", heights("u1", 0), (4, 4), fill_value=0, attributes=DIMENSIONS)
    shardwise.convert(src, dst, levels=2)
    assert by_zarr(dst / "1")[0, 0] == 12


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_a_mean_does_not_become_a_gap_by_chance(src, dst, dtype):
    zarr.create_array(src, data=np.array([[-5, 5], [5, -5]], dtype), attributes={"_FillValue": 0})
    shardwise.convert(src, dst, levels=2)
    assert 0 < abs(by_zarr(dst / "1").item()) <= 1


def test_unsigned_values_in_a_signed_type(src, dst):
    values = np.array([[100, 200, 255, 1]] * 2, "u1").view("i1")
    zarr.create_array(src, data=values, attributes={"_Unsigned": "true", "_FillValue": -1})
    shardwise.convert(src, dst, levels=2)
    assert by_zarr(dst / "1").view("u1").tolist() == [[150, 255]]


def test_flags_are_classes(src, dst):
    values = np.array([[1, 9], [9, 9]], "u1")
    zarr.create_array(src, data=values, attributes={"flag_values": [1, 9]})
    shardwise.convert(src, dst, levels=2)
    assert by_zarr(dst / "1") == 9


def test_a_wrong_level_is_found(src, dst):
    zarr.create_array(src, data=heights("i2", -99), attributes={"missing_value": -99})
    shardwise.convert(src, dst, levels=3)
    (level := zarr.open_array(dst / "2"))[0, 0] = -12
    del level.attrs["missing_value"]
    assert against(dst, src) == [
        "COPY/2: attribute 'missing_value' is missing, but -99 in the level before",
        "COPY/2: values differ, such as at [0, 0]: -12, but -99 by the level before",
    ]
