"""An array is created, replaced, grown and shrunk whole, and open handles notice."""

import asyncio
import contextlib
import errno
import itertools
import json
import math
import shutil
import threading
import time
from unittest import mock

import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import shardwise
from shardwise import MetadataError, StoreError, aio
from shardwise.nodes import claim, replacing
from shardwise.nodes.claim import MARKER
from shardwise.storage.folders import DiskFolder
from shardwise.storage.local import LocalStorage
from shardwise.store.local.store import LocalStore
from tests.service.running import until
from tests.support.objects import error
from tests.support.tuning import tune
from tests.writing.helpers import counting, create, files, reopen, traffic

OLD, NEW = counting((8, 8)), -counting((8, 8), "float32")
KEYS = {"data/zarr.json", *(f"data/c/{y}/{x}" for y in "01" for x in "01")}
FULL = error(403, "QuotaExceeded")


def replace(place, values=NEW):
    return create(place, dtype=values.dtype, shape=values.shape, data=values, overwrite=True)


@pytest.mark.parametrize("use", ["read", "write a shard", "write a cell", "append", "resize"])
def test_a_handle_of_a_replaced_array_is_refused_until_it_is_refreshed(writable, use):
    old = create(writable, data=OLD)
    old[...]
    replace(writable)
    with pytest.raises(MetadataError, match=r"replaced.*refresh\(\)"):
        {
            "read": lambda: old[...],
            "write a shard": lambda: old.write(np.s_[:4, :4], 1),
            "write a cell": lambda: old.write((0, 0), 1),
            "append": lambda: old.append(OLD),
            "resize": lambda: old.resize((2, 2)),
        }[use]()
    old.refresh()
    assert_array_equal(old[...], NEW, strict=True)


def test_a_handle_carries_on_after_growth_and_stops_after_a_shrink(writable):
    array, other = create(writable, data=OLD), reopen(writable)
    other.append(OLD)
    other.attrs["a"] = 1
    assert_array_equal(array[...], OLD)
    with pytest.raises(MetadataError, match="would erase"):
        array.resize((10, 8))
    other.resize((4, 8))
    with pytest.raises(MetadataError, match="shrunk"):
        array[...]


@pytest.mark.usefixtures("steady")
def test_the_check_goes_out_beside_the_first_request(server):
    create(server.s3(), data=OLD)
    array, server.latency, server.most_in_flight = reopen(server.s3()), 0.05, 0
    server.take_log()
    array[:4, :4]
    assert traffic(server, metadata=True) == ["GET c/0/0", "GET zarr.json"]
    assert server.most_in_flight == 2


@pytest.mark.usefixtures("steady")
async def test_concurrent_reads_share_a_check_and_max_age_spares_it(server):
    url, options = server.s3()
    create((url, options), data=OLD)
    array = await aio.open_array(url, storage_options=options, max_age=math.inf)
    server.latency = 0.05
    server.take_log()
    await asyncio.gather(*(array.read((y, x)) for y in (0, 4) for x in (0, 4)))
    assert traffic(server, metadata=True).count("GET zarr.json") == 1
    await array.read((0, 0))
    assert not server.take_log()


def test_a_retried_write_does_not_land_in_the_array_that_came_meanwhile(server):
    old = create(server.s3(), data=OLD)
    replacer = threading.Thread(target=replace, args=(server.gcs(),))

    def throttle_until_replaced(request):
        if request.bucket.startswith("s3"):
            if replacer.ident is None:
                replacer.start()
            return 503 if replacer.is_alive() else None

    server.inject(throttle_until_replaced, method="PUT", key="data/c/0/0", times=None)
    with pytest.raises((MetadataError, FileNotFoundError)):
        old[:4, :4] = 1
    replacer.join()
    assert_array_equal(reopen(server.gcs())[...], NEW)


