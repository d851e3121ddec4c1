"""icechunk and kerchunk, whose stores go through the adapter."""

import asyncio
import json
import multiprocessing
import shutil
import traceback
from unittest.mock import Mock

import h5py
import icechunk
import numpy as np
import pandas as pd
import pytest
import tifffile
import xarray as xr
import zarr
from fsspec.implementations.dirfs import DirFileSystem
from kerchunk.df import refs_to_dataframe
from kerchunk.utils import refs_as_store
from numpy.testing import assert_array_equal
from zarr.core.buffer.cpu import buffer_prototype
from zarr.storage import FsspecStore, LocalStore, StorePath, WrapperStore, ZipStore

import shardwise
from shardwise.store.zarr.adapter import ZarrAdapter
from tests.pipeline.helpers import create, lenient, read_by_stock, stock
from tests.support.hdf5 import references_of
from tests.writing.helpers import counting

VALUES = counting((8, 8))


def test_icechunk(tmp_path):
    repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path)))
    session = repository.writable_session("main")
    with stock():
        create(session.store, name="theirs")[:6] = VALUES[:6]
    first = session.commit("by zarr")
    session = repository.writable_session("main")
    zarr.open_array(session.store, path="theirs")[5:] = VALUES[5:]
    root = shardwise.open_group(session.store, "r+", single_writer=True)
    root.create_array("ours", data=VALUES, chunks=2, shards=4)[0, 0] = 1
    session.commit("by shardwise")
    latest = repository.readonly_session("main").store
    assert shardwise.open(latest).keys() == ["ours", "theirs"]
    for name in "ours", "theirs":
        assert_array_equal(read_by_stock(latest, path=name), VALUES)
    earlier = shardwise.open(repository.readonly_session(snapshot_id=first).store)["theirs"]
    assert earlier[5:7, 0].tolist() == [41, 0] and len(earlier.stored_chunks()) == 12


def test_an_array_in_icechunk_is_overwritten_and_converted(tmp_path):
    store = icechunk.Repository.create(icechunk.in_memory_storage()).writable_session("main").store
    root = shardwise.create_group(store, single_writer=True)
    root.create_array("a", data=-VALUES, chunks=4, shards=None)
    root.create_array("a", shape=(8, 8), dtype="i4", chunks=4, overwrite=True)[:4] = VALUES[:4]
    shardwise.convert(store, tmp_path / "copy", verify=True)
    assert read_by_stock(tmp_path / "copy/a").tolist() == VALUES[:4].tolist() + [[0] * 8] * 4


@pytest.mark.parametrize("key", ["notes.doc", ".shardwise-probe-abc"])
async def test_a_name_that_ends_like_a_chunk_is_absent_from_icechunk(key):
    store = icechunk.Repository.create(icechunk.in_memory_storage()).writable_session("main").store
    for ask in ZarrAdapter(store).read, ZarrAdapter(store).head:
        with pytest.raises(shardwise.NotFoundError):
            await ask(key)


@pytest.mark.parametrize("shards", [None, 4])
def test_an_array_in_icechunk_grows_shrinks_and_goes(shards):
    store = icechunk.Repository.create(icechunk.in_memory_storage()).writable_session("main").store
    root = shardwise.create_group(store, single_writer=True)
    array = root.create_array("g/a", data=[1, 2, 3], chunks=2, shards=shards)
    array.append([4, 5, 6, 7, 8, 9])
    assert read_by_stock(store, path="g/a").tolist() == [*range(1, 10)]
    array.resize(3)
    array.resize(10)
    assert read_by_stock(store, path="g/a").tolist() == [1, 2, 3] + [0] * 7
    with pytest.raises(ValueError, match="cannot overwrite"):
        shardwise.from_dask(
            array.to_dask() + 1, zarr.storage.StorePath(store, "g/a"), overwrite=True
        )
    del root["g"]
    assert root.keys() == []


