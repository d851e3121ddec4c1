"""An open array of zarr-python's is replaced, shrunk or deleted by someone else."""

import asyncio
import dataclasses
import functools
import hashlib
import http.server
import os
import threading
import time

import numpy as np
import obstore.store
import pytest
import zarr
from numpy.testing import assert_array_equal
from zarr.core.chunk_key_encodings import ChunkKeyEncoding

import shardwise
from tests.pipeline.helpers import (
    LAYOUT,
    Mine,
    create,
    lenient,
    read_by_stock,
    stock,
    through_obstore,
)
from tests.writing.helpers import counting

VALUES = counting((8, 8))
LAYOUTS = {
    "sharded": {},
    "v2": {"shards": None, "zarr_format": 2},
    "left to zarr": {"shards": None, "serializer": Mine()},
}


@pytest.fixture(autouse=True)
def may_fall_back():
    with lenient():
        yield


@pytest.fixture(params=["disk", "bucket", "memory", "adapted"])
def store(request, tmp_path, server):
    if request.param == "adapted":
        return zarr.storage.ObjectStore(obstore.store.MemoryStore())
    if request.param == "bucket":
        url, options = server.s3()
        return through_obstore((url, options | {"disable_bulk_delete": True}))
    return tmp_path / "a" if request.param == "disk" else zarr.storage.MemoryStore()


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


@pytest.fixture(params=["used", "only opened"])
def array(request, store, layout):
    array = create(store, **layout)
    with stock():
        zarr.open_array(store)[...] = VALUES
    if request.param == "used":
        assert array[0, 0] == 1
    return array


def assert_refuses(array, error, match):
    for call in (
        lambda: array[7],
        lambda: array.__setitem__(..., 5),
        lambda: array.__setitem__((7, 7), 5),
    ):
        with pytest.raises(error, match=rf"{match}.*open it again"):
            call()


def test_other_values_are_not_decoded_with_the_old_metadata(store, layout, array):
    with stock():
        create(store, overwrite=True, dtype="f4", **layout)[...] = VALUES
    assert_refuses(array, shardwise.MetadataError, "was replaced")
    assert_array_equal(read_by_stock(store), VALUES)


def test_an_array_that_has_gone_does_not_read_as_fill(store, array):
    zarr.core.sync.sync(array.store.delete_dir(""))
    assert_refuses(array, shardwise.NotFoundError, "no longer exists")
    assert zarr.core.sync.sync(array.store.is_empty(""))


def test_nor_do_cells_that_were_cut_off(store, array):
    with stock():
        zarr.open_array(store).resize((4, 8))
    assert_refuses(array, shardwise.MetadataError, "has shrunk")
    assert_array_equal(array[:4], VALUES[:4])
    assert_array_equal(read_by_stock(store), VALUES[:4])


def test_its_own_changes_and_another_writers_growth_pass(store, array):
    array.resize((4, 8))
    array.attrs["a"] = 1
    assert_array_equal(array[...], VALUES[:4])
    array.append(VALUES[4:])
    with stock():
        zarr.open_array(store).append(VALUES)
    array[7] = 0
    assert_array_equal(array[6:], [VALUES[6], [0] * 8])


def test_its_own_resize_passes_whatever_max_age_says(server):
    with lenient(max_age="inf"):
        array = create(through_obstore(server.s3()), shape=(4, 8))
    assert not array[...].any()
    array.resize((8, 8))
    assert not array[...].any()


def test_a_late_reply_from_before_its_own_resize_is_no_shrinking():
    asked, has_resized = asyncio.Event(), asyncio.Event()

    class Slow(zarr.storage.WrapperStore):
        is_armed = False

        async def get(self, key, *arguments, **more):
            found = await super().get(key, *arguments, **more)
            if key == "c/2/0":
                has_resized.set()
            elif key == "zarr.json" and self.is_armed and not asked.is_set():
                asked.set()
                await has_resized.wait()
            return found

    async def program():
        store = Slow(zarr.storage.ObjectStore(obstore.store.MemoryStore()))
        array = await zarr.api.asynchronous.create_array(store, **LAYOUT)
        store.is_armed = True
        early = asyncio.create_task(array.getitem((0, 0)))
        await asked.wait()
        await array.resize((12, 8))
        return await asyncio.gather(early, array.getitem((11, 0)))

    assert asyncio.run(program()) == [0, 0]