@pytest.mark.usefixtures("steady")
@pytest.mark.parametrize("shards", [(4, 4), None])
@pytest.mark.parametrize("kind", ["s3", "http"])
def test_an_array_that_is_made_again_during_a_read_shows_no_gap(server, kind, shards):
    def absent_with_its_array(request):
        time.sleep(0.4)  # the grace that whoever deletes an array leaves to its readers
        metadata, server.second = server.objects["data/zarr.json"], server.second + 2
        server.objects["data/zarr.json"] = metadata._replace(second=server.second - 1)
        return error(404, "NoSuchKey")

    server.second = int(time.time())
    create(server.s3(), data=OLD, shards=shards)
    server.second += 1
    array = reopen(getattr(server, kind)(), "r")
    server.inject(absent_with_its_array, key="data/c/0/0")
    assert_array_equal(array[:2, :2], OLD[:2, :2])


@pytest.mark.parametrize(
    ("shards", "owner", "step"),
    [((128, 128), LocalStorage, "open"), (None, LocalStore, "get_many")],
)
def test_an_array_that_is_made_again_during_a_read_shows_no_gap_on_disk(
    tmp_path, monkeypatch, shards, owner, step
):
    def absent_with_its_array(*arguments):
        monkeypatch.undo()
        for key in (stored := files(tmp_path)):
            (tmp_path / key).unlink()
        found = getattr(owner, step)(*arguments)
        time.sleep(0.02)  # for the file system's clock to move on
        for key, data in stored.items():
            (tmp_path / key).write_bytes(data)
        return found

    values = counting((128, 128))
    create(tmp_path, data=values, shape=values.shape, chunks=64, shards=shards)
    array = reopen(tmp_path, "r")
    monkeypatch.setattr(owner, step, absent_with_its_array)
    assert_array_equal(array[:2, :2], values[:2, :2])
    assert getattr(owner, step) is not absent_with_its_array


@pytest.mark.parametrize("size", [7 << 20, 9 << 20], ids=["buffered", "streamed"])
def test_an_upload_is_broken_off_when_its_array_is_withdrawn(server, size):
    """The shard is larger than what the sockets hold, so the client can still take it back."""
    array = create(
        server.s3(), shape=size, dtype="u1", chunks=1 << 20, shards=size, compressors=None
    )
    uploads, has_failed = [], threading.Event()

    async def withdraw_and_stall(request):
        if (request.method, request.key) == ("PUT", "data/c/0"):
            uploads.append(request.connection)
            del server.objects["data/zarr.json"]
            await asyncio.to_thread(has_failed.wait, 3)

    server.before_body = withdraw_and_stall
    with pytest.raises(FileNotFoundError, match="no longer exists"):
        array[...] = 1
    has_failed.set()
    until(lambda: server.objects or uploads[0] not in server.open_connections)
    assert not server.objects


def test_an_append_is_broken_off_when_another_writer_takes_over(server):
    size = 9 << 20
    layout = {"chunks": (1, 1 << 20), "shards": (1, size), "compressors": None}
    array = create(server.s3(), shape=(0, size), dtype="u1", **layout)
    uploads, has_failed = [], threading.Event()

    async def take_over_and_stall(request):
        if (request.method, request.key) == ("PUT", "data/c/0/0"):
            uploads.append(request.connection)
            server.put(f"data/{MARKER}", b'{"run": "another", "renewal": 1}')
            await asyncio.to_thread(has_failed.wait, 3)

    server.before_body = take_over_and_stall
    with pytest.raises(StoreError, match="took this one's turn"):
        array.append(np.ones((1, size), "u1"))
    has_failed.set()
    until(lambda: "data/c/0/0" in server.objects or uploads[0] not in server.open_connections)
    assert "data/c/0/0" not in server.objects


def test_an_array_that_is_made_again_during_every_attempt_gives_no_fill(server):
    def absent_with_its_array(request):
        server.second += 2
        server.put("data/zarr.json", server.get("data/zarr.json"))
        return error(404, "NoSuchKey")

    def after_the_shard(request):
        time.sleep(0.02)
        absent_with_its_array(request)

    server.second = int(time.time())
    create(server.s3(), data=OLD)
    array = reopen(server.s3(), "r")
    server.inject(after_the_shard, key="data/zarr.json", times=None)
    server.inject(absent_with_its_array, key="data/c/0/0", times=None)
    with pytest.raises(StoreError, match="again and again"):
        array[:2, :2]