@pytest.mark.filterwarnings("ignore")
def test_kerchunk(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=VALUES, chunks=(4, 4), compression="gzip", shuffle=True)
    store = refs_as_store(references_of(str(tmp_path / "a.h5")))
    assert shardwise.open(store).keys() == ["v"]
    assert_array_equal(shardwise.open(store)["v"][1:, 3:], VALUES[1:, 3:])
    assert_array_equal(zarr.open_array(store, path="v", mode="r")[...], VALUES)
    assert_array_equal(xr.open_dataset(store, engine="shardwise").v, VALUES)
    shardwise.convert(store, tmp_path / "copy", verify=True)
    assert_array_equal(read_by_stock(tmp_path / "copy/v"), VALUES)


def references_to(tmp_path, *names):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in names:
            file.create_dataset(name, data=VALUES, chunks=(4, 4))
        file.create_dataset("unwritten", shape=(4,), dtype="i4", chunks=(2,))
        file.create_group("empty")
    return references_of(str(tmp_path / "a.h5"), inline_threshold=0)


@pytest.mark.filterwarnings("ignore")
def test_members_whose_names_begin_as_the_path_of_the_store(tmp_path):
    references = references_to(tmp_path, "data/run/data_raw", "data/run/data", "data/run/x")
    store = FsspecStore(refs_as_store(references).fs, path="data", read_only=True)
    assert shardwise.open(store)["run"].keys() == ["data", "data_raw", "x"]
    shardwise.convert(store, tmp_path / "copy")
    assert_array_equal(read_by_stock(tmp_path / "copy/run/data_raw"), VALUES)


@pytest.mark.filterwarnings("ignore")
def test_references_in_parquet(tmp_path):
    refs_to_dataframe(references_to(tmp_path, "v"), str(tmp_path / "a.parquet"))
    store = refs_as_store(str(tmp_path / "a.parquet"), remote_protocol="file")
    assert shardwise.open(StorePath(store, "empty")).keys() == []
    shardwise.convert(store, tmp_path / "copy")
    shardwise.convert(StorePath(store, "v"), tmp_path / "one")
    assert shardwise.open(tmp_path / "copy").keys() == ["empty", "unwritten", "v"]
    for copy in "copy/v", "one":
        assert_array_equal(read_by_stock(tmp_path / copy), VALUES)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [lambda store: store, WrapperStore], ids=["plain", "wrapped"])
