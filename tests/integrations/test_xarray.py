"""The backend against xarray's own for Zarr, on data sets that xarray wrote."""

import pickle
import shutil

import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import shardwise
from tests.support.tuning import tune
from tests.support.versions import OLD_XARRAY

pytestmark = [
    pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type"),
    pytest.mark.filterwarnings("ignore:Failed to open Zarr store with consolidated"),
]


def weather():
    days = pd.date_range("2024-02-27", periods=6)
    heat = np.arange(6 * 4 * 5).reshape(6, 4, 5) / 4
    heat[1, 2] = np.nan
    dataset = xr.Dataset(
        {
            "heat": (("time", "y", "x"), heat, {"units": "K", "range": [0, 30]}),
            "packed": (("time", "y", "x"), heat),
            "wet": (("y", "x"), heat[0] > 2),
            "wave": ("x", np.arange(5) * 1j),
            "wait": ("time", np.arange(6).astype("m8[h]").astype("m8[ns]")),
            "name": ("y", np.array(["a", "", "größer", "d"], object)),
            "code": ("y", np.array([b"ab", b"c", b"", b"def"])),
            "short": ("y", np.array(["ab", "ü", "", "def"])),
            "time_bounds": (("time", "side"), np.stack([days, days + pd.Timedelta("1D")], 1)),
            "crs": ((), 4326),
        },
        {"time": days, "y": [*"pqrs"], "x": np.arange(5.0), "height": (("y", "x"), heat[2])},
        {"title": "weather", "nested": {"a": [1, None]}},
    )
    dataset.time.attrs["bounds"] = "time_bounds"
    dataset.time.encoding["units"] = "days since 2024-01-01"
    dataset.time_bounds.encoding["chunks"] = (6, 2)
    dataset.heat.encoding["chunks"] = (1, 2, 5)
    dataset.packed.encoding = {"dtype": "i2", "scale_factor": 0.25, "_FillValue": -99}
    return dataset


@pytest.fixture(scope="module", params=[2, 3])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def folder(version, tmp_path_factory):
    root, path = weather(), tmp_path_factory.mktemp("xarray") / "weather.zarr"
    if version == 3:
        root.heat.encoding["shards"] = (3, 4, 5)
    coarse = xr.Dataset({"mean": (("time", "z"), np.ones((6, 2)))}, {"z": [10, 20]})
    tree = xr.DataTree.from_dict({"/": root, "/a/coarse": coarse, "/b": xr.Dataset(attrs={"n": 1})})
    tree.to_zarr(path, zarr_format=version, consolidated=True)
    return path


def ours(place, opener=xr.open_dataset, **options):
    url, storage_options = place if isinstance(place, tuple) else (place, None)
    return opener(url, engine="shardwise", storage_options=storage_options, **options)


def assert_same(found, expected):
    for name, variable in expected.variables.items():
        assert found[name].dtype == variable.dtype, name
        for key in variable.encoding.keys() - {"compressors", "filters", "serializer"}:
            np.testing.assert_equal(found[name].encoding[key], variable.encoding[key], (name, key))
    xr.testing.assert_identical(found, expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"decode_cf": False},
        {"mask_and_scale": False, "decode_times": False, "consolidated": False},
        {"decode_coords": "all", "drop_variables": ["heat", "x"]},
        {"group": "/a/coarse", "drop_variables": "z"},
    ],
    ids=str,
)
def test_a_dataset_is_what_open_zarr_gives(folder, options):
    assert_same(ours(folder, **options), xr.open_zarr(folder, chunks=None, **options))


@pytest.mark.parametrize("group", [None, "a"])
def test_a_tree_is_what_xarray_gives(folder, group):
    expected = xr.open_datatree(folder, engine="zarr", group=group)
    xr.testing.assert_identical(ours(folder, xr.open_datatree, group=group), expected)
    groups = ours(folder, xr.open_groups, group=group)
    assert groups.keys() == xr.open_groups(folder, engine="zarr", group=group).keys()


