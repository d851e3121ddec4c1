"""Clients that know only HTTP find a group's members, consolidated or not."""

import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr

from shardwise.service.datasets.folders import MOST_CONSOLIDATED, MOST_NAMES

pytestmark = pytest.mark.filterwarnings("ignore:Failed to open Zarr store with consolidated")
DATASET = xr.Dataset(
    {"sea temp": (("time", "x"), np.arange(6.0).reshape(2, 3)), "rain": ("x", [1, 2, 3])},
    {"time": [10, 20]},
)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("mount", ["disk", "s3"])
@pytest.mark.parametrize("route", ["raw", "flat"])
def test_xarray_opens_a_group_that_is_not_consolidated(place, route, mount, zarr_format):
    DATASET.to_zarr(place.folder, consolidated=False, zarr_format=zarr_format)
    place.upload()
    url = place.service.url + place.path(route, mount)
    for address in url, url.removesuffix("/"):
        opened = xr.open_zarr(address, consolidated=True if route == "flat" else None)
        xr.testing.assert_identical(opened.load(), DATASET)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_nested_groups_are_consolidated_as_they_are_now(place, zarr_format):
    group = zarr.create_group(place.folder, zarr_format=zarr_format)
    url = place.service.url + place.path("flat", "s3")
    for name in "A/1/0", "B/2":
        group.create_array(name, data=np.arange(4))
        place.upload()
        opened = zarr.open_consolidated(url, mode="r")
        assert dict(opened.members(max_depth=None)).keys() == dict(group.members(None)).keys()
        assert opened[name][:].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("mount", ["disk", "s3"])
def test_names_stay_text_in_a_listing(place, mount):
    for key in "a b/o", "<img src=x>", "é", "javascript:x":
        place.put(key, b"data")
    page = place.get("raw", mount)
    assert b"<img" not in page.body
    assert b'href="javascript' not in page.body
    url = place.service.url + place.path("raw", mount)
    assert {f"{url}a b/", f"{url}é"} < {*fsspec.filesystem("http").ls(url, detail=False)}
    assert place.get("raw", mount, "absent/").status == 404


def test_an_absent_chunk_costs_no_listing(place):
    place.array()
    for key in "c/7/7", "7.7", "7/7", "7", "zarr.json/.zarray":
        assert place.get("raw", "s3", key).status == 404
    assert not [r for r in place.upstream.take_log() if place.name in r.query.get("prefix", "")]


@pytest.mark.parametrize("mount", ["disk", "s3"])
@pytest.mark.parametrize("name", ["0.25", "2024/01/15"])
def test_a_group_may_have_a_name_like_a_chunks(place, mount, name):
    DATASET.to_zarr(place.folder, group=name, consolidated=False)
    place.upload()
    opened = xr.open_zarr(place.service.url + place.path("raw", mount), group=name)
    xr.testing.assert_identical(opened.load(), DATASET)


def test_past_the_limits(place):
    zarr.create_group(place.folder)
    for number in range(MOST_CONSOLIDATED + 1):
        place.put(f"{number}/zarr.json", (place.folder / "zarr.json").read_bytes())
    assert not place.get("flat", "disk", "zarr.json").json().get("consolidated_metadata")
    assert place.get("flat", "disk").body.count(b"<a ") == MOST_CONSOLIDATED + 2
    for number in range(MOST_NAMES):
        (place.folder / "0" / str(number)).touch()
    refused = place.get("raw", "disk", "0/")
    assert (refused.status, f"{MOST_NAMES:,}" in refused.json()["error"]) == (400, True)


def test_a_group_that_cannot_be_listed_is_not_shown_as_empty(place):
    zarr.create_group(place.folder).create_array("a", data=np.arange(4))
    place.upload()
    refused = place.get("raw", "web")
    assert (refused.status, "consolidate" in refused.json()["error"]) == (502, True)