@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_cut_file_of_references_is_not_read_as_fill(tmp_path, wrap, share):
    refs_to_dataframe(references_to(tmp_path, "v"), str(tmp_path / "a.parquet"))
    whole = (record := tmp_path / "a.parquet/v/refs.0.parq").read_bytes()
    record.write_bytes(whole[: int(len(whole) * share)])
    store = wrap(refs_as_store(str(tmp_path / "a.parquet"), remote_protocol="file"))
    assert shardwise.open(StorePath(store, "unwritten"))[...].tolist() == [0] * 4
    with pytest.raises(shardwise.CorruptDataError, match=r"v/0\.0.*Parquet"):
        shardwise.open(StorePath(store, "v"))[0, 0]
    with pytest.raises(shardwise.CorruptDataError, match="Parquet"):
        asyncio.run(ZarrAdapter(store).head("v/0.0"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("error", [KeyError(3), ValueError("cut")])
def test_references_that_fail_to_parse_once_are_not_read_as_fill(tmp_path, monkeypatch, error):
    refs_to_dataframe(references_to(tmp_path, "v"), str(tmp_path / "a.parquet"))
    store = refs_as_store(str(tmp_path / "a.parquet"), remote_protocol="file")
    array = shardwise.open(StorePath(store, "v"))

    def fail_once(*args, **options):
        monkeypatch.undo()
        raise error

    monkeypatch.setattr(pd, "read_parquet", fail_once)
    assert array[1, 1] == VALUES[1, 1]


@pytest.mark.filterwarnings("ignore")
def test_references_that_fsspec_remembers_as_unparsable_are_an_error(tmp_path, monkeypatch):
    refs_to_dataframe(references_to(tmp_path, "v"), str(tmp_path / "a.parquet"))
    store = refs_as_store(str(tmp_path / "a.parquet"), remote_protocol="file")
    array = shardwise.open(StorePath(store, "v"))
    monkeypatch.setattr(pd, "read_parquet", Mock(side_effect=OSError("bad footer")))
    for _ in range(2):
        with pytest.raises(shardwise.CorruptDataError, match="Parquet file"):
            array[1, 1]
        monkeypatch.undo()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("error", [RuntimeError("503"), ImportError("no fastparquet")])
def test_references_that_cannot_be_fetched_are_not_called_damaged(tmp_path, monkeypatch, error):
    refs_to_dataframe(references_to(tmp_path, "v"), str(tmp_path / "a.parquet"))
    store = refs_as_store(str(tmp_path / "a.parquet"), remote_protocol="file")
    array = shardwise.open(StorePath(store, "v"))
    fs = store.fs.references.fs
    whole = (tmp_path / "a.parquet/v/refs.0.parq").read_bytes()
    monkeypatch.setattr(fs, "cat_file", Mock(side_effect=error))
    with pytest.raises(type(error), match=str(error)):
        array[1, 1]
    monkeypatch.setattr(fs, "cat_file", Mock(side_effect=[RuntimeError("503"), whole, whole]))
    assert array[1, 1] == VALUES[1, 1]


def test_a_failed_read_of_a_range_is_not_taken_for_absence(tmp_path):
    class Failing(WrapperStore):
        async def get(self, key, prototype, byte_range=None):
            if key.startswith("c/"):
                raise RuntimeError("out of order")
            return await super().get(key, prototype, byte_range)

        async def getsize(self, key):
            raise FileNotFoundError(key)

    zarr.create_array(tmp_path, data=VALUES, chunks=(2, 2), shards=(8, 8))
    with pytest.raises(RuntimeError, match="out of order"):
        shardwise.open(Failing(LocalStore(tmp_path)))[0, 0]


@pytest.mark.filterwarnings("ignore")
def test_references_in_parquet_behind_another_file_system(tmp_path):
    refs_to_dataframe(references_to(tmp_path, "g/v"), str(tmp_path / "a.parquet"))
    inner = refs_as_store(str(tmp_path / "a.parquet"), remote_protocol="file").fs
    store = FsspecStore(DirFileSystem("g", inner, asynchronous=True), path="", read_only=True)
    assert_array_equal(shardwise.open(store)["v"][...], VALUES)


def test_a_failure_to_read_attributes_is_not_taken_for_their_absence():
    class Failing(WrapperStore):
        async def get(self, key, *args, **options):
            if key == ".zattrs":
                int("a bad header")
            return await super().get(key, *args, **options)

    store = zarr.storage.MemoryStore()
    zarr.create_array(store, data=VALUES, zarr_format=2, attributes={"scale_factor": 2})
    with pytest.raises(ValueError, match="a bad header"):
        shardwise.open(Failing(store))


def test_folder_markers_are_not_taken_for_files(tmp_path):
    class Marked(WrapperStore):
        async def list_prefix(self, prefix):
            yield prefix
            async for key in super().list_prefix(prefix):
                yield key

        async def exists(self, key):  # as s3fs says of a marker
            return key == "empty" or await super().exists(key)

        async def getsize(self, key):
            return 0 if key == "empty" else await super().getsize(key)

    shardwise.create_group(tmp_path / "g").create_array("v", data=VALUES)
    (tmp_path / "g/empty").mkdir()
    shardwise.convert(Marked(LocalStore(tmp_path / "g")), tmp_path / "copy")
    assert_array_equal(read_by_stock(tmp_path / "copy/v"), VALUES)


def test_a_listing_that_misses_what_is_there_is_not_believed(tmp_path):
    class Blind(WrapperStore):
        async def list_prefix(self, prefix):
            for key in ():
                yield key

        list_dir = list_prefix

    shardwise.create_group(tmp_path / "g").create_array("v", data=VALUES, chunks=4, shards=None)
    store = Blind(LocalStore(tmp_path / "g"))
    shardwise.convert(StorePath(store, "v"), tmp_path / "copy")
    assert_array_equal(read_by_stock(tmp_path / "copy"), VALUES)
    with pytest.raises(shardwise.StoreError, match="lists nothing"):
        shardwise.open(store).keys()


@pytest.mark.skipif(
    "rectilinear_chunks" not in zarr.config.get("array"), reason="needs a newer zarr"
)
def test_an_irregular_grid_is_read_by_us_and_in_the_pipeline_left_to_zarr(tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}), lenient():
        array = zarr.create_array(tmp_path, shape=(6,), dtype="u1", chunks=[[1, 2, 3]])
        array[:4] = 1
        assert array[:].tolist() == [1, 1, 1, 1, 0, 0]
    assert shardwise.open(tmp_path)[:].tolist() == [1, 1, 1, 1, 0, 0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_behind_another", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        lambda table: table.rename(columns={"path": "qath"}),
        lambda table: table.assign(path=table.path.where(table.index != 1)),
        lambda table: table[:1],
        None,
    ],
    ids=["column", "null", "rows", "cut"],
)
def test_damaged_references_are_neither_read_as_fill_nor_listed(
    tmp_path, damage, is_behind_another
):
    refs_to_dataframe(references_to(tmp_path, "g/v"), str(tmp_path / "a.parquet"), record_size=8)
    record = tmp_path / "a.parquet/g/v/refs.0.parq"
    if damage:
        damage(pd.read_parquet(record, "fastparquet")).to_parquet(record, engine="fastparquet")
    else:
        record.write_bytes(record.read_bytes()[:100])
    store = refs_as_store(str(tmp_path / "a.parquet"), remote_protocol="file")
    if is_behind_another:
        fs = DirFileSystem("g", store.fs, asynchronous=True)
        store = FsspecStore(fs, path="", read_only=True)
    array = shardwise.open(StorePath(store, "v" if is_behind_another else "g/v"))
    for call in (lambda: array[0, 4], array.stored_chunks):
        with pytest.raises(shardwise.CorruptDataError, match="Parquet file"):
            call()


