import asyncio
import collections
import json
import pickle
import sys
import uuid

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
import xarray
import zarr
from dask.callbacks import Callback
from zarr.storage import LocalStore, WrapperStore

import shardwise
from shardwise.api import dask_writes
from tests.writing.helpers import counting, create

VALUES = np.arange(100).reshape(10, 10)
OPENED = {}


def block_of_a_global(_, block_id):
    return OPENED["a"].to_dask(2).blocks[block_id].compute()


@pytest.fixture(params=["threads", "processes", "distributed"])
def scheduler(request, tmp_path):
    if request.param != "distributed":
        with dask.config.set(scheduler=request.param, num_workers=2):
            yield
        return
    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "w"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **settings) as cluster,
        distributed.Client(cluster),
    ):
        yield


@pytest.mark.usefixtures("steady")
def test_both_directions_under_each_scheduler(scheduler, server):
    url, options = server.s3()
    source = da.from_array(VALUES, (2, 2))
    array = shardwise.from_dask(source, url, chunks=(2, 2), shards=(4, 4), storage_options=options)
    log = [request for request in server.take_log() if "/c/" in request.key]
    assert {request.method for request in log} == {"PUT"}
    assert sorted(r.key for r in log) == [f"data/c/{y}/{x}" for y in range(3) for x in range(3)]
    np.testing.assert_array_equal(array[...], VALUES)
    np.testing.assert_array_equal((array.to_dask((3, 5)) + 1).compute(), VALUES + 1)
    in_memory = shardwise.from_dask(source, f"memory://{uuid.uuid4().hex}", shards=(4, 4))
    np.testing.assert_array_equal(in_memory[...], VALUES)


@pytest.mark.parametrize("scheduler", ["threads", "processes"], indirect=True)
def test_tasks_that_each_write_one_chunk_need_no_lock(scheduler, tmp_path):
    values = np.arange(8000.0).reshape(20, 20, 20)
    array = shardwise.create_array(tmp_path, shape=values.shape, dtype="f8", chunks=5, shards=10)
    da.store(da.from_array(values, 5), array, lock=False)
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], values)


@pytest.mark.parametrize("blocks", [(2, 2), (3, 7), (10, 10), ((1, 8, 1), (5, 5))])
@pytest.mark.parametrize("shards", [(4, 4), (20, 2), None, "auto"])
def test_each_object_is_written_once_and_never_read(server, blocks, shards):
    url, options = server.s3()
    source = da.from_array(VALUES, blocks)
    array = shardwise.from_dask(source, url, chunks=(2, 2), shards=shards, storage_options=options)
    requests = collections.Counter((r.method, r.key) for r in server.log if "/c/" in r.key)
    assert requests == {("PUT", key): 1 for key in server.objects if "/c/" in key}
    np.testing.assert_array_equal(array[...], VALUES)


@pytest.mark.parametrize(
    "values",
    [np.array(4.5), np.zeros((0, 3)), np.array(["a", "bc"], "T"), np.array([1, 2], "M8[D]")],
    ids=str,
)
def test_odd_shapes_and_types(tmp_path, values):
    array = shardwise.from_dask(da.from_array(values, 1), tmp_path)
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], values, strict=True)
    np.testing.assert_array_equal(array.to_dask().compute(), values, strict=True)


@pytest.mark.parametrize(
    ("shards", "room", "expected"),
    [
        ((40, 40), 1600, ((40, 40, 20), (40, 40, 10))),
        ((40, 40), 6400, ((80, 20), (80, 10))),
        ((40, 40), 10**6, ((100,), (90,))),
        ((40, 40), 900, ((30, 10, 30, 10, 20), (30, 10, 30, 10, 10))),
        ((40, 40), 1, ((10,) * 10, (10,) * 9)),
        ((400, 40), 4000, ((100,), (40, 40, 10))),
        (None, 2500, ((50, 50), (50, 40))),
    ],
)
def test_blocks_are_whole_shards_or_lie_within_one(tmp_path, shards, room, expected):
    array = shardwise.create_array(tmp_path, shape=(100, 90), dtype="u1", chunks=10, shards=shards)
    with dask.config.set({"array.chunk-size": room}):
        assert array.to_dask().chunks == expected