@pytest.fixture
def uneven(tmp_path):
    if tuple(map(int, zarr.__version__.split(".")[:2])) < (3, 2):
        pytest.skip("this zarr has no rectilinear grids")
    with zarr.config.set({"array.rectilinear_chunks": True}):
        array = zarr.create_array(tmp_path, data=np.arange(5), chunks=[[2, 3]])
        array.append(np.arange(5, 9))
        yield array


def test_the_check_outlasts_the_setting_that_allows_such_a_grid(tmp_path, uneven):
    array = zarr.open_array(tmp_path)
    uneven.resize(4)
    with (
        zarr.config.set({"array.rectilinear_chunks": False}),
        pytest.raises(shardwise.MetadataError, match="has shrunk"),
    ):
        array[...]


def test_a_rectilinear_grid_may_grow_but_not_change(tmp_path, uneven):
    assert uneven[...].tolist() == [*range(9)]
    zarr.create_array(tmp_path, data=np.arange(5.0), chunks=[[2, 3]], overwrite=True)
    with pytest.raises(shardwise.MetadataError, match="was replaced"):
        uneven[0]


def test_nor_may_the_part_that_has_grown(tmp_path, uneven):
    zarr.create_array(tmp_path, data=np.arange(11), chunks=[[2, 3, 1, 5]], overwrite=True)
    with pytest.raises(shardwise.MetadataError, match="was replaced"):
        uneven[5]


@pytest.mark.parametrize(("has_grown", "rest"), [(False, [0, 0]), (True, [3, 4])])
def test_a_write_up_to_its_edge_keeps_only_what_is_in_the_array(tmp_path, uneven, has_grown, rest):
    uneven.resize(3)
    if has_grown:
        zarr.open_array(tmp_path).resize(5)
    uneven[...] = 7
    uneven.resize(5)
    assert uneven[...].tolist() == [7, 7, 7, *rest]


@pytest.mark.parametrize("length", [0, 1, 2, 4, 5, 8])
def test_its_cells_are_cut_off_one_by_one(tmp_path, uneven, length):
    with stock():
        zarr.open_array(tmp_path).resize(length)
    assert uneven[:length].tolist() == [*range(length)]
    for call in lambda: uneven[length], lambda: uneven.__setitem__(slice(length, None), 7):
        with pytest.raises(shardwise.MetadataError, match="has shrunk"):
            call()


@dataclasses.dataclass(frozen=True)
class Hashed(ChunkKeyEncoding):
    """Keys that do not show where their chunks lie."""

    name = "tests.hashed"

    def encode_chunk_key(self, chunk_coords):
        digest = hashlib.sha256(repr([*map(int, chunk_coords)]).encode()).hexdigest()
        return f"{digest[:2]}/{digest[2:8]}"


@dataclasses.dataclass(frozen=True)
class Hexadecimal(ChunkKeyEncoding):
    name = "tests.hexadecimal"

    def encode_chunk_key(self, chunk_coords):
        return "/".join(f"{at + 10:x}" for at in chunk_coords)

    def decode_chunk_key(self, chunk_key):
        return tuple(int(it, 16) - 10 for it in chunk_key.split("/"))


@pytest.mark.usefixtures("uneven")
def test_a_rectilinear_array_that_only_zarr_can_read_may_grow():
    zarr.registry.register_chunk_key_encoding(Hexadecimal.name, Hexadecimal)
    array = zarr.create_array(
        {}, data=np.arange(5), chunks=[[2, 3]], chunk_key_encoding=Hexadecimal()
    )
    array.append(np.arange(5, 9))
    assert array[...].tolist() == [*range(9)]


@pytest.mark.parametrize("encoding", [Hashed, Hexadecimal])
def test_a_plugins_keys_hide_no_change(tmp_path, encoding):
    zarr.registry.register_chunk_key_encoding(encoding.name, encoding)
    array = create(tmp_path / "0", shape=(4, 8), chunk_key_encoding=encoding())
    array[...] = VALUES[:4]
    array.append(VALUES[4:])
    array[7, 7] = VALUES[7, 7]
    assert_array_equal(array[...], VALUES)
    with stock():
        zarr.open_array(tmp_path / "0").resize((4, 8))
    assert_refuses(array, shardwise.MetadataError, "has shrunk")
    assert_array_equal(array[:4], VALUES[:4])
    with stock():
        create(tmp_path / "0", overwrite=True, dtype="f4", chunk_key_encoding=encoding())
    assert_refuses(array, shardwise.MetadataError, "was replaced")