@pytest.mark.parametrize("opener", [xr.open_dataset, xr.open_datatree])
@pytest.mark.usefixtures("steady")
def test_opening_is_one_round_trip_and_then_all_coordinates_at_once(
    folder, version, server, opener
):
    server.load(folder, "data")
    arrivals = []  # how many requests had been answered when each one came
    server.inject(lambda _: arrivals.append(len(server.log) - server.in_flight), times=None)
    server.latency = 0.25
    tune(latency=0.25)
    ours(server.s3(), opener)
    names = ["time", "x", "y"] + ["a/coarse/z", "a/coarse/time"] * (opener is xr.open_datatree)
    names = [name for name in names if (folder / name).exists()]
    chunk, bounds = ("c/0", "c/0/0") if version == 3 else ("0", "0.0")
    keys = [request.key.removeprefix("data/") for request in server.log]
    assert sorted(keys[:2]) == [".zmetadata", "zarr.json"]
    own = "zarr.json" if version == 3 else ".zarray"  # each read checks it, in the same round trip
    expected = [f"time_bounds/{bounds}", *(f"{n}/{chunk}" for n in names)]
    assert sorted(keys[2:]) == sorted(expected + [f"{n}/{own}" for n in ("time_bounds", *names)])
    assert arrivals == [0, 0] + [2] * 2 * (len(names) + 1)


SELECTIONS = [
    {"time": 1, "y": 2, "x": -1},
    {"time": slice(None, None, -2), "x": [4, 0, 0]},
    {"time": [5, 1], "y": 0, "x": [1, 3, 2]},
    {"time": xr.Variable("p", [0, 5, 2]), "x": xr.Variable("p", [4, 4, 1])},
    {"y": xr.Variable(("p", "q"), [[0, 3], [1, 1]]), "time": slice(2, 4)},
    {"time": slice(0, 0), "y": []},
]


@pytest.mark.parametrize("selection", SELECTIONS)
async def test_lazy_indexing(folder, selection):
    expected = xr.open_zarr(folder, chunks=None).load().isel(selection)
    xr.testing.assert_identical(ours(folder).isel(selection).load(), expected)
    xr.testing.assert_identical(await ours(folder).isel(selection).load_async(), expected)


def test_dask_pickling_and_writing_back(folder, version, tmp_path):
    expected, found = xr.open_zarr(folder), ours(folder, chunks={})
    assert found.heat.chunks == expected.heat.chunks
    xr.testing.assert_identical(pickle.loads(pickle.dumps(found)), expected)
    ours(folder).to_zarr(tmp_path, zarr_format=version)
    xr.testing.assert_identical(xr.open_zarr(tmp_path), expected)


def test_what_was_fetched_for_opening_is_not_served_later(tmp_path):
    weather().to_zarr(tmp_path)
    dataset = ours(tmp_path)
    zarr.open_array(tmp_path / "time_bounds")[0, 0] += 10
    assert dataset.time_bounds[:1, :1].values == np.datetime64("2024-03-08")


def test_real_data_sets(corpus):
    documents = [*corpus.glob("titiler/*/zarr.json"), *corpus.glob("titiler/*/.zgroup")]
    assert documents
    for document in documents:
        expected = xr.open_datatree(document.parent, engine="zarr")
        xr.testing.assert_identical(ours(document.parent, xr.open_datatree), expected)


def test_mistakes(tmp_path):
    group = shardwise.create_group(tmp_path)
    group.create_array("nameless", shape=(2,), dtype="u1")
    with pytest.raises(shardwise.MetadataError, match=r"nameless.*dimension_names"):
        ours(tmp_path)
    assert not ours(tmp_path, drop_variables="nameless").variables
    with pytest.raises(ValueError, match="is an array"):
        ours(tmp_path, group="nameless")
    with pytest.raises(FileNotFoundError, match="typo"):
        ours(tmp_path, group="typo")
    with pytest.raises(TypeError, match="typo"):
        ours(tmp_path, drop_variables="nameless", typo=1)
    group.create_array("odd", shape=(), dtype="f4", attributes={"_FillValue": "?"})
    with pytest.raises(shardwise.MetadataError, match=r"odd.*_FillValue"):
        ours(tmp_path, drop_variables="nameless")


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "r", "cache_members": False},
        {"use_zarr_fill_value_as_mask": True},
        {"use_zarr_fill_value_as_mask": False},
    ],
    ids=str,
)
def test_the_keywords_of_xarrays_own_engine(folder, version, options):
    if OLD_XARRAY and options.get("use_zarr_fill_value_as_mask") is (version == 3):
        pytest.skip("this xarray's own engine ignores the keyword")
    options |= {"zarr_format": version, "mask_and_scale": False}
    expected = xr.open_dataset(folder, engine="zarr", **options)
    xr.testing.assert_identical(ours(folder, **options), expected)
    with pytest.raises(FileNotFoundError, match=f"is Zarr v{version}"):
        ours(folder, zarr_format=5 - version)
    with pytest.raises(ValueError, match="only reads"):
        ours(folder, mode="w")