def test_a_long_read_of_a_sparse_array_outlasts_rewrites_of_the_same_attributes(server):
    def rewrite_at_every_fifth(request):
        if next(asked) % 5 == 0:
            server.second += 2
            server.put("data/zarr.json", server.get("data/zarr.json"))

    server.second, asked = int(time.time()), itertools.count()
    create(server.s3(), shape=(8, 32), fill_value=7)
    array = reopen(server.s3(), "r")
    server.inject(rewrite_at_every_fifth, times=None)
    assert (array[...] == 7).all()


def test_a_replacement_that_was_deleted_during_a_pause_is_not_acknowledged(tmp_path, monkeypatch):
    async def after_a_rival(folder, staged, roots, real=DiskFolder.move_up):
        if roots:
            shutil.rmtree(tmp_path / "a")
        await real(folder, staged, roots)

    create(tmp_path / "a", data=OLD)
    monkeypatch.setattr(DiskFolder, "move_up", after_a_rival)
    with pytest.raises(StoreError, match="taken over"):
        replace(tmp_path / "a")


async def test_deleting_on_a_full_disk_ends_a_paused_writers_claim(tmp_path, monkeypatch):
    async def refuse(*_):
        raise StoreError(errno.ENOSPC, "no space left")

    async def after_a_look(*arguments, real=replacing.withdraw):
        markers.append((tmp_path / "a" / MARKER).exists())
        await real(*arguments)

    markers, root = [], await aio.create_group(tmp_path)
    await root.create_array("a", data=OLD)
    (tmp_path / "a" / MARKER).write_text('{"creating": 3, "run": "paused", "renewal": 1}')
    tune(lease=0.05)
    monkeypatch.setattr(claim, "swap_if_possible", refuse)
    monkeypatch.setattr(replacing, "withdraw", after_a_look)
    await root.delitem("a")
    assert markers == [False] and not (tmp_path / "a").exists()


@pytest.fixture
def full_bucket(server):
    """A group that takes no marker, and whose array `a` has that of a paused writer."""
    url, options = server.s3()
    (root := shardwise.create_group(url, storage_options=options)).create_array("a", data=OLD)
    server.put(f"data/a/{MARKER}", b'{"creating": 3, "run": "paused", "renewal": 1}')
    tune(lease=0.05)
    server.inject(FULL, method="PUT", times=None)
    return root


@pytest.mark.parametrize("fault", ["lost", "reset", 503])
def test_deleting_in_a_full_bucket_survives_a_fault(server, full_bucket, fault):
    server.inject(fault, method="DELETE", key=f"*{MARKER}")
    del full_bucket["a"]
    assert server.objects.keys() == {"data/zarr.json"}


@pytest.mark.parametrize(("method", "fault"), [("PUT", FULL), ("DELETE", 503)])
def test_deleting_in_a_full_bucket_spares_a_rivals_new_marker(server, full_bucket, method, fault):
    def take_over(_):
        server.put(f"data/a/{MARKER}", rival)
        return fault

    rival = b'{"creating": 3, "run": "rival", "renewal": 1}'
    server.clear_faults()
    server.inject(take_over, method=method, key=f"*{MARKER}")
    server.inject(FULL, method="PUT", times=None)
    with pytest.raises(StoreError, match="another writer has taken over"):
        del full_bucket["a"]
    assert server.get(f"data/a/{MARKER}") == rival
    assert_array_equal(full_bucket["a"][...], OLD)


def test_a_data_set_with_only_consolidated_metadata_is_checked_by_that(tmp_path):
    xr.Dataset({"v": (("y", "x"), OLD)}).to_zarr(tmp_path, zarr_format=2, consolidated=True)
    (tmp_path / "v/.zarray").unlink()
    array = shardwise.open_group(tmp_path)["v"]
    assert_array_equal(array[...], OLD)
    copy = tmp_path / ".zmetadata"
    copy.write_text(copy.read_text().replace("<i4", "<f4") + " ")
    with pytest.raises(MetadataError, match="replaced"):
        array[...]