@pytest.mark.filterwarnings("ignore")
def test_references_with_files_for_only_some_chunks_are_listed(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", shape=(8,), dtype="i4", chunks=(1,))[5] = 7
    references = references_of(str(tmp_path / "a.h5"), inline_threshold=0)
    refs_to_dataframe(references, str(tmp_path / "a.parquet"), record_size=2)
    store = refs_as_store(str(tmp_path / "a.parquet"), remote_protocol="file")
    assert [it.name for it in (tmp_path / "a.parquet/v").iterdir()] == ["refs.2.parq"]
    array = shardwise.open(StorePath(store, "v"))
    assert array.stored_chunks() == [(5,)]
    shutil.rmtree(tmp_path / "a.parquet")
    with pytest.raises(shardwise.StoreError, match="has gone"):
        array[0]


@pytest.mark.filterwarnings("ignore")
def test_references_that_cannot_be_read_or_lead_nowhere_are_not_fill(tmp_path):
    refs_to_dataframe(references_to(tmp_path, "v", "w"), str(tmp_path / "a.parquet"))
    (record := tmp_path / "a.parquet/v/refs.0.parq").unlink()
    record.mkdir()
    (tmp_path / "a.h5").unlink()
    store = refs_as_store(str(tmp_path / "a.parquet"), remote_protocol="file")
    with pytest.raises(IsADirectoryError):
        shardwise.open(StorePath(store, "v"))[0, 0]
    with pytest.raises(RuntimeError, match=r"a\.h5"):
        shardwise.open(StorePath(store, "w"))[0, 0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_file", [False, True])
def test_generated_references_give_their_values_or_an_error(tmp_path, is_file):
    (tmp_path / "bytes").write_bytes(bytes([1, 2, 3, 4]))
    array = {"zarr_format": 2, "shape": [6], "chunks": [2], "dtype": "|u1", "order": "C"}
    array |= {"filters": None, "compressor": None, "fill_value": 9}
    rule = {"key": "{{i}}", "url": str(tmp_path / "bytes"), "offset": "{{2 * i}}", "length": "2"}

    def store(name, gen, **options):
        references = {"version": 1, "refs": {".zarray": json.dumps(array)}, "gen": gen}
        (file := tmp_path / name).write_text(json.dumps(references))
        given = str(file) if is_file else references
        return refs_as_store(given, remote_protocol="file", **options)

    gen = [rule | {"dimensions": {"i": {"stop": 2}}}]
    for read in (
        lambda it: shardwise.open(it)[...],
        lambda it: zarr.open_array(it, mode="r", zarr_format=2)[...],
        lambda it: shardwise.convert(it, tmp_path / "copy"),
    ):
        with pytest.raises(shardwise.StoreError, match="simple_templates=False"):
            read(store("a.json", gen))
    expanded = store("a.json", gen, simple_templates=False)
    assert shardwise.open(expanded)[...].tolist() == [1, 2, 3, 4, 9, 9]
    assert shardwise.open(store("b.json", []))[...].tolist() == [9] * 6


@pytest.mark.parametrize("lists_arrays", [False, True])
def test_a_store_that_lists_only_folder_by_folder_and_refuses_foreign_keys(tmp_path, lists_arrays):
    class Virtual(WrapperStore):
        """With the habits of VirtualiZarr's store."""

        async def get(self, key, *args, **options):
            if "shardwise" in key or key.startswith("v/c."):
                raise ValueError(f"Key '{key}' with separator '/' did not match the pattern")
            return await super().get(key, *args, **options)

        async def getsize(self, key):
            if (found := await self.get(key, buffer_prototype)) is None:
                raise FileNotFoundError(key)
            return len(found)

        def list_dir(self, prefix):
            if prefix == "v" and not lists_arrays:
                raise NotImplementedError
            return super().list_dir(prefix)

        def exists(self, *_):
            raise NotImplementedError

        list = list_prefix = exists

    root = zarr.create_group(tmp_path / "g")
    root.create_array("v", shape=(8, 8), dtype="i4", chunks=(4, 16))[4:] = VALUES[4:]
    store = Virtual(LocalStore(tmp_path / "g", read_only=True))
    assert shardwise.open(store).keys() == ["v"]
    assert not lists_arrays or shardwise.open(store)["v"].stored_chunks() == [(1, 0)]
    shardwise.convert(store, tmp_path / "copy", verify=True)
    assert_array_equal(read_by_stock(tmp_path / "copy/v"), root["v"][...])


async def test_a_store_that_takes_no_ranges(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", VALUES)
    with tifffile.imread(tmp_path / "a.tif", aszarr=True) as tiff:
        store, whole = shardwise.open_store(tiff), VALUES.tobytes()
        key = "c/0/0" if shardwise.open(tiff).zarr_format == 3 else "0.0"  # by tifffile's version
        assert await store.read_ranges(key, [(4, 12)]) == [whole[4:12]]
        assert bytes(await (await store.read(key, -8)).read()) == whole[-8:]


def test_an_error_of_the_store_shows_no_secret_of_a_url():
    class Failing(WrapperStore):
        async def get(self, key, *args, **options):
            raise RuntimeError(f"403, url='https://me:{secret}@host/a/{key}?sig={secret}'")

    secret = "hunter2"
    with pytest.raises(shardwise.StoreError, match=r"403, url='https://host/a/zarr\.json'") as seen:
        shardwise.open(Failing(zarr.storage.MemoryStore()))
    assert secret not in "".join(traceback.format_exception(seen.value))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_share_a_zip_store_of_zarr(tmp_path):
    values = np.random.default_rng(0).integers(0, 99, (64, 4096), "i4")
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(store, data=values, chunks=(1, 4096), compressors=None)
    array = zarr.open_array(store := ZipStore(tmp_path / "a.zip"), mode="r")
    context = multiprocessing.get_context("fork")
    together = context.Barrier(3)

    def read():
        together.wait(60)
        for _ in range(5):
            assert_array_equal(array[...], values)

    workers = [context.Process(target=read) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 3
    assert_array_equal(array[...], values)
    store.close()