def test_whatever_zarr_takes_for_a_store(folder, tmp_path):
    archive = shutil.make_archive(tmp_path / "all", "zip", folder)
    expected = xr.open_dataset(folder, engine="zarr")
    for store in (
        zarr.storage.LocalStore(folder),
        fsspec.get_mapper(folder),
        f"zip::file://{archive}",
    ):
        xr.testing.assert_identical(xr.open_dataset(store, engine="shardwise"), expected)
    opened = xr.backends.ZarrStore.open_group(folder, group="a/coarse")
    assert [*ours("unused", store=opened).data_vars] == ["mean"]


def test_a_group_below_a_folder_that_is_none(tmp_path):
    weather().to_zarr(tmp_path / "a", consolidated=False)
    expected = xr.open_zarr(tmp_path, group="a", consolidated=False)
    xr.testing.assert_identical(ours(tmp_path, group="a", consolidated=False), expected)


@pytest.mark.parametrize(
    ("values", "dtype", "stored"),
    [
        ([1, 2], "f4", None),
        ([1e20, 2], "f4", 1e20),
        ([-9999, 2], "f8", -9999),
        ([np.nan, 2], "f4", "NaN"),
        ([-1, 2], "i2", -1.0),
        (["n/a", "b"], "U3", "n/a"),
        ([b"n/a", b"b"], "S3", "n/a"),
        ([b"ab", b"b"], "S3", "YWI="),
        ([b"\xff", b"b"], "S4", "/w=="),
        ([b"\xff\xff\xff", b"b"], "S3", "////"),
        ([b"n/a", b"b"], "S4", "bi9h"),
        ([b"NULL", b"b"], "S4", "NULL"),  # which is valid base64 too
        ([b"-9999", b"b"], "S8", "-9999"),
    ],
)
def test_odd_fill_values(tmp_path, values, dtype, stored):
    arguments = {"dimension_names": ["x"], "attributes": {"_FillValue": stored}}
    shardwise.create_group(tmp_path).create_array("a", data=values, dtype=dtype, **arguments)
    assert ours(tmp_path).a.isnull().values.tolist() == [stored is not None, False]


def test_create_array_keeps_the_dimension_names_of_a_data_array(tmp_path):
    heat = weather().heat
    assert shardwise.create_array(tmp_path / "a", data=heat).dimension_names == heat.dims
    assert shardwise.create_array(tmp_path / "b", data=heat, dimension_names=None).ndim == 3
    assert not shardwise.create_array(
        tmp_path / "c", data=heat[0], shape=heat.shape
    ).dimension_names


@pytest.mark.parametrize("chunks", [None, {}])
def test_the_secrets_of_a_url_are_shown_nowhere(server, tmp_path, chunks):
    root = shardwise.create_group(tmp_path)
    root.create_array("g/v", data=[1, 2], dimension_names=["x"])
    shardwise.consolidate_metadata(tmp_path)
    server.load(tmp_path, "data")
    plain = server.http()[0]
    url = plain.replace("://", "://me:hunter2@") + "?token=hunter2"
    options = {"engine": "shardwise", "chunks": chunks}
    dataset, tree = xr.open_dataset(url, group="g", **options), xr.open_datatree(url, **options)
    assert dataset.encoding["source"] == tree.encoding["source"] == plain
    graph = dict(dataset.__dask_graph__() or {})
    assert "hunter2" not in repr([dataset, tree, tree["g"].encoding, dataset.v.encoding, graph])