def test_creating_sends_each_byte_once_and_the_metadata_last(server):
    create(server.s3(), data=OLD)
    puts = [r.key for r in server.take_log() if r.method == "PUT" and MARKER not in r.key]
    assert sorted(puts) == sorted(KEYS) and puts[-1] == "data/zarr.json"
    assert server.objects.keys() == KEYS


def test_replacing_on_disk_renames(tmp_path, monkeypatch):
    create(tmp_path, data=OLD)
    staged, withdraw = {}, replacing.withdraw

    def note_inodes(claim):
        staged.update({it.parts[-2:]: it.stat().st_ino for it in tmp_path.glob(".*/c/*/*")})
        return withdraw(claim)

    monkeypatch.setattr(replacing, "withdraw", note_inodes)
    replace(tmp_path)
    assert len(staged) == 4
    assert staged == {it.parts[-2:]: it.stat().st_ino for it in tmp_path.glob("c/*/*")}


@pytest.mark.parametrize("habit", [{}, {"largest_copy": 10}, {"copies": False}])
@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_replacing_in_a_bucket_copies_there_if_it_can(server, kind, habit):
    create(place := getattr(server, kind)(), data=OLD)
    vars(server).update(habit)
    server.take_log()
    replace(place)
    sent_again = {r.key for r in server.take_log() if r.received and r.key in KEYS}
    assert sent_again == (KEYS if habit else set())
    assert_array_equal(reopen(place)[...], NEW, strict=True)
    assert server.objects.keys() == KEYS


@pytest.mark.parametrize("after", range(5))
def test_a_quota_leaves_the_old_array_and_nothing_else(server, after):
    create(server.s3(), data=OLD)
    server.inject(FULL, method="PUT", key="data/.*partial/*", times=None, after=after)
    with pytest.raises(StoreError):
        replace(server.s3())
    assert_array_equal(reopen(server.s3())[...], OLD)
    assert server.objects.keys() == KEYS


def test_a_replacement_that_fails_halfway_says_how_to_finish(server):
    create(server.s3(), data=OLD)
    server.inject(FULL, method="PUT", key="data/c/1/*", times=None)
    with pytest.raises(StoreError) as failure:
        replace(server.s3())
    assert "mode='r+'" in failure.value.__notes__[0]
    server.clear_faults()
    with pytest.raises(FileNotFoundError, match=r"mode='r\+'"):
        reopen(server.s3(), "r")
    assert_array_equal(reopen(server.s3(), "r+")[...], NEW)
    assert server.objects.keys() == KEYS


@pytest.mark.parametrize("key", ["c/1/1", "zarr.json"])
def test_an_object_that_cannot_be_deleted_leaves_the_old_array_or_the_new(server, key):
    create(server.s3(), data=OLD)
    server.inject(error(409, "SnapshotsPresent"), method="DELETE", key=f"data/{key}", times=None)
    sparse = NEW * (np.arange(8) < 4)[:, None] + 0
    if key == "zarr.json":
        with pytest.raises(StoreError):
            replace(server.s3(), sparse)
    else:
        replace(server.s3(), sparse)
    assert_array_equal(reopen(server.s3(), "r")[...], OLD if key == "zarr.json" else sparse)


def test_a_shrink_that_fails_erases_nothing_inside_and_shows_nothing_later(server):
    array = create(server.s3(), data=OLD)
    server.inject(403, key="data/c/*", times=None)
    with pytest.raises(StoreError):
        array.resize((3, 8))
    server.clear_faults()
    assert_array_equal((array := reopen(server.s3()))[...], OLD[:3])
    array.resize((8, 8))
    assert_array_equal(array[...], OLD * (np.arange(8) < 3)[:, None])


def test_growing_hides_what_another_tool_left_beyond_the_shape(tmp_path):
    create(tmp_path, data=OLD)
    document = json.loads((tmp_path / "zarr.json").read_text())
    (tmp_path / "zarr.json").write_text(json.dumps(document | {"shape": [3, 5]}))
    reopen(tmp_path).resize((8, 8))
    assert_array_equal(zarr.open_array(tmp_path)[...], np.pad(OLD[:3, :5], [(0, 5), (0, 3)]))