@pytest.mark.parametrize("chunks", [(2,), [[2, 3, 3]]])
@pytest.mark.parametrize("is_read_between", [False, True])
def test_keys_that_hide_their_place_show_each_resize(tmp_path, request, chunks, is_read_between):
    if isinstance(chunks, list):
        request.getfixturevalue("uneven")
    zarr.registry.register_chunk_key_encoding(Hashed.name, Hashed)
    path = tmp_path / "hashed"
    array = zarr.create_array(path, data=np.arange(8), chunks=chunks, chunk_key_encoding=Hashed())
    array.resize(20)
    if is_read_between:
        assert array[7:10].tolist() == [7, 0, 0]
    with stock():
        zarr.open_array(path).resize(8)
    for call in lambda: array[7:10], lambda: array.__setitem__(19, 1):
        with pytest.raises(shardwise.MetadataError, match="has shrunk"):
            call()
    array.resize(5)
    array[4] = 9
    assert array[...].tolist() == [0, 1, 2, 3, 9]


@pytest.mark.parametrize("first", [4, 2**40])
def test_the_hidden_keys_of_a_vast_array_are_not_all_encoded(tmp_path, first):
    zarr.registry.register_chunk_key_encoding(Hashed.name, Hashed)
    layout = {"shape": (first, 4), "chunks": (2, 2), "chunk_key_encoding": Hashed()}
    array = zarr.create_array(tmp_path / "hashed", dtype="i4", **layout)
    array[0, 0] = 1
    array.resize((2**41, 2**20))
    array[-1, -1] = 2
    assert (array[0, 0], array[-1, -1]) == (1, 2)
    file = tmp_path / "hashed/zarr.json"  # zarr's own resize would visit every chunk
    file.write_text(file.read_text().replace(str(2**20), str(2**19)))
    with pytest.raises(shardwise.MetadataError, match="has shrunk"):
        array[-1, -1]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(("zarr_format", "file"), [(2, ".zarray"), (3, "zarr.json")])
def test_a_data_set_with_consolidated_metadata_alone_is_read(tmp_path, zarr_format, file):
    group = zarr.create_group(tmp_path, zarr_format=zarr_format)
    group.create_array("a", data=VALUES, chunks=(4, 4))
    zarr.consolidate_metadata(tmp_path)
    (tmp_path / "a" / file).unlink()
    array = zarr.open_consolidated(tmp_path)["a"]
    for _ in range(2):
        assert_array_equal(array[...], VALUES)
    shardwise.create_array(tmp_path / "a", data=VALUES / 2, overwrite=True)
    with pytest.raises(shardwise.MetadataError, match="was replaced"):
        array[...]


@pytest.mark.parametrize("old", [2, 3])
@pytest.mark.parametrize("new", ["other format", "group", "nothing"])
def test_other_objects_in_its_folder_do_not_make_it_so(tmp_path, old, new):
    zarr.create_array(tmp_path, data=VALUES, chunks=(4, 4), zarr_format=old)
    array = zarr.open_array(tmp_path)
    if new == "other format":
        zarr.create_array(tmp_path, data=VALUES, zarr_format=5 - old, overwrite=True)
    elif new == "group":
        zarr.create_group(tmp_path, overwrite=True).create_array("a", data=VALUES)
    else:
        (tmp_path / (".zarray" if old == 2 else "zarr.json")).unlink()
    with pytest.raises(shardwise.ShardwiseError, match="open it again"):
        array[...]


def test_fresh_metadata_on_a_plain_web_host_is_no_replacement(tmp_path):
    zarr.create_array(tmp_path, shape=4, chunks=2, dtype="u1")[:2] = 1
    os.utime(tmp_path / "zarr.json", (time.time() + 600,) * 2)  # as by a clock that is ahead
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as host:
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        try:
            for library in shardwise, zarr:
                array = library.open_array(f"http://127.0.0.1:{host.server_port}", mode="r")
                assert array[...].tolist() == [1, 1, 0, 0]
        finally:
            host.shutdown()