@pytest.mark.usefixtures("steady")
def test_to_dask_is_lazy_and_a_slice_of_it_reads_only_that(server):
    url, options = server.s3()
    array = shardwise.create_array(url, data=VALUES, chunks=2, shards=4, storage_options=options)
    server.take_log()
    lazy = array.to_dask()[5, 4:7]
    assert not server.log
    np.testing.assert_array_equal(lazy.compute(), VALUES[5, 4:7])
    assert {request.key for request in server.log} == {"data/c/1/1", "data/zarr.json"}


def test_dask_takes_an_array_as_it_is(tmp_path):
    array = shardwise.create_array(tmp_path, data=VALUES, chunks=2, shards=4)
    np.testing.assert_array_equal(da.from_array(array)[[7, 1]].compute(), VALUES[[7, 1]])


def test_mistakes_create_nothing(tmp_path, monkeypatch):
    source = da.arange(5)
    with pytest.raises(ValueError, match="not ndarray"):
        shardwise.from_dask(VALUES, tmp_path)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        shardwise.from_dask(source[source > 1], tmp_path)
    with pytest.raises(TypeError, match="shape"):
        shardwise.from_dask(source, tmp_path, shape=(9,))
    monkeypatch.setitem(sys.modules, "dask.array", None)
    with pytest.raises(ImportError, match="pip install"):
        shardwise.from_dask(source, tmp_path)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("hidden", [False, True])
def test_an_array_may_be_replaced_by_what_is_computed_from_it(writable, hidden):
    url, options = writable
    array = shardwise.create_array(url, data=VALUES, storage_options=options)
    source = array.to_dask()[1:] + 1
    if hidden:  # from any look at the graph
        source = dask.array.from_delayed(dask.delayed(lambda: array[1:] + 1)(), source.shape, "i8")
    new = shardwise.from_dask(source, url, overwrite=True, storage_options=options, chunks=7)
    np.testing.assert_array_equal(new[...], VALUES[1:] + 1)
    assert keys_of(url, options) == {"zarr.json", "c/0/0"}


def test_a_computation_that_fails_leaves_the_old_array(writable):
    url, options = writable
    array = shardwise.create_array(url, data=VALUES, storage_options=options)
    before, source = keys_of(url, options), array.to_dask().map_blocks(lambda _: 1 / 0, dtype="u1")
    with pytest.raises(ZeroDivisionError):
        shardwise.from_dask(source, url, overwrite=True, storage_options=options)
    np.testing.assert_array_equal(array[...], VALUES)
    assert keys_of(url, options) == before


def keys_of(url, options):
    async def listed():
        return {key async for key, _ in shardwise.open_store(url, storage_options=options).list()}

    return asyncio.run(listed())


@pytest.fixture
def in_blocks(monkeypatch):
    """Even tiny dask arrays are stored block by block, as large ones are."""
    monkeypatch.setattr(dask_writes, "_COMPUTED_AT_ONCE", 0)


@pytest.mark.parametrize("blocks", [1, 3, 10])
@pytest.mark.parametrize(
    ("index", "shape"),
    [
        (np.s_[...], (10, 10)),
        (np.s_[1:9, 3:], (8, 7)),
        (np.s_[::-3, None, 7:0:-1], (4, 1, 7)),
        (np.s_[5], (1, 1, 10)),
        (np.s_[2:, :5], (8, 1)),
        (np.s_[2, 3], ()),
        (np.s_[[7, 1], 2:], (2, 8)),
    ],
    ids=str,
)
def test_assigning_a_dask_array_writes_each_shard_once(server, in_blocks, blocks, index, shape):
    url, options = server.s3()
    array = shardwise.create_array(url, data=VALUES, chunks=2, shards=4, storage_options=options)
    expected, values = VALUES.copy(), -counting(shape)
    server.take_log()
    array[index], expected[index] = da.from_array(values, blocks), values
    writes = collections.Counter(r.key for r in server.log if (r.method, r.status) == ("PUT", 200))
    assert {*writes.values()} == {1}
    np.testing.assert_array_equal(array[...], expected)