def test_appending_leaves_plain_metadata_and_no_marker(tmp_path):
    array = create(tmp_path, data=OLD)
    array.append(OLD)
    with array.appender() as frames:
        frames.append(OLD)
    assert files(tmp_path)["zarr.json"].endswith(b"}") and MARKER not in files(tmp_path)


def test_a_held_write_does_not_land_in_a_shape_that_shrank_meanwhile(server):
    array = create(server.s3(), data=OLD, chunks=(8, 8), shards=None)
    shrinking = threading.Thread(target=array.resize, args=[(1, 8)])
    is_swapping, is_held = threading.Event(), threading.Event()
    server.inject(
        lambda _: is_swapping.set() or (is_held.wait() and None), method="PUT", key="*/zarr.json"
    )
    with pytest.raises(MetadataError, match="shrunk"), array.batch():
        shrinking.start()
        is_swapping.wait()
        array[5] = 7
        is_held.set()
        shrinking.join()
    assert_array_equal(reopen(server.s3())[...], OLD[:1])


@pytest.fixture
def dying(monkeypatch):
    """Makes a step of a replacement fail, and its cleaning up too, as if the writer were killed."""

    @contextlib.contextmanager
    def at(step):
        with monkeypatch.context() as patch, pytest.raises(StoreError):
            patch.setattr(replacing, step, mock.Mock(side_effect=StoreError("killed")))
            yield

    return at


def test_a_member_of_a_half_replaced_group_says_how_to_finish(tmp_path, dying):
    shardwise.create_group(tmp_path / "new").create_array("a", data=NEW)
    shardwise.create_group(group := tmp_path / "root/g").create_array("a", data=OLD)
    with dying("_move_up"):
        shardwise.convert(tmp_path / "new", group, overwrite=True)
    with pytest.raises(FileNotFoundError, match=r"lies in .*to finish it"):
        shardwise.open_array(group / "a")
    assert_array_equal(shardwise.open_array(group / "a", "r+")[...], NEW)


def test_a_new_member_first_finishes_the_replacement_of_its_group(tmp_path, dying):
    shardwise.create_group(tmp_path / "new").create_array("a", data=NEW)
    shardwise.create_group(group := tmp_path / "g").create_array("a", data=OLD)
    with dying("clear"):
        shardwise.convert(tmp_path / "new", group, overwrite=True)
    shardwise.create_array(group / "mask", data=OLD)
    assert sorted(zarr.open_group(group)) == ["a", "mask"] and MARKER not in files(group)


def test_a_withdrawn_v2_group_has_no_consolidated_metadata_left(tmp_path, dying):
    xr.Dataset({"v": ("x", [1, 2])}).to_zarr(tmp_path, zarr_format=2, consolidated=True)
    with dying("clear"):
        shardwise.create_group(tmp_path, overwrite=True)
    assert files(tmp_path).keys().isdisjoint({".zgroup", ".zmetadata"})


def test_a_v2_group_that_cannot_be_withdrawn_stays_consolidated(tmp_path, server):
    xr.Dataset({"v": ("x", [1, 2])}).to_zarr(tmp_path, zarr_format=2, consolidated=True)
    server.load(tmp_path, "data")
    server.inject(403, method="DELETE", key="data/.zgroup", times=None)
    with pytest.raises(PermissionError):
        shardwise.create_group(server.s3()[0], overwrite=True, storage_options=server.s3()[1])
    assert shardwise.open_group(server.http()[0])["v"][...].tolist() == [1, 2]


def test_a_group_that_may_not_be_made_above_the_url_stays_missing(server):
    server.put("lab/zarr.json", b'{"zarr_format": 3, "node_type": "group"}')
    server.inject(403, method="PUT", key="lab/users/zarr.json", times=None)
    assert_array_equal(create(server.s3("lab/users/me/a"), data=OLD)[...], OLD)


