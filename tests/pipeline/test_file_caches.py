"""fsspec's `simplecache` and `filecache` fill their files in place, in sight of other reads."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest
import zarr
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from numpy.testing import assert_array_equal
from zarr.storage import FsspecStore, LocalStore, WrapperStore

import shardwise
from shardwise.store.zarr.adapter import ZarrAdapter
from tests.pipeline.helpers import Mine, create, lenient, read_by_stock, stock, through_s3fs
from tests.writing.helpers import counting

VALUES = counting((8, 8))
ONE_CHUNK = {"chunks": (8, 8), "shards": None}
pytestmark = pytest.mark.filterwarnings("ignore:.*asynchronous=True")


class SlowDownloads(LocalFileSystem):
    """Pauses in the middle of each chunk's download."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.halfway, self.may_go_on = threading.Event(), threading.Event()

    def get_file(self, source, target, **_):
        data = Path(source).read_bytes()
        Path(target).write_bytes(data[: len(data) // 2])
        if "/c/" in source:
            self.halfway.set()
            self.may_go_on.wait(0.5)
        Path(target).write_bytes(data)


@pytest.fixture
def folder(tmp_path):
    with stock():
        create(tmp_path / "a", **ONE_CHUNK)[...] = VALUES
    return tmp_path / "a"


@pytest.mark.parametrize("protocol", ["simplecache", "filecache"])
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("fields", [None, "x"], ids=["native", "left to zarr"])
def test_a_read_waits_for_the_download_of_its_object(tmp_path, protocol, is_wrapped, fields):
    folder, values = tmp_path / "a", VALUES.view([("x", "int32")])
    with stock():
        zarr.create_array(folder, data=values, **ONE_CHUNK)
    slow, path = SlowDownloads(), str(folder)
    fs = fsspec.filesystem(protocol, fs=slow, cache_storage=str(tmp_path / "cache"))
    if is_wrapped:
        fs, path = DirFileSystem(str(tmp_path), fs), "a"
        fs.async_impl = False
    store = FsspecStore(AsyncFileSystemWrapper(fs, asynchronous=True), read_only=True, path=path)
    with lenient(), ThreadPoolExecutor(1) as pool:
        one, other = (zarr.open_array(store, mode="r", zarr_format=3) for _ in "ab")
        first = pool.submit(one.get_basic_selection, ..., fields=fields)
        assert slow.halfway.wait(10), first.result()
        assert_array_equal(other.get_basic_selection(..., fields=fields).view("int32"), VALUES)
        assert_array_equal(first.result().view("int32"), VALUES)


def test_a_cancelled_read_leaves_no_half_file_in_the_cache(tmp_path):
    class Remote(AsyncFileSystem):
        async def _get_file(self, source, target, **_):
            Path(target).write_bytes(b"ha")
            halfway.set()
            await asyncio.sleep(0.2)
            Path(target).write_bytes(b"half and half")

    async def main():
        fs = fsspec.filesystem("simplecache", fs=Remote(), cache_storage=str(tmp_path))
        adapter = ZarrAdapter(FsspecStore(fs), asyncio.get_running_loop())
        first = asyncio.create_task(adapter.read("key"))
        await asyncio.wait_for(halfway.wait(), 10)
        first.cancel()
        await asyncio.wait([first])
        return await (await adapter.read("key")).read()

    halfway = asyncio.Event()
    assert asyncio.run(main()) == b"half and half"


class Torn(WrapperStore):
    """Gives half of the metadata so many times, as while another process writes it."""

    times = 0

    async def get(self, key, prototype, byte_range=None):
        found = await super().get(key, prototype, byte_range)
        if key == "zarr.json" and self.times:
            self.times -= 1
            return found[: len(found) // 2]
        return found


def test_metadata_that_is_half_written_is_read_again(folder):
    array = zarr.open_array(store := Torn(LocalStore(folder, read_only=True)), mode="r")
    store.times = 2
    assert_array_equal(array[...], VALUES)
    store.times = -1  # for good
    with pytest.raises(shardwise.ShardwiseError, match="replaced after it was opened"):
        array[...]


def test_a_users_store_may_have_a_file_system_of_another_kind(folder):
    class Own(LocalStore):
        fs = object()

    assert_array_equal(zarr.open_array(Own(folder), mode="r")[...], VALUES)


def behind_a_cache(place, storage, values=VALUES, **layout):
    theirs = through_s3fs(place)
    with stock():
        zarr.create_array(theirs, data=values, overwrite=True, **ONE_CHUNK | layout)
    options = {"s3": theirs.fs.storage_options, "simplecache": {"cache_storage": storage}}
    return zarr.open_array(f"simplecache::{place[0]}", mode="r+", storage_options=options)


def test_writes_that_go_past_the_cache_are_seen(minio, tmp_path):
    theirs = through_s3fs(minio)
    with lenient(single_writer=True):
        array = behind_a_cache(minio, str(tmp_path))
        array[0], array[1] = -1, -2
        array.append(VALUES)
        assert array[[0, 1, 2, 8], 0].tolist() == [-1, -2, 17, 1]
        assert_array_equal(read_by_stock(theirs), array[...])
        array[:8] = 0
        assert not array[:8].any()
        zarr.create_array(array.store, shape=2, dtype="u1", overwrite=True)[...] = 5
    assert read_by_stock(theirs).tolist() == [5, 5]


@pytest.mark.parametrize("by_zarr", [True, False])
def test_a_write_merges_with_no_copy_of_what_zarr_has_deleted(minio, tmp_path, by_zarr):
    array = behind_a_cache(minio, str(tmp_path))
    assert_array_equal(array[...], VALUES)
    with lenient(single_writer=True):
        new = create(array.store, **ONE_CHUNK, overwrite=True)
        (new if by_zarr else shardwise.open_array(new.store, "r+", single_writer=True))[0, 0] = -1
    assert read_by_stock(through_s3fs(minio)).sum() == -1


def test_a_write_that_is_left_to_zarr_is_seen(minio, tmp_path):
    array = behind_a_cache(minio, str(tmp_path))
    with lenient(single_writer=True):
        array = create(array.store, **ONE_CHUNK, serializer=Mine(), overwrite=True)
        array[0], array[1] = -1, -2
        assert array[:3, 0].tolist() == [-1, -2, 0]


def test_a_write_is_refused_if_its_copy_cannot_be_dropped(minio, tmp_path):
    fixed, other = str(tmp_path / "fixed"), str(tmp_path / "other")
    behind_a_cache(minio, fixed)[...]
    with lenient(single_writer=True), pytest.raises(shardwise.StoreError, match="read-only cache"):
        behind_a_cache(minio, [fixed, other])[0] = -1
    assert_array_equal(read_by_stock(through_s3fs(minio)), VALUES)


def test_part_of_a_large_shard_is_read_though_the_cache_takes_no_suffix(minio, tmp_path):
    values = np.random.default_rng(0).integers(0, 2**31, (1024, 1024), "int32")
    layout = {"chunks": (64, 64), "shards": (1024, 1024)}
    array = behind_a_cache(minio, str(tmp_path), values, **layout)
    assert_array_equal(array[100:110, 5], values[100:110, 5])


@pytest.mark.parametrize("shards", [None, (8, 8), {"shape": (8, 8), "index_location": "start"}])
@pytest.mark.parametrize("serializer", ["auto", Mine()], ids=["native", "left to zarr"])
def test_a_copy_that_another_process_is_filling_gives_no_values(
    minio, tmp_path, shards, serializer
):
    store = behind_a_cache(minio, str(tmp_path)).store
    layout = {"chunks": (4, 4) if shards else (8, 8), "shards": shards, "compressors": None}
    with lenient(single_writer=True):
        array = create(store, **layout, serializer=serializer, overwrite=True)
        array[...] = VALUES
        assert_array_equal(array[...], VALUES)
        whole = (copy := tmp_path / store.fs.hash_name(f"{store.path}/c/0/0")).read_bytes()
        for size in 0, 1, len(whole) // 2, len(whole) - 1:
            copy.write_bytes(whole[:size])
            with pytest.raises((shardwise.CorruptDataError, ValueError)):
                array[...]
