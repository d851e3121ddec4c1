"""Zip files as people make them, read in place."""

import asyncio
import contextlib
import io
import pickle
import re
import struct
import zipfile

import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import shardwise
from shardwise.conversion.survey import node_at
from shardwise.errors import CorruptDataError, ReadOnlyError, StoreError
from shardwise.store.zip import inflating
from shardwise.tools.comparison import compare
from tests.service.running import Running, until
from tests.trust.samples import in_memory
from tests.writing.helpers import counting, create, files, reopen

pytestmark = pytest.mark.filterwarnings("ignore:Duplicate name")
VALUES = counting((64, 64))


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = zarr.create_group(folder := tmp_path_factory.mktemp("tree"))
    root.create_array("é/a", shape=(96, 64), dtype="i4", chunks=(8, 8), shards=(32, 32))[:64] = (
        VALUES
    )
    root.create_array("b", data=VALUES, chunks=(32, 64))
    return files(folder)


def zipped(members, method=zipfile.ZIP_STORED, spell=str, zip64=False, seekable=True):
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise OSError

    with zipfile.ZipFile(file := (io.BytesIO if seekable else Pipe)(), "w", method) as archive:
        archive.comment = b"made by a test"
        for name, data in members.items():
            with archive.open(spell(name), "w", force_zip64=zip64) as member:
                member.write(data)
    return file.getvalue()