def test_a_large_one_is_stored_as_it_is_computed(tmp_path):
    array = shardwise.create_array(
        tmp_path, shape=(4, 1 << 18), dtype="u1", shards=(1, -1), max_memory="4MiB"
    )
    stored_before, shares = [], []

    def before_a_task(*_):
        stored_before.append(len(shares))

    source = da.ones(array.shape, dtype="u1", chunks=(1, -1)) + 1
    with dask.config.set(scheduler="synchronous"), Callback(pretask=before_a_task):
        array.write(..., xarray.DataArray(source), progress=shares.append)
    assert {*stored_before} >= {0, 1, 2, 3} and shares[:4] == [0.25, 0.5, 0.75, 1]
    assert array[...].all()


def test_assigning_under_each_scheduler(scheduler, in_blocks, tmp_path):
    array = shardwise.create_array(tmp_path / "a", shape=(12, 10), dtype="i8", chunks=2, shards=4)
    array[1:11] = da.from_array(VALUES, 3)
    np.testing.assert_array_equal(array[1:11], VALUES)


@pytest.mark.parametrize("how", ["to_dask", "from_zarr", "wrapped", "by name", "by a global"])
def test_what_is_assigned_may_read_the_array_itself(tmp_path, in_blocks, monkeypatch, how):
    folder = tmp_path / "a"
    array = shardwise.create_array(folder, data=VALUES, chunks=2, shards=2)
    monkeypatch.setitem(OPENED, "a", array)
    source = {
        "to_dask": array.to_dask(2),
        "from_zarr": da.from_zarr(zarr.open_array(folder)),
        "by a global": da.zeros((10, 10), chunks=2).map_blocks(block_of_a_global, dtype="i8"),
        "wrapped": da.from_zarr(zarr.open_array(WrapperStore(LocalStore(folder)))),
        "by name": da.zeros((10, 10), chunks=2).map_blocks(
            lambda _, block_id: shardwise.open(folder).to_dask(2).blocks[block_id].compute(),
            dtype="i8",
        ),
    }[how]
    with dask.config.set(scheduler="synchronous"):
        array[...] = source[::-1, ::-1]
    np.testing.assert_array_equal(array[...], VALUES[::-1, ::-1])
    assert sorted(path.name for path in folder.iterdir()) == ["c", "zarr.json"]


def test_a_task_may_open_the_array_by_a_name_that_it_works_out(tmp_path, in_blocks):
    array = shardwise.create_array(tmp_path / "v1", data=VALUES, chunks=2, shards=2)

    def load(_, block_id):
        return shardwise.open(tmp_path / f"v{len(block_id) - 1}").to_dask(2).blocks[block_id]

    source = da.zeros((10, 10), chunks=2).map_blocks(
        lambda it, block_id: load(it, block_id).compute(), dtype="i8"
    )
    with dask.config.set(scheduler="synchronous"):
        array[...] = source[::-1, ::-1]
    np.testing.assert_array_equal(array[...], VALUES[::-1, ::-1])


def test_a_task_that_opens_the_empty_array_sees_none_of_the_new_values(tmp_path, in_blocks):
    array = shardwise.create_array(tmp_path / "v1", shape=(8,), dtype="i8", chunks=1, shards=1)

    def one_more(block):
        return block + shardwise.open(tmp_path / f"v{block.ndim}")[...].sum() + 1

    with dask.config.set(scheduler="synchronous"):
        array[...] = da.zeros(8, chunks=1, dtype="i8").map_blocks(one_more, dtype="i8")
    assert array[...].tolist() == [1] * 8