def test_growing_needs_no_right_to_list(server):
    array = create(server.s3(), data=OLD)
    server.inject(403, key="", times=None)
    array.resize((80, 8))
    assert not array[8:].any()


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.filterwarnings("ignore:Consolidated")
def test_a_new_array_belongs_to_the_group_above(tmp_path, zarr_format):
    xr.Dataset({"v": ("x", [1, 2])}).to_zarr(tmp_path, zarr_format=zarr_format, consolidated=True)
    shardwise.create_array(tmp_path / "v", data=[0, 4], dimension_names=["x"], overwrite=True)
    shardwise.create_array(tmp_path / "a/b/c", data=OLD)
    assert xr.open_zarr(tmp_path, consolidated=True).v.values.tolist() == [0, 4]
    for consolidated in True, False:
        array = zarr.open_group(tmp_path, use_consolidated=consolidated)["a"]["b"]["c"]
        assert array.metadata.zarr_format == zarr_format
        assert_array_equal(array[...], OLD)
    with pytest.raises(ValueError, match="cannot hold"):
        shardwise.create_array(tmp_path / "other", data=OLD, zarr_format=5 - zarr_format)


@pytest.mark.filterwarnings("ignore:Consolidated")
def test_converting_one_variable_into_a_v2_data_set_keeps_its_zeros(tmp_path):
    for name, values in ("v2", [9, 9, 9]), ("v3", [0, 1, 0]):
        xr.Dataset({"n": ("x", values)}).to_zarr(tmp_path / name, zarr_format=int(name[1]))
    for way in "overwrite", "resume":
        shardwise.convert(tmp_path / "v3/n", tmp_path / "v2/n", **{way: True})
        assert xr.open_zarr(tmp_path / "v2").n.values.tolist() == [0, 1, 0]


@pytest.mark.parametrize("compressors", ["zstd", "gzip", "blosc", None])
@pytest.mark.parametrize("values", [OLD, NEW, OLD > 3, OLD.astype("M8[s]"), OLD.astype("U2")])
def test_zarr_python_reads_our_v2_arrays(tmp_path, values, compressors):
    shardwise.create_array(tmp_path, data=values, chunks=3, compressors=compressors, zarr_format=2)
    assert_array_equal(zarr.open_array(tmp_path, zarr_format=2)[...], values, strict=True)


def test_a_denial_of_the_opened_group_is_not_taken_for_its_absence(server):
    url, options = server.s3()
    server.put("data/.zgroup", b'{"zarr_format": 2}')
    group = shardwise.open_group(url, "r+", storage_options=options)
    server.inject(403, key="data/.zgroup", times=None)
    with pytest.raises(PermissionError):
        group.create_array("a", data=OLD)
    assert [*server.objects] == ["data/.zgroup"]


def test_automatic_shards_fit_in_one_conditional_request():
    array = shardwise.create_array("memory://capped", shape=2**36, dtype="u1", chunks=2**26)
    assert 2**30 <= array.shards[0] <= 2**31


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.filterwarnings("ignore:Consolidated")
def test_a_stored_array_keeps_its_gaps_in_the_other_format(tmp_path, zarr_format, dtype):
    data = xr.Dataset({"v": ("x", [0, np.nan, 2])})
    encoding = {"v": {"dtype": dtype, "_FillValue": -9999, "scale_factor": 0.5}}
    data.to_zarr(tmp_path / "from", zarr_format=5 - zarr_format, encoding=encoding)
    xr.Dataset().to_zarr(tmp_path / "to", zarr_format=zarr_format)
    shardwise.create_array(tmp_path / "to/v", data=shardwise.open_array(tmp_path / "from/v"))
    assert_array_equal(xr.open_zarr(tmp_path / "to").v, data.v)


def test_shrinking_without_the_right_to_delete_outlasts_a_lost_reply(server):
    array = create(server.s3(), data=counting((8, 8)))
    server.inject(403, method="DELETE", key="*/c/*", times=None)
    server.inject("lost", method="PUT", key="*/c/1/0")
    array.resize((4, 8))
    array.resize((8, 8))
    assert array[:4].all() and not array[4:].any()