MAKERS = {
    "stored": zipped,
    "deflated": lambda tree: zipped(tree, zipfile.ZIP_DEFLATED),
    "zip64": lambda tree: zipped(tree, zip64=True),
    "streamed": lambda tree: zipped(tree, zipfile.ZIP_DEFLATED, seekable=False),
    "windows": lambda tree: zipped(tree, spell=lambda name: ".\\" + name.replace("/", "\\")),
    "self-extracting": lambda tree: b"#!/bin/sh\n" + zipped(tree),
    "finder": lambda tree: zipped(
        {"top.zarr/": b"", "__MACOSX/top.zarr/._zarr.json": b"\0", "top.zarr/.DS_Store": b"\0"}
        | {f"top.zarr/{name}": data for name, data in tree.items()},
        zipfile.ZIP_DEFLATED,
    ),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("where", ["disk", "s3", "gcs", "http"])
def test_a_hierarchy_is_read_and_listed(tree, make, where, server, tmp_path):
    (tmp_path / "x.ozx").write_bytes(make(tree))
    server.put("data/x.ozx", make(tree))
    url, options = (tmp_path, None) if where == "disk" else getattr(server, where)()
    root = shardwise.open_group(f"{url}/x.ozx", storage_options=options)
    assert (root.keys(), root["é"].keys()) == (["b", "é"], ["a"])
    assert_array_equal(root["b"][...], VALUES)
    inside = pickle.loads(pickle.dumps(reopen((f"{url}/x.ozx/é/a", options), "r")))
    assert_array_equal(inside[60:66, 3], [*VALUES[60:, 3], 0, 0])
    assert len(inside.stored_chunks()) == 64
    assert shardwise.verify(f"{url}/x.ozx", storage_options=options).problems == []
    with pytest.raises(ReadOnlyError):
        reopen((f"{url}/x.ozx/b", options))[0, 0] = 1
    with pytest.raises(ReadOnlyError):
        create((f"{url}/x.ozx", options), overwrite=True)
    assert [*server.objects] == ["data/x.ozx"]


def test_a_path_may_name_the_top_folder(tree, tmp_path):
    (tmp_path / "x.zip").write_bytes(MAKERS["finder"](tree))
    assert shardwise.open(tmp_path / "x.zip/top.zarr").keys() == ["b", "é"]
    assert shardwise.open(tmp_path / "x.zip/top.zarr/b")[0, 0] == 1


def test_of_a_name_that_appears_twice_the_last_counts(tmp_path):
    with zarr.storage.ZipStore(tmp_path / "x.zip", mode="w") as store:
        array = zarr.create_array(store, data=VALUES)
        array.attrs["version"], array[0, 0] = 2, -1
    array = shardwise.open(tmp_path / "x.zip")
    assert (array.attrs, array[0, 0]) == ({"version": 2}, -1)


@pytest.mark.usefixtures("steady")
def test_one_chunk_of_a_large_zip_costs_a_few_requests(server, tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (2048, 2048), "u1")
    zarr.create_array(tmp_path, data=values, chunks=(64, 64), shards=(1024, 1024))
    server.put("data/x.zip", zipped(files(tmp_path) | {f"other/{n}": b"" for n in range(5000)}))
    array = reopen(server.s3("data/x.zip"), "r", max_overfetch=1)
    assert_array_equal(array[:64, :64], values[:64, :64])
    log = server.take_log()
    assert len(log) in (6, 7, 8) and sum(request.sent for request in log) < 300_000
    assert_array_equal(array[64, :64], values[64, :64])
    assert len(server.log) == 2  # the chunk, and the check of the metadata


@pytest.mark.usefixtures("steady")
def test_a_deflated_shard_is_fetched_once(server, tmp_path, monkeypatch):
    monkeypatch.setattr(inflating, "IN_MEMORY", 100)
    zarr.create_array(tmp_path, data=VALUES, chunks=(8, 8), shards=(64, 64))
    server.put("data/x.zip", zipped(files(tmp_path), zipfile.ZIP_DEFLATED))
    array = reopen(server.s3("data/x.zip"), "r", max_overfetch=1)
    assert array[0, 0] == 1
    server.take_log()
    assert array[63, 63] == 64 * 64 and sum(request.sent for request in server.log) < 1000


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_that_is_replaced_or_removed_is_noticed(server, tmp_path, method):
    array = zarr.create_array(tmp_path, shape=(4,), dtype="u1", chunks=(1,), shards=(2,))
    array[:2] = 1
    server.put("data/x.zip", zipped(files(tmp_path), method))
    ours = reopen(server.s3("data/x.zip"), "r")
    assert ours[...].tolist() == [1, 1, 0, 0]
    array[1:] = 2
    server.put("data/x.zip", zipped({"first": b"moves the rest"} | files(tmp_path), method))
    assert (ours[3], ours[1]) == (2, 2)
    del server.objects["data/x.zip"]
    with pytest.raises(StoreError, match="is not there"):
        pickle.loads(pickle.dumps(ours))[...]


def test_no_folder_is_made_where_a_zip_file_is_named(writable):
    url, options = writable
    for name in "x.zip", "x.OZX/a":
        with pytest.raises(ValueError, match=r"cannot be written in place.*`convert`"):
            create((f"{url}/{name}", options))
    with pytest.raises(ValueError, match="cannot be written in place"):
        shardwise.from_dask(da.ones(2), f"{url}/x.zip", storage_options=options)
    with pytest.raises(ValueError, match="cannot be written in place"):
        shardwise.open_group(f"{url}/x.zip", "a", storage_options=options)
    assert shardwise.create_group(url, storage_options=options).keys() == []


def test_a_folder_with_such_a_name_is_a_folder(writable):
    url, options = writable
    shardwise.create_group(url, storage_options=options).create_group("x.zip")
    place = f"{url}/x.zip/a", options
    create(place, data=1)[0, 0] = 2
    assert reopen(place)[0, :2].tolist() == [2, 1]
    assert len(reopen(place).stored_chunks()) == 16


def test_a_web_host_that_answers_for_the_folder_itself(server):
    url, options = server.s3()
    shardwise.create_group(url, storage_options=options).create_array("x.zip", data=[[1]])
    server.put("data/x.zip", b"<html>Index of x.zip</html>")
    assert reopen(server.http("data/x.zip"), "r")[0, 0] == 1


def test_a_remote_folder_with_such_a_name_has_no_checksums_of_a_zip(server, tmp_path):
    shardwise.create_array(tmp_path / "a", data=[1], compressors=None)
    server.load(tmp_path / "a", "data/x.zip")
    url, _ = server.http("data/x.zip")
    assert shardwise.verify(url).without_checksum == 1
    shardwise.convert(url, tmp_path / "copy")
    assert shardwise.open(tmp_path / "copy")[0] == 1


def test_a_zip_on_azure(tree, azure, azurite):
    url, options = azure
    blob = azurite.client().get_blob_client("tests", f"{url.rpartition('/')[2]}.zip")
    blob.upload_blob(zipped({"padding": bytes(1 << 20)} | tree))
    assert shardwise.open(f"{url}.zip/é/a", storage_options=options)[1, 0] == 65


def test_damage_is_named(tree, tmp_path):
    def read(data):
        (path := tmp_path / f"{len(files(tmp_path))}.zip").write_bytes(data)
        return shardwise.open(path)["b"][...]

    with pytest.raises(CorruptDataError, match="unfinished or damaged"):
        read(zipped(tree)[:-100])
    with pytest.raises(StoreError, match="method 12"):
        read(zipped(tree, zipfile.ZIP_BZIP2))
    bomb = bytearray(zipped(tree | {"b/c/0/0": bytes(1 << 24)}, zipfile.ZIP_DEFLATED))
    bomb = bomb.replace(struct.pack("<I", 1 << 24), struct.pack("<I", 100))
    with pytest.raises(CorruptDataError, match=r"b/c/0/0.*more than 100 bytes"):
        read(bomb)


def test_the_service_mounts_one(tree, tmp_path):
    (tmp_path / "x.zip").write_bytes(MAKERS["finder"](tree))
    with Running(f"z={tmp_path / 'x.zip'}") as service:
        until(lambda: service.get("/readyz").status == 200)
        assert service.get("/raw/z/b/c/0/0").body == tree["b/c/0/0"]
        assert service.get("/raw/z/b/c/9/9").status == 404
        assert service.get("/slice/z/b?select=0,:2&format=json").body == b"[1,2]"


def test_converting_one(tree, tmp_path):
    (tmp_path / "x.zip").write_bytes(MAKERS["finder"](tree))
    shardwise.convert(tmp_path / "x.zip", tmp_path / "x", verify=True)
    assert_array_equal(zarr.open_array(tmp_path / "x/b")[...], VALUES)


def test_a_changed_byte_of_a_stored_member_is_damage(tmp_path):
    create(
        tmp_path / "a",
        data=np.arange(8) + 10,
        shape=8,
        dtype="u1",
        chunks=4,
        shards=None,
        compressors=None,
    )
    data = zipped(files(tmp_path / "a")).replace(bytes([10, 11, 12, 13]), bytes([99, 11, 12, 13]))
    (file := tmp_path / "a.zip").write_bytes(data)
    with pytest.raises(CorruptDataError, match="wrong checksum"):
        shardwise.open(file)[...]
    assert "wrong checksum" in shardwise.verify(file).problems[0]


def test_a_member_that_cannot_be_unpacked_hides_no_other(tree, tmp_path):
    (file := tmp_path / "a.zip").write_bytes(zipped(tree))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("packed/zarr.json", tree["b/zarr.json"], zipfile.ZIP_BZIP2)
        archive.writestr("torn/zarr.json", "{")
    group = shardwise.open(file)
    assert group.keys() == ["b", "packed", "torn", "é"] and "torn" in group
    with pytest.warns(UserWarning, match="is left out"):
        assert [name for name, _ in group.members()] == ["b", "é"]


def test_a_read_only_folder_with_such_a_name_stays_so_in_a_pickle(server):
    pytest.importorskip("s3fs")
    url, options = server.s3("data/x.zip")
    theirs = zarr.storage.FsspecStore.from_url(
        url,
        storage_options={"endpoint_url": options["endpoint"], "key": "dummy", "secret": "dummy"},
        read_only=True,
    )
    store = shardwise.open_store(theirs)
    assert not store.writable and not pickle.loads(pickle.dumps(store)).writable


def flips(data, places):
    for at in places:
        for bit in range(8):
            yield data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


@pytest.mark.parametrize("make", ["streamed", "windows"])
def test_no_flipped_bit_gives_other_values_or_passes_for_sound(tmp_path, make):
    """Nothing but the zip can show the damage, as the chunks have no checksum."""
    layout = {"shape": 12, "dtype": "u1", "chunks": 4, "compressors": None}
    zarr.create_array(tmp_path, **layout)[:8] = range(1, 9)
    members = files(tmp_path)
    sound = MAKERS[make]({name: members[name] for name in sorted(members, reverse=True)})
    store = in_memory({})
    name = [*re.finditer(rb"c[/\\]1", sound)][-1].start()
    some = [*flips(sound, range(sound.index(b"PK\3\4", 1), len(sound)))][::23]
    for number, data in enumerate([*some, *flips(sound, range(name - 2, name + 3))]):
        store.put(f"{number}.zip", [data])
        url, is_readable = f"{store.url}/{number}.zip", True
        for at, expected in (4, [5, 6]), (0, [1, 2]), (8, [0, 0]):
            try:
                assert shardwise.open(url)[at : at + 2].tolist() == expected, number
            except shardwise.ShardwiseError:
                is_readable = False
        with contextlib.suppress(shardwise.ShardwiseError):
            assert is_readable or shardwise.verify(url).problems, number


def test_a_damaged_name_is_not_absence_on_a_host(server, tmp_path):
    zarr.create_array(tmp_path, data=VALUES, chunks=(32, 64))
    data = bytearray(zipped(files(tmp_path)))
    data[data.rindex(b"c/1/0") + 4] ^= 8
    server.put("data/x.zip", data)
    array = reopen(server.http("data/x.zip"), "r")
    assert array[0, 0] == 1
    for call in (lambda: array[32], array.stored_chunks):
        with pytest.raises(CorruptDataError, match=r"c/1/8.*list of members"):
            call()


def test_a_damaged_name_does_not_bring_back_an_earlier_entry(tmp_path):
    with zarr.storage.ZipStore(file := tmp_path / "x.zip", mode="w") as store:
        zarr.create_array(store, data=np.arange(1, 3))[0] = 3
    data = bytearray(file.read_bytes())
    data[data.rindex(b"c/0")] ^= 1
    file.write_bytes(data)
    with pytest.raises(CorruptDataError, match="list of members"):
        shardwise.open(file)[0]


async def test_the_checksum_of_a_large_member_is_checked_over_many_ranges(tmp_path):
    body = np.random.default_rng(0).bytes(300_000)
    sound = zipped({"k": body})
    ranges = [(250_000, 300_000), (10, 20), (100_000, 260_000), (0, 15), (20, 100_000)]
    for name, data in {"sound": sound, "damaged": next(flips(sound, [200_000]))}.items():
        (tmp_path / f"{name}.zip").write_bytes(data)
    store = shardwise.open_store(tmp_path / "sound.zip")
    for start, stop in ranges * 2:
        assert await store.read_ranges("k", [(start, stop)]) == [body[start:stop]]
    store = shardwise.open_store(tmp_path / "damaged.zip")
    with pytest.raises(CorruptDataError, match="wrong checksum"):
        for span in ranges:
            await store.read_ranges("k", [span])
    with pytest.raises(CorruptDataError, match="wrong checksum"):
        await store.read_ranges("k", ranges[:1])


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_without_a_version_is_never_read_by_an_old_list(server, tmp_path, method):
    values = np.random.default_rng(0).integers(0, 256, (2, 1 << 18), "u1")
    zarr.create_array(
        tmp_path, data=values, chunks=(1, 1 << 10), shards=(1, 1 << 18), compressors=None
    )
    members, describe = files(tmp_path), server._describe
    server._describe = lambda *_: {}
    server.put("data/x.zip", zipped(members, method))
    array = reopen(server.http("data/x.zip"), "r", max_overfetch=1)
    assert_array_equal(array[:, :4], values[:, :4])
    server.put("data/x.zip", zipped(dict(reversed(members.items())), method))
    assert_array_equal(array[:, 2048:2052], values[:, 2048:2052])
    server.put("data/x.zip", zipped(members | {"c/0/0": members["c/1/0"]}, method))
    assert_array_equal(array[0, :4], values[1, :4])
    server._describe = describe
    assert_array_equal(array[0, 4096:4100], values[1, 4096:4100])


def test_deflate64_is_named_with_a_way_out(tree, tmp_path):
    data = bytearray(zipped(tree, zipfile.ZIP_DEFLATED))
    for mark, offset in (b"PK\3\4", 8), (b"PK\1\2", 10):
        for match in re.finditer(mark, bytes(data)):
            data[match.start() + offset] = 9
    (tmp_path / "x.zip").write_bytes(data)
    with pytest.raises(StoreError, match=r"Deflate64.*unpack the zip file"):
        shardwise.open(tmp_path / "x.zip")


def test_verify_checks_the_members_that_no_array_reads(tree, tmp_path):
    data = zipped(tree | {"notes.txt": b"calibrated"}).replace(b"calibrated", b"calibrates")
    (tmp_path / "x.zip").write_bytes(data)
    assert "notes.txt: damaged member" in shardwise.verify(tmp_path / "x.zip").problems[0]


@pytest.mark.parametrize("where", ["disk", "http"])
@pytest.mark.parametrize("compressors", [None, "crc32c"])
def test_whatever_reads_everything_checks_a_large_member(server, tmp_path, where, compressors):
    values = np.random.default_rng(0).integers(0, 256, (4, 1 << 20), "u1")
    layout = {"chunks": (1, 1 << 18), "shards": -1, "compressors": compressors}
    shardwise.create_group(tmp_path / "g").create_array("a", data=values, **layout)
    members = files(tmp_path / "g")
    (place := tmp_path / "zips").mkdir()
    sound = members["a/c/0/0"]
    # With checksums in the array, only a byte that no chunk takes can go unnoticed.
    members["a/c/0/0"] = sound[: -16 * 16 - 4] + b"unused" + sound[-16 * 16 - 4 :]
    old = b"unused" if compressors else values[2, :16].tobytes()
    for number in range(4):  # a process remembers which members are damaged
        (place / f"{number}.zip").write_bytes(zipped(members).replace(old, old[::-1]))
    server.load(place, "data")
    top = place if where == "disk" else server.http()[0]
    urls = (f"{top}/{number}.zip" for number in range(4))
    assert "wrong checksum" in shardwise.verify(next(urls)).problems[0]
    with pytest.raises(CorruptDataError, match="wrong checksum"):
        shardwise.convert(next(urls), tmp_path / "copy")
    assert not (tmp_path / "copy/a/zarr.json").exists()
    found = compare(node_at(next(urls), None), node_at(tmp_path / "g", None))
    assert "wrong checksum" in str(found.problems)

    async def read_whole():
        await (await shardwise.open_store(next(urls)).read("a/c/0/0")).read()

    with pytest.raises(CorruptDataError, match="wrong checksum"):
        asyncio.run(read_whole())
