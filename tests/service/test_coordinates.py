"""`sel`, `decode` and `colormap` of /slice, against xarray and matplotlib."""

import io
import random
from urllib.parse import quote

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from PIL import Image

from tests.service.running import Running

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore::zarr.errors.UnstableSpecificationWarning"
)
PACKED = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}


def store(place, data, **how):
    """Returns the data set as xarray reads it back."""
    data.to_zarr(place.folder, mode="w", **how)
    return xr.open_zarr(place.folder, chunks=None)


def ask(place, name, query):
    return place.get("slice", "disk", f"{name}?{quote(query, safe='=&,:')}")


def values(place, name, query):
    got = ask(place, name, query)
    assert got.status == 200, got.body
    return np.load(io.BytesIO(got.body))


def climate(calendar="standard"):
    time = xr.date_range("2019-11-01", periods=900, freq="6h", calendar=calendar)
    places = {
        "lat": np.linspace(60, 40, 21, dtype="f4") + np.float32(0.1),
        "lon": np.arange(0, 20, 2),
    }
    heat = np.random.default_rng(0).normal(280, 9, (900, 21, 10))
    heat[:, ::3, ::2] = np.nan
    return xr.Dataset({"heat": (("time", "lat", "lon"), heat)}, places | {"time": time})


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "julian"])
def test_values_are_those_of_xarray(place, zarr_format, calendar):
    encoding = {"heat": PACKED, "time": {"units": "days since 1850-01-01", "dtype": "f8"}}
    heat = store(place, climate(calendar), zarr_format=zarr_format, encoding=encoding).heat
    dice = random.Random(0)

    def date():
        whole = f"2020-{dice.randint(1, 7):02}-{dice.randint(1, 28):02}T{dice.randrange(24):02}:30"
        return whole[: dice.choice([7, 10, 13, 16])]

    labels = {
        "time": date,
        "lat": lambda: dice.choice([round(dice.uniform(35, 65), 2), dice.randint(40, 60) + 0.6]),
        "lon": lambda: dice.randint(-3, 25),
    }
    for _ in range(40):
        expected, items = heat, []
        for name in dice.sample([*labels], dice.randint(1, 3)):
            ends = sorted([labels[name](), labels[name]()], reverse=name == "lat")
            if dice.random() < 0.5:
                label = ends[0]
                if (
                    name == "time"
                ):  # for cftime, xarray takes a whole period in place of the nearest
                    first = label + "2020-01-01T00:00"[len(label) :]
                    label = xr.date_range(first, periods=1, calendar=calendar)[0]
                expected = expected.sel({name: label}, method="nearest")
                items.append(f"{name}={ends[0]}")
            else:
                ends = [None if dice.random() < 0.2 else end for end in ends]
                expected = expected.sel({name: slice(*ends)})
                items.append(f"{name}=" + "..".join("" if it is None else str(it) for it in ends))
        got = values(place, "heat", f"sel={','.join(items)}&decode=cf")
        np.testing.assert_array_equal(got, expected.values, str(items), strict=True)


def test_ranges_in_either_order_beside_select_and_without_decoding(place):
    heat = store(place, climate(), encoding={"heat": PACKED}).heat
    stored = zarr.open_array(place.folder / "heat")
    for ends in "50.1..48.1", "48.1 .. 50.1":
        got = values(place, "heat", f"sel=lat={ends}&sel=lon=4&select=-1")
        np.testing.assert_array_equal(got, stored[-1, 10:13, 2], strict=True)
    got = values(place, "heat", "sel=time=2020-03-01 07:00 01:00&select=...,1::-1&decode=cf")
    np.testing.assert_array_equal(got, heat.sel(time="2020-03-01T06")[:, [1, 0]])
    assert values(place, "lat", "sel=lat=48") == np.float32(48.1)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("given", "encoding"),
    [
        (np.array([1.5, np.nan, 0], "f4"), {"_FillValue": -9999.0}),
        (np.array([1.5, np.nan, 0], "f4"), {"_FillValue": None, "missing_value": 1e20}),
        (np.array([1, np.nan, 3]), {"dtype": "u1", "_FillValue": 0}),
        (np.array([1, np.nan, 3]), {"dtype": "i4", "_FillValue": -1}),
        (np.array([1, np.nan, 200]), {"dtype": "i1", "_FillValue": -1, "_Unsigned": "true"}),
        (np.array([1.5, 2, 0]), {"dtype": "f4", "scale_factor": 0.1}),
        (np.array([2**60 + 1, 0, 3]), {}),
        (np.array([True, False]), {}),
        (np.array(["a", "bc"]), {}),
        (np.array(["2020-02-29T01", "NaT", "1900-01-01"], "M8[ns]"), {}),
        (np.array(["2020-02-29T00:00:00.000000001", "2020-03-01"], "M8[ns]"), {}),
        (np.array([90, "NaT", -30], "m8[m]").astype("m8[ns]"), {}),
        (np.array(2.5), PACKED | {"add_offset": 1.0}),
    ],
    ids=str,
)
def test_decoding_is_that_of_xarray(place, zarr_format, given, encoding):
    data = xr.Dataset({"v": (["x"][: given.ndim], given, {"valid_max": 1})})
    expected = store(place, data, zarr_format=zarr_format, encoding={"v": encoding}).v.values
    np.testing.assert_array_equal(values(place, "v", "decode=cf"), expected, strict=True)