def test_your_own_function_may_give_records_that_only_v2_has(tmp_path, in_blocks):
    values = np.zeros(6, [("n", ">i2"), ("xy", "<f4", (2,))])
    values["n"], values["xy"] = range(6), np.arange(12).reshape(6, 2)
    document = {"zarr_format": 2, "shape": [6], "chunks": [2], "dtype": values.dtype.descr}
    document |= {"order": "C", "filters": None, "compressor": None, "fill_value": None}
    (tmp_path / ".zarray").write_text(json.dumps(document))
    array = shardwise.open_array(tmp_path, "r+")
    array[...] = da.from_array(values, chunks=2).map_blocks(lambda it: it, dtype=values.dtype)
    for name in values.dtype.names:
        np.testing.assert_array_equal(array[...][name], values[name])


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_your_own_function_fills_a_zip_of_zarrs(tmp_path, in_blocks):
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        array = shardwise.create_array(store, shape=(10, 10), dtype="i8", chunks=5, shards=5)
        array[...] = da.from_array(VALUES, 5).map_blocks(lambda it: it + 1)
        np.testing.assert_array_equal(array.to_dask().compute(), VALUES + 1)
        with pytest.raises(TypeError, match="being written"):
            pickle.dumps(array)
    np.testing.assert_array_equal(shardwise.open(tmp_path / "a.zip")[...], VALUES + 1)


def test_another_array_of_the_same_name_is_copied_directly(server, in_blocks, tmp_path):
    url, options = server.s3()
    array = shardwise.create_array(url, shape=(10, 10), dtype="i8", storage_options=options)
    source = shardwise.create_array(tmp_path / "data", data=VALUES).to_dask()
    server.take_log()
    array[...] = source
    assert [r.key for r in server.log if r.method == "PUT"] == ["data/c/0/0"]


def test_a_dask_array_of_the_wrong_shape_changes_nothing(tmp_path, in_blocks):
    array = shardwise.create_array(tmp_path, data=VALUES)
    with pytest.raises(shardwise.errors.InvalidArgumentError, match="broadcast"):
        array[...] = da.ones((10, 9))
    with pytest.raises(shardwise.errors.ReadOnlyError):
        shardwise.open_array(tmp_path)[...] = da.ones((10, 10))
    np.testing.assert_array_equal(array[...], VALUES)


def test_with_max_age_a_handle_sees_what_other_processes_stored_for_it(server, in_blocks):
    array = create(server.s3(), shape=VALUES.shape, data=VALUES, max_age=60, cache_bytes="1MiB")
    np.testing.assert_array_equal(array[...], VALUES)
    with dask.config.set(scheduler="processes", num_workers=1):
        array[...] = da.from_array(-VALUES, 4)
    np.testing.assert_array_equal(array[...], -VALUES)


@pytest.mark.parametrize("scheduler", ["threads", "processes"], indirect=True)
def test_assigning_in_a_batch_keeps_the_order_of_writes(scheduler, in_blocks, tmp_path):
    array, expected = create(tmp_path, shape=VALUES.shape), VALUES.copy()
    with array.batch():
        array[...] = 7
        array[1:] = da.from_array(VALUES[1:], 3)
        array[5] = expected[5] = -1
    expected[0] = 7
    np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], expected)


def test_from_dask_takes_a_data_array_as_assignment_does(tmp_path):
    source = xarray.DataArray(VALUES, dims=("y", "x")).chunk(3)
    shardwise.from_dask(source, tmp_path, dtype=None)
    theirs = zarr.open_array(tmp_path)
    assert theirs.metadata.dimension_names == ("y", "x")
    np.testing.assert_array_equal(theirs[...], VALUES, strict=True)