def with_bounds(folder, calendar, own):
    """Stores `ends` with its `own` attributes, and returns its dates as xarray reads them."""
    group, days = zarr.create_group(folder), np.array([[0, 59], [59, 400], [400, 800]])
    time = {"units": "days since 2000-01-01", "calendar": calendar, "bounds": "ends"}
    group.create_array("time", data=days[:, 0], dimension_names=["time"], attributes=time)
    group.create_array("ends", data=days, dimension_names=["time", "two"], attributes=own)
    ends = xr.open_zarr(folder, consolidated=False).ends.values
    return [[str(date)[:10] for date in pair] for pair in ends]


def days_in(got):
    return [[str(date)[:10] for date in pair] for pair in got.json()]


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize("own", [{}, {"units": "days since 1990-01-01"}, {"calendar": "noleap"}])
def test_bounds_take_from_their_coordinate_what_they_do_not_say(place, calendar, own):
    expected = with_bounds(place.folder, calendar, own)
    assert days_in(ask(place, "ends", "decode=cf&format=json")) == expected


def test_durations_in_json_keep_their_unit(place):
    place.array(np.array([6], "m8[h]").astype("m8[ns]"))
    assert ask(place, "", "format=json").json() == ["21600000000000 nanoseconds"]


def test_dates_that_numpy_lacks_are_spelled_out(place):
    store(place, climate("360_day"))
    got = ask(place, "time", "sel=time=2020-02-30T12..2020-03-01T00&decode=cf&format=json").json()
    assert got == ["2020-02-30T12:00:00", "2020-02-30T18:00:00", "2020-03-01T00:00:00"]


def test_a_date_that_cannot_be_spelled_is_not_called_missing(place):
    attributes = {"units": "days since 0001-01-01", "calendar": "noleap", "_FillValue": -1}
    place.array(np.array([0, -1, 365 * 10_000, -400]), attributes=attributes)
    got = ask(place, "", "decode=cf&format=json&select=:3").json()
    assert got == ["0001-01-01T00:00:00", "NaT", "10001-01-01T00:00:00"]
    assert ask(place, "", "decode=cf").status == 400


def test_names_native_dates_and_coordinates_of_a_group_above(place):
    group, dates = zarr.create_group(place.folder), pd.date_range("2020", periods=3, unit="s")
    group.create_array("time", data=dates.values, dimension_names=["time"])
    group.create_array("g/site", data=np.array(["Köln", "a..b", "Oslo"]), dimension_names=["site"])
    group.create_array("g/v", data=np.arange(9).reshape(3, 3), dimension_names=["time", "site"])
    assert values(place, "g/v", "sel=time=2020-01-02T13,site=Köln") == 6
    assert values(place, "g/v", "sel=time=..2020-01-02,site=a..b").tolist() == [1, 4]
    assert values(place, "g/v", "sel=time=2020,site=Oslo..Köln").tolist() == [0, 1, 2]


def test_what_cannot_be_answered_says_why(place):
    data = climate().assign_coords(odd=[3, 1, 2, 2]).assign(v=(("odd", "bare"), np.eye(4)))
    store(place, data)
    for name, query, told in [
        ("heat", "sel=lat", "cannot read"),
        ("heat", "sel=depth=1", "the names are time, lat, lon"),
        ("heat", "sel=lat=1,lat=2", "twice"),
        ("heat", "sel=lat=48,1", "cannot read '1'"),
        ("heat", "sel=lat=nan", "no number"),
        ("heat", "sel=lat=1e99", "too large"),
        ("heat", "sel=lat=1...2", "two dots"),
        ("heat", "sel=time=2021-02-29", "no date"),
        ("heat", "sel=time=3..5", "use select"),
        ("heat", "sel=time=01/03/2020", "no date"),
        ("heat", "sel=time=2020-03&select=:,:,[1,0]", "no lists"),
        ("heat", "sel=lat=48&select=0,0", "both sel and select"),
        ("heat", "sel=lat=48&select=0,:,0,0", "too many"),
        ("heat", "decode=yes", "one of cf"),
        ("heat", "colormap=viridis", "format=png"),
        ("heat", "colormap=jet&format=png", "viridis"),
        ("heat", "colormap=gray&format=png&select=:9,:9,:3", "one value for each pixel"),
        ("time", "decode=cf&format=png&select=None", "real numbers"),
        ("v", "sel=bare=1", "no coordinates"),
        ("v", "sel=odd=2", "several times"),
        ("v", "sel=odd=2..3", "not sorted"),
    ]:
        got = ask(place, name, query)
        assert got.status == 400 and told in got.json()["error"], (query, got.body)


def test_a_link_to_an_array_does_not_open_its_coordinates(tmp_path):
    dates = with_bounds(tmp_path, "noleap", {})
    with Running(f"d={tmp_path}", env={"SHARDWISE_TOKEN": "sesame"}) as service:
        for shared, status in ("d/ends", 403), ("d", 200):
            prefix = service.get(f"/share/{shared}", Authorization="Bearer sesame").json()["prefix"]
            assert service.get(f"{prefix}/slice/d/ends?sel=time=2000-03").status == status
            assert days_in(service.get(f"{prefix}/slice/d/ends?decode=cf&format=json")) == dates


@pytest.mark.parametrize("name", ["viridis", "magma_r", "inferno", "plasma", "gray"])
def test_colours_are_those_of_matplotlib(place, name):
    plane = store(place, climate(), encoding={"heat": PACKED}).heat.sel(time="2020-01-01T00").values
    query = f"sel=time=2020&decode=cf&format=png&range=270,290&colormap={name}"
    got = np.asarray(Image.open(io.BytesIO(ask(place, "heat", query).body))).astype(int)
    steps = np.rint((plane - 270) / 20 * 255).clip(0, 255)
    expected = matplotlib.colormaps[name]((steps + 0.5) / 256, bytes=True)
    assert abs(got - expected).max() <= 3 and (got[np.isnan(plane)] == 0).all()
