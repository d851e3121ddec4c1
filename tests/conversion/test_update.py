"""`convert(update=True)`. zarr-python and xarray write the sources, and read the copies."""

import asyncio
import contextlib
import errno
import functools
import itertools
import json
import os
import shutil
import threading
from unittest.mock import Mock

import icechunk
import numpy as np
import pytest
import xarray
import zarr
from click.testing import CliRunner

import shardwise
from shardwise.cli import commands
from shardwise.concurrency import runtime
from shardwise.conversion.plan import ConversionPlan
from shardwise.conversion.runner import Runner
from shardwise.conversion.updating import Update
from shardwise.errors import InvalidArgumentError
from shardwise.nodes import growth, recovery
from shardwise.nodes.claim import MARKER, Claim
from shardwise.nodes.commit import Commit
from shardwise.storage.opening import resolve
from tests.conversion.helpers import (
    assert_holds,
    by_zarr,
    counting,
    document,
    files,
    image,
    v2_array,
)
from tests.support.tuning import tune

LAYOUT = {"shard": {"time": 4, "y": 4}}


def days(first, count):
    time = np.arange(first, first + count)
    values = (time[:, None, None] * 100 + np.arange(48).reshape(8, 6)).astype("f4")
    return xarray.Dataset({"tas": (("time", "y", "x"), values)}, {"time": time}, {"title": "A run"})


def start(src, count=10, **how):
    encoding = {"tas": {"chunks": (1, 4, 6)}, "time": {"chunks": (2,)}}
    days(0, count).to_zarr(src, encoding=encoding, **how)


def add(src, first, count=1):
    days(first, count).to_zarr(src, append_dim="time")


def objects(folder):
    found = (it for it in folder.rglob("[0-9]*") if it.is_file())
    return {it.relative_to(folder).as_posix(): it.stat().st_ctime_ns for it in found}


def updated(src, dst, **options):
    """Returns the objects that were written or deleted."""
    before = objects(dst)
    shardwise.convert(src, dst, update=True, **options)
    assert not [*dst.rglob(".shardwise-[ut]*"), *dst.rglob("*-partial")]
    return {key for key, _ in before.items() ^ objects(dst).items()}


def forget(copy):
    for ledger in copy.rglob(".shardwise-source.json"):
        ledger.unlink()  # as an earlier release left it


def assert_level(src, dst):
    assert shardwise.verify(dst, against=src).problems == []
    for consolidated in True, False:
        copy = xarray.open_zarr(dst, consolidated=consolidated).load()
        xarray.testing.assert_identical(copy, xarray.open_zarr(src, consolidated=False).load())


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("has_ledgers", [True, False])
def test_only_what_changed_or_grew_is_written(src, dst, zarr_format, has_ledgers):
    start(src, zarr_format=zarr_format)
    shardwise.convert(src, dst, **LAYOUT)
    if not has_ledgers:
        forget(dst)
    assert updated(src, dst) == set()
    add(src, 10)
    assert updated(src, dst) == {"tas/c/2/0/0", "tas/c/2/1/0", "time/c/2"}
    assert_level(src, dst)
    tas = zarr.open_array(src / "tas", mode="r+")
    tas[1, 5, 0] = -1
    tas[4] = tas[4]  # written again, but the same
    tas[4:8, :4] = tas.fill_value
    tas[9, 4:] = tas.fill_value
    assert updated(src, dst) == {"tas/c/0/1/0", "tas/c/1/0/0", "tas/c/2/1/0"}
    assert not (dst / "tas/c/1/0/0").exists()
    assert_level(src, dst)
    before = files(dst)
    assert updated(src, dst) == set() and files(dst) == before


@pytest.mark.parametrize("write_v2", [False, True])
def test_attributes_members_and_files_follow(src, dst, write_v2, caplog):
    start(src)
    (src / "notes.txt").write_text("first")
    shardwise.convert(src, dst, write_v2=write_v2, **LAYOUT)
    group = zarr.open_group(src, mode="r+", use_consolidated=False)
    group.attrs.put({})
    group["tas"].attrs["units"] = "K"
    zarr.consolidate_metadata(src)
    days(0, 10).rename(tas="pr").drop_attrs().to_zarr(src, mode="a")
    (src / "notes.txt").write_text("second")
    assert {key.partition("/")[0] for key in updated(src, dst)} == {"pr"}
    assert_level(src, dst)
    del group["pr"]
    zarr.consolidate_metadata(src)
    assert updated(src, dst) == set() and "pr: is not in the source, and stays" in caplog.text
    assert {*xarray.open_zarr(dst, consolidated=True)} == {"tas", "pr"}


@pytest.mark.parametrize("first_is_update", [False, True])
def test_the_layout_that_was_asked_for_holds(src, dst, first_is_update):
    start(src, 2)
    shardwise.convert(src, dst, shard={"time": 6}, compression="gzip:3", update=first_is_update)
    opened = shardwise.open_array(dst / "tas")
    for first in range(2, 8):
        add(src, first)
        written = updated(src, dst)
        copy = zarr.open_array(dst / "tas")
        assert (copy.shards, copy.compressors[0].level) == ((6, 4, 6), 3)
    assert written == {"tas/c/1/0/0", "tas/c/1/1/0", "time/c/1"}
    assert_level(src, dst)
    if first_is_update:  # it was never replaced
        np.testing.assert_array_equal(opened[...], days(0, 2)["tas"])


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("face", ["s3", "http"])
def test_with_nothing_to_do_no_chunk_is_read_and_nothing_written(src, server, face, sharded):
    array = zarr.create_array(
        src, data=counting((64, 64)), chunks=(8, 8), shards=(16, 16) if sharded else None
    )
    server.load(src, "source")
    (url, options), copy = getattr(server, face)("source"), server.s3("copy")

    def convert(**flags):
        source = shardwise.open_store(url, storage_options=options)
        server.take_log()
        shardwise.convert(source, shardwise.open_store(copy[0], storage_options=copy[1]), **flags)
        return server.take_log()

    convert(shard=(32, 32), levels=3, update=face == "http")  # a web host is asked only then
    log = convert(update=True)
    assert {it.method for it in log} <= {"GET", "HEAD"}
    assert not [it for it in log if "/c/" in it.key and it.method == "GET"]
    array[0, 0] = 1000
    server.put("source/c/0/0", (src / "c/0/0").read_bytes())
    log = [it for it in convert(update=True) if "/c/" in it.key]
    assert sorted(it.key for it in log if it.method == "PUT") == [f"copy/{n}/c/0/0" for n in "012"]
    assert {it.key for it in log if it.method == "GET" and it.key.startswith("copy/0")} >= {
        "copy/0/c/0/0"
    }
    assert sharded or not [it for it in log if it.method == "GET" and it.key == "source/c/7/7"]


@pytest.mark.parametrize("how", ["converted", "in place", "labels"])
def test_levels_above_a_change_are_made_again(src, dst, tmp_path, how):
    image(src, "tyx", [(2, 32, 30)], (1, 4, 4))
    options = {"shard": (1, 8, 8), "levels": 3, "labels": how == "labels"}
    shardwise.convert(src, dst, **options | ({"levels": None} if how == "in place" else {}))
    assert len(shardwise.add_levels(dst, 3)) == 2 * (how == "in place")
    base = zarr.open_array(src / "0", mode="r+")
    base[1, 28:, :4] = 9000
    assert updated(src, dst) == {"0/c/1/3/0", "1/c/1/1/0", "2/c/1/0/0"}
    base.append(counting((1, 32, 30)))
    base.append(counting((3, 32, 3)), axis=2)
    base[0, :16] = 0
    updated(src, dst)
    shardwise.convert(src, tmp_path / "anew", **options)
    for level in "012":
        assert_holds(dst / level, by_zarr(tmp_path / "anew" / level))
    assert dict(zarr.open_group(dst).attrs) == dict(zarr.open_group(tmp_path / "anew").attrs)


@pytest.mark.parametrize("seed", range(24))
def test_any_change_under_any_layout_ends_level(src, dst, seed):
    dice = np.random.default_rng(seed)

    def sides(low, high):
        return tuple(dice.integers(low, high, 2).tolist())

    chunks, dtype = sides(1, 9), ["u2", "f8", str][seed % 3]
    shards = None if seed % 2 else (chunks[0] * 2, chunks[1] * 3)
    array = zarr.create_array(src, shape=sides(5, 30), dtype=dtype, chunks=chunks, shards=shards)
    array[...] = counting(array.shape).astype(dtype)
    options = {"chunk": [None, sides(1, 9)][seed % 4 > 1], "write_v2": seed % 5 == 0}
    options["shard"] = ["auto", "none", sides(4, 20), "single"][dice.integers(4)]
    shardwise.convert(src, dst, update=True, **options)
    for _ in range(5):
        if dice.random() < 0.6:
            array.resize(sides(0, 40))
        for value in str(dice.integers(1, 9)), array.fill_value:
            array[tuple(slice(*sorted(sides(0, 40))) for _ in "yx")] = np.array(value).astype(dtype)
        updated(src, dst, verify=seed % 7 == 0)
        np.testing.assert_array_equal(by_zarr(dst), array[...])


def test_maps_that_become_series_by_way_of_a_temporary_array(src, dst):
    array = zarr.create_array(src, data=counting((96, 128, 128), "f4"), chunks=(1, 128, 128))
    options = {"chunk": (96, 4, 4), "shard": (96, 8, 8), "max_memory": "1MiB"}
    shardwise.convert(src, dst, **options)
    array[:, :64] = 0
    array[5, 100:] = 3
    assert len(updated(src, dst, max_memory="1MiB")) == 16 * (8 + 4)
    assert_holds(dst, array[...])


def test_a_large_sparse_array_loses_what_was_erased(src, dst):
    array = zarr.create_array(src, shape=(2048, 2048), dtype="u1", chunks=(1, 2048))
    array[0, 0] = array[0, 2000] = 1
    shardwise.convert(src, dst, chunk=(2048, 1), shard=(2048, 16))
    array[0, 2000] = 0
    assert updated(src, dst) == {"c/0/125"}
    assert shardwise.verify(dst, against=src).ok


def test_a_copy_that_was_changed_or_damaged_is_mended(src, dst):
    start(src)
    shardwise.convert(src, dst, **LAYOUT)
    shardwise.open_array(dst / "tas", "r+")[0, 0, 0] = -5
    (dst / "tas/c/1/1/0").write_bytes(b"damaged")
    data = (dst / "tas/c/1/0/0").read_bytes()
    (dst / "tas/c/1/0/0").write_bytes(b"\0" * 8 + data[8:])
    (dst / "time/c/1").unlink()
    assert updated(src, dst) == {"tas/c/0/0/0", "tas/c/1/1/0", "tas/c/1/0/0", "time/c/1"}
    (dst / "time/.shardwise-source.json").write_text('{"objects": 5')
    assert updated(src, dst) == set()
    assert_level(src, dst)


@pytest.mark.parametrize("damage", [{"shape": None}, {"shape": ["a"]}, {"codecs": [{"name": "x"}]}])
def test_so_is_its_metadata(src, dst, damage):
    start(src)
    shardwise.convert(src, dst, **LAYOUT)
    (dst / "tas/zarr.json").write_text(json.dumps(document(dst / "tas") | damage))
    updated(src, dst)
    assert_level(src, dst)


@pytest.mark.parametrize("path", ["", "a"])
def test_an_array_of_another_type_is_replaced(src, dst, path):
    if path:
        zarr.create_group(src)
    zarr.create_array(src / path, data=counting((9, 9)), chunks=(3, 3))
    shardwise.convert(src, dst)
    zarr.create_array(src / path, data=counting((7, 9), "f4"), chunks=(3, 3), overwrite=True)
    (src / path / "about.txt").write_text("new")
    updated(src, dst)
    assert shardwise.verify(dst, against=src).problems == []


def test_damage_in_the_source_leaves_the_copy_as_it_was(src, dst):
    start(src)
    shardwise.convert(src, dst, **LAYOUT)
    before = xarray.open_zarr(dst).load()
    add(src, 10)
    (src / "tas/c/0/0/0").write_bytes(b"damaged")
    with pytest.raises(shardwise.CorruptDataError, match=r"not up to date: .*tas/c/0/0/0"):
        shardwise.convert(src, dst, update=True)
    xarray.testing.assert_identical(xarray.open_zarr(dst).load(), before)


def test_what_is_no_copy_is_refused_and_left_alone(src, dst, tmp_path):
    v2_array(src, counting((4, 4)), (2, 2))
    zarr.create_group(dst)
    shardwise.convert(src, tmp_path / "a.zip", update=True)
    shardwise.convert(src, tmp_path / "b")
    before = files(tmp_path)
    for target, options, cause in (
        (dst, {}, "is a group"),
        (tmp_path / "a.zip", {}, "zip file cannot be updated"),
        (tmp_path / "b", {"write_v2": True}, "is Zarr v3"),
        (tmp_path / "b", {"levels": 2}, "is an array"),
        (tmp_path / "b", {"resume": True}, "exclude each other"),
        (src, {}, "overlaps"),
    ):
        with pytest.raises(InvalidArgumentError, match=cause):
            shardwise.convert(src, target, update=True, **options)
    zarr.open_array(src, mode="r+")[0] = 9
    before = files(tmp_path)
    shardwise.convert(src, tmp_path / "b", update=True, dry_run=True)
    assert files(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("change", ["grow", "shrink", "retype"])
def test_after_a_failure_at_any_write_readers_see_old_or_new_and_a_rerun_finishes(
    src, server, short_lease, change
):
    start(src, 6)
    url, options = server.s3()
    shardwise.convert(src, url, storage_options=options, **LAYOUT)
    old, stored = days(0, 6)["tas"].values, dict(server.objects)
    new = days(0, 9 if change == "grow" else 5) + 1
    (new.astype("f8") if change == "retype" else new).to_zarr(
        src, mode="w", encoding={"tas": {"chunks": (1, 4, 6)}}
    )
    step = 2 if change == "grow" else 7
    for after in range(0, 100, step):
        server.objects.clear()
        server.objects.update(stored)
        server.inject(403, method="PUT", after=after, times=None)
        try:
            shardwise.convert(src, url, update=True, storage_options=options)
            break
        except shardwise.StoreError:
            server.clear_faults()
        try:
            seen = shardwise.open_array(f"{url}/tas", storage_options=options)[...]
            assert np.isin(seen[:6] - old[: len(seen)], (0, 1)).all() and not np.isnan(seen).any()
        except shardwise.NotFoundError as error:
            assert change == "retype" and "replacement was interrupted" in str(error)
        shardwise.convert(src, url, update=True, storage_options=options)
        assert shardwise.verify(url, src, storage_options=options).problems == []
    assert 4 < after < 90


def test_a_reader_meanwhile_never_sees_fill(src, dst):
    start(src, 6)
    shardwise.convert(src, dst, **LAYOUT)
    is_over, seen = threading.Event(), []

    def read():
        while not is_over.is_set():
            seen.append(shardwise.open_group(dst)["tas"][...])

    (reader := threading.Thread(target=read)).start()
    try:
        for first in range(6, 14):
            add(src, first)
            shardwise.convert(src, dst, update=True)
        assert reader.is_alive()
    finally:
        is_over.set()
        reader.join()
    assert len({*map(len, seen)}) > 1
    for values in {len(it): it for it in seen}.values():
        np.testing.assert_array_equal(values, days(0, len(values))["tas"])
    assert not any(np.isnan(values).any() for values in seen)


def test_a_first_copy_that_was_cut_short_is_finished_even_if_the_source_has_grown(src, dst):
    start(src)
    good = (src / "tas/c/0/0/0").read_bytes()
    (src / "tas/c/0/0/0").write_bytes(b"")
    with pytest.raises(shardwise.CorruptDataError):
        shardwise.convert(src, dst, update=True)
    (src / "tas/c/0/0/0").write_bytes(good)
    shutil.copytree(dst, dst.with_name("other"))
    updated(src, dst.with_name("other"))
    assert_level(src, dst.with_name("other"))
    add(src, 10)
    updated(src, dst)
    assert_level(src, dst)


def test_the_command_says_what_it_wrote(src, dst):
    start(src)
    words = ["convert", str(src), str(dst), "--update", "--shard", "time=4", "--variable", "tas"]
    assert "is complete" in CliRunner().invoke(commands, words).stderr
    add(src, 10)
    assert (
        "is up to date: 3 objects written and 0 deleted"
        in CliRunner().invoke(commands, words).stderr
    )
    assert json.loads((dst / "tas/zarr.json").read_text())["shape"] == [11, 8, 6]


def test_levels_of_labels_stay_so_through_many_updates(src, dst):
    image(src, "yx", [(32, 32), (16, 16)], (4, 4))
    shardwise.convert(src, dst)
    shardwise.add_levels(dst, 3, labels=True)
    for first in 100, 200:
        zarr.open_array(src / "1", mode="r+")[:2, :2] = [[first, first], [first, 0]]
        updated(src, dst)
        assert by_zarr(dst / "2")[0, 0] == first


def test_values_are_never_read_with_the_packing_of_others(src, server, short_lease):
    def write(scale, count):
        encoding = {"dtype": "i2", "scale_factor": scale, "_FillValue": -1, "chunks": (1, 4, 6)}
        days(0, count).assign(crs=0).to_zarr(src, mode="w", encoding={"tas": encoding})

    write(1.0, 6)
    url, options = server.s3()
    shardwise.convert(src, url, storage_options=options, **LAYOUT)
    write(0.5, 7)
    server.inject(403, method="PUT", key="*/c/1/1/0", times=None)
    with pytest.raises(shardwise.StoreError):
        shardwise.convert(src, url, update=True, storage_options=options)
    server.clear_faults()
    for count in 6, 7:
        seen = xarray.open_dataset(url, engine="shardwise", storage_options=options)
        np.testing.assert_array_equal(seen["tas"], days(0, count)["tas"])
        shardwise.convert(src, url, update=True, storage_options=options)


def test_a_new_scale_alone_writes_no_shard(src, dst):
    start(src, consolidated=False)
    shardwise.convert(src, dst, **LAYOUT)
    zarr.open_array(src / "tas", mode="r+").attrs["scale_factor"] = 2.0
    assert updated(src, dst) == set()
    assert shardwise.verify(dst, against=src).ok


def test_an_original_is_not_cut_down_to_its_copy_or_to_one_day(src, dst):
    start(src)
    shardwise.convert(src, dst)
    add(src, 10)
    before = files(src)
    days(11, 1).to_zarr(today := dst.with_name("today"))
    for source, cause in (dst, "is itself a copy"), (today, "an update does not append"):
        with pytest.raises(InvalidArgumentError, match=cause):
            shardwise.convert(source, src, update=True)
    assert files(src) == before


def test_chunks_under_other_names_erase_nothing(src, dst):
    v2_array(src, counting((4, 4)), (2, 2))
    shardwise.convert(src, dst)
    document = json.loads((src / ".zarray").read_text())
    other = "." if document.get("dimension_separator") == "/" else "/"
    (src / ".zarray").write_text(json.dumps(document | {"dimension_separator": other}))
    with pytest.raises(shardwise.ShardwiseError, match="keys are like"):
        shardwise.convert(src, dst, update=True)
    assert_holds(dst, counting((4, 4)))


def test_each_array_remembers_its_own_layout_and_automatic_shards_leave_room(src, dst):
    days(0, 1).assign(pr=lambda it: it.tas).to_zarr(src)
    shardwise.convert(src, dst, update=True, variables="pr", chunk={"y": 2})
    shardwise.convert(src, dst, update=True, variables="tas", chunk={"y": 4})
    days(1, 1).assign(pr=lambda it: it.tas).to_zarr(src, append_dim="time")
    updated(src, dst)
    pr, tas = (zarr.open_array(dst / name) for name in ("pr", "tas"))
    assert (pr.chunks[1], tas.chunks[1]) == (2, 4) and pr.shards[0] > 100
    assert_level(src, dst)


@pytest.mark.parametrize("key", ["0/0/0", "2/0/0"], ids=["untouched", "just written"])
@pytest.mark.parametrize("deletes", [False, True])
def test_an_assignment_to_the_copy_during_an_update_is_found_by_the_next(src, server, key, deletes):
    start(src)
    url, options = server.s3()
    shardwise.convert(src, url, storage_options=options, **LAYOUT)
    add(src, 10)
    key, written = f"data/tas/c/{key}", "data/tas/c/2/0/0"
    before, done = server.objects[written], []

    def rival(request):
        if server.objects.get(written) != before and not done:
            done.append(server.objects.pop(key))
            if not deletes:
                server.objects[key] = server.objects["data/tas/c/1/0/0"]

    server.inject(rival, times=None)
    with pytest.raises(shardwise.ConflictError, match="tas: another writer has changed it"):
        shardwise.convert(src, url, update=True, storage_options=options)
    server.clear_faults()
    assert not shardwise.verify(url, src, storage_options=options).ok
    shardwise.convert(src, url, update=True, storage_options=options)
    assert shardwise.verify(url, src, storage_options=options).ok


@pytest.mark.parametrize("layout", [LAYOUT, {"shard": None, "chunk": (1, 2, 2)}])
def test_so_is_one_on_disk(src, dst, layout, monkeypatch):
    start(src)
    shardwise.convert(src, dst, **layout)
    zarr.open_array(src / "tas", mode="r+")[9] = 5
    run = Runner.run

    def run_and_assign(*arguments):
        run(*arguments)
        zarr.open_array(dst / "tas", mode="r+")[9, 0, 0] = -1

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", run_and_assign)
        updated(src, dst)
    assert len(updated(src, dst)) == 1
    assert_level(src, dst)


def test_so_is_one_before_a_first_copy_is_resumed(src, dst, monkeypatch):
    start(src)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(Commit, "publish", Mock(side_effect=OSError("full")))
        shardwise.convert(src, dst)
    zarr.open_array(dst / "tas", mode="r+")[0, 0, 0] = -1
    shardwise.convert(src, dst, resume=True)
    assert updated(src, dst) == {"tas/c/0/0/0"}
    assert_level(src, dst)


def test_levels_in_place_follow_a_base_that_changed_while_they_were_made(src, dst, monkeypatch):
    image(src, "yx", [(16, 16)], (4, 4))
    shardwise.convert(src, dst)
    run = Runner.run

    def run_and_assign(*arguments):
        run(*arguments)
        for side in src, dst:
            zarr.open_array(side / "0", mode="r+")[:2, :2] = 900

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", run_and_assign)
        shardwise.add_levels(dst, 2)
    updated(src, dst)
    assert by_zarr(dst / "1")[0, 0] == 900


def test_what_an_update_writes_is_not_read_back(src, server):
    start(src, 8)
    url, options = server.s3()
    shardwise.convert(src, url, storage_options=options, **LAYOUT)
    add(src, 8)
    server.take_log()
    for _ in range(2):
        shardwise.convert(src, url, update=True, storage_options=options)
    assert not [it for it in server.take_log() if it.method == "GET" and "/c/" in it.key]


@pytest.mark.parametrize("made_by", ["zarr", "convert"])
@pytest.mark.parametrize("change", [lambda it: it + 1, lambda it: it.astype("f8") / 7])
def test_other_data_of_the_same_shape_is_not_overwritten(src, dst, tmp_path, made_by, change):
    start(src)
    change(days(0, 10)).to_zarr(dst if made_by == "zarr" else tmp_path / "other")
    if made_by == "convert":
        shardwise.convert(tmp_path / "other", dst)
    before = files(dst)
    for dry_run in True, False:
        with pytest.raises(InvalidArgumentError, match=r"tas: .*not known to be a copy"):
            shardwise.convert(src, dst, update=True, dry_run=dry_run)
    assert files(dst) == before


def test_empty_cells_make_no_copy_of_other_data(src, dst):
    for side, at in (src, 3), (dst, 90):
        zarr.create_array(side, shape=(100,), dtype="u1")[at] = 1
    with pytest.raises(InvalidArgumentError, match="not known to be a copy"):
        shardwise.convert(src, dst, update=True)


def test_another_data_set_keeps_its_attributes(src, dst):
    start(src)
    zarr.create_group(dst, attributes={"mine": 1}).create_array("a", data=counting((4,)))
    before = files(dst)
    with pytest.raises(InvalidArgumentError, match="has attributes of its own"):
        shardwise.convert(src, dst, update=True)
    assert files(dst) == before


@pytest.mark.parametrize("corrected", ["source", "copy"])
@pytest.mark.parametrize("has_moved", [False, True])
@pytest.mark.parametrize(("name", "cell"), [("tas", (9, 7, 5)), ("time", 9)])
def test_one_value_of_an_unknown_array_is_kept_unless_told(
    src, dst, corrected, has_moved, name, cell
):
    start(src)
    shardwise.convert(src, dst, **LAYOUT)
    src = src.rename(src.with_name("moved")) if has_moved else forget(dst) or src
    add(src, 10)
    zarr.open_array((src if corrected == "source" else dst) / name, mode="r+")[cell] = -1
    before = files(dst)
    with pytest.raises(InvalidArgumentError, match=rf"{name}: .* at \[9.*not known to be a copy"):
        shardwise.convert(src, dst, update=True)
    assert files(dst) == before
    assert updated(src, dst, overwrite=True) == {"tas/c/2/0/0", "tas/c/2/1/0", "time/c/2"}
    assert_level(src, dst)
    zarr.open_array(src / "tas", mode="r+")[...] = 8  # it is known by its address from then on
    updated(src, dst)
    assert_level(src, dst)


def test_a_mask_that_mostly_agrees_is_no_copy(src, dst):
    for side, at in (src, 3), (dst, 90):
        zarr.create_array(side, data=(np.arange(100) != at).astype("u1"), chunks=(10,))
    with pytest.raises(InvalidArgumentError, match="not known to be a copy"):
        shardwise.convert(src, dst, update=True)


def test_a_damaged_array_is_not_taken_for_a_copy(src, dst):
    for side in src, dst:
        zarr.create_array(side, data=counting((4, 4)), chunks=(2, 2), shards=(2, 4))
    (dst / "c/1/0").write_bytes(b"damaged")
    with pytest.raises(InvalidArgumentError, match=r"c/1/0.*not known to be a copy"):
        shardwise.convert(src, dst, update=True)


def other_epoch(src, dst):
    for side, name, year in (src, "tas", 2021), (dst, "pr", 2020):
        dates = np.datetime64(f"{year}-01-01") + np.arange(4)
        days(0, 4).rename(tas=name).assign_coords(time=dates).to_zarr(side)
    return "time: has another scale"


def other_scalar(src, dst):
    for side, member in (src, 3), (dst, 0):  # which is the fill value, and so has no chunk
        xarray.Dataset({"member": member}).to_zarr(side)
    return "member: has another value"


def other_levels(src, dst):
    image(src, "yx", [(8, 8)], (4, 4))
    shardwise.convert(src, dst, levels=2)
    forget(dst)
    zarr.open_array(dst / "1")[0, 0] += 1
    return "1: has another value"


def other_file(src, dst):
    for side, name in (src, "a"), (dst, "b"):
        zarr.create_group(side).create_array(name, data=counting((4,)))
        (side / "notes.csv").write_text(name)
    return "notes.csv: differs"


def other_subgroup(src, dst):
    for side, name in (src, "a"), (dst, "b"):
        root = zarr.create_group(side)
        root.create_array("same", data=counting((4, 4)))
        root.create_group("g", attributes={name: 1}).create_array(name, data=counting((4,)))
    return "g: has attributes of its own"


def other_series(src, dst):
    for side, name in (src, "rain"), (dst, "heat"):
        xarray.Dataset({name: ("t", [1, 2, 3])}, {"t": [4, 5, 6]}, {"title": name}).to_zarr(side)
    return "has attributes of its own"


def other_field_on_one_grid(src, dst):
    grid = ("y", "x"), counting((4, 4))
    for side, name in (src, "rain"), (dst, "heat"):
        xarray.Dataset({name: grid}, {"lat": grid}, {"title": name}).to_zarr(side)
    return "has attributes of its own"


def only_attributes(src, dst):
    zarr.create_group(src).create_array("a", data=counting((4,)))
    zarr.create_group(dst, attributes={"mine": 1})
    return "has attributes of its own"


def chunks_without_metadata(src, dst):
    for side, step in (src, 0), (dst, 1):
        zarr.create_group(side).create_array("a", data=counting((4,)) + step)
    (dst / "a/zarr.json").write_text("{")
    return "a: holds files"


def own_notes(src, dst):
    start(src, consolidated=False)
    shardwise.convert(src, dst)
    zarr.open_group(dst).create_group("notes", attributes={"mine": 1})
    add(src, 10)
    updated(src, dst)
    zarr.open_group(src, use_consolidated=False).create_group("notes", attributes={"theirs": 1})
    return "notes: has attributes"


def own_file(src, dst, name="README"):
    start(src)
    shardwise.convert(src, dst)
    (dst / name).write_text("mine")
    (src / name).write_text("theirs")
    return "README: differs"


def own_file_in_place_of_a_copied_one(src, dst):
    start(src)
    (src / "README").write_text("copied")
    shardwise.convert(src, dst)
    for side in src, dst:
        (side / "README").unlink()
    updated(src, dst)
    (dst / "README").write_text("mine")
    (src / "README").write_text("theirs")
    return "README: differs"


def own_file_in_an_array(src, dst):
    return own_file(src, dst, "tas/README")


def own_attributes(src, dst, path="g"):
    for side in src, dst:
        zarr.create_group(side).create_array("g/a", data=counting((4,)))
    zarr.open_group(dst)[path].attrs["mine"] = 1
    return f"{path}: has attributes"


def own_attributes_of_an_array(src, dst):
    return own_attributes(src, dst, "g/a")


@pytest.mark.parametrize(
    "make",
    [
        own_attributes,
        own_attributes_of_an_array,
        own_notes,
        own_file,
        own_file_in_an_array,
        own_file_in_place_of_a_copied_one,
        other_epoch,
        other_scalar,
        other_levels,
        other_file,
        other_subgroup,
        other_series,
        other_field_on_one_grid,
        only_attributes,
        chunks_without_metadata,
    ],
)
def test_nothing_else_of_another_data_set_is_replaced(src, dst, make):
    cause, before = make(src, dst), files(dst)
    with pytest.raises(InvalidArgumentError, match=rf"{cause}.*--overwrite"):
        shardwise.convert(src, dst, update=True)
    assert files(dst) == before
    shardwise.convert(src, dst, update=True, overwrite=True)
    assert files(dst) != before


def test_a_failed_update_vouches_only_for_the_arrays_that_it_began(src, dst, monkeypatch):
    group = zarr.create_group(src)
    shardwise.convert(src, dst)
    group.attrs["title"] = "A run"
    group.create_array("a", data=counting((4,)))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(ConversionPlan, "ledger_of", Mock(side_effect=OSError("full")))
        shardwise.convert(src, dst, update=True)
    assert (dst / "a/c/0").exists()
    group.create_array("b", data=counting((4,)))
    shutil.copytree(dst / "a/c", dst / "b/c")
    with pytest.raises(InvalidArgumentError, match="b: holds files"):
        shardwise.convert(src, dst, update=True)
    shutil.rmtree(dst / "b")
    updated(src, dst)
    assert shardwise.verify(dst, against=src).problems == []


@pytest.mark.parametrize("came", ["first", "later", "by overwrite"])
def test_copied_files_and_groups_without_arrays_follow_the_source(src, dst, came):
    def note(side, day):
        zarr.open_group(side / "notes").attrs["day"] = day
        for name in "README", "notes/log", "b/log":
            (side / name).write_text(str(day))

    group = zarr.create_group(src)
    group.create_array("b", data=counting((4,)))
    if came == "first":
        note(src, 0)
    shardwise.convert(src, dst)
    if came == "by overwrite":
        note(dst, "mine")
    note(src, 1)
    assert not updated(src, dst, overwrite=came == "by overwrite")
    group["b"][0] = 9
    updated(src, dst, variables="b")
    group.create_array("a", data=counting((4,)))
    for day in 2, 3:
        note(src, day)
        updated(src, dst)
        assert shardwise.verify(dst, against=src).problems == []


def test_they_do_so_in_and_after_an_update_of_a_part(src, dst):
    group = zarr.create_group(src)
    for path in "a", "g/b":
        group.create_array(path, data=counting((4,)))
    for name in "log", "g/log":
        (src / name).write_text("one")
    shardwise.convert(src, dst)
    for name in "log", "g/log":
        (src / name).write_text("two")
    for part in "a", "g":
        updated(src / part, dst / part)
    assert (dst / "g/log").read_text() == "two"
    updated(src, dst)
    assert (dst / "log").read_text() == "two"


def test_and_after_an_update_that_failed(src, dst, monkeypatch):
    start(src)
    shardwise.convert(src, dst)
    days(0, 10).rename(tas="a").to_zarr(src, mode="a")
    (src / "log").write_text("one")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(Commit, "write_nodes", Mock(side_effect=OSError("full")))
        shardwise.convert(src, dst, update=True)
    (src / "log").write_text("two")
    updated(src, dst)
    assert (dst / "log").read_text() == "two"


@pytest.mark.parametrize(("path", "zarr_format"), [("", 2), ("a", 3)])
@pytest.mark.parametrize("name", ["report", "2024", "2024/1", "link"])
def test_an_array_is_not_made_anew_over_other_files(src, dst, path, zarr_format, name):
    make = functools.partial(zarr.create_array, src, name=path, zarr_format=zarr_format)
    make(data=counting((4, 4)), chunks=(1, 1))
    (src / path / "log").write_text("one")
    shardwise.convert(src, dst, write_v2=zarr_format == 2)
    mine = dst / path / name
    mine.parent.mkdir(exist_ok=True)
    mine.symlink_to(".") if name == "link" else mine.write_text("mine")
    make(data=np.zeros(4, "f4"), overwrite=True)
    (src / path / "log").write_text("two")
    with pytest.raises(InvalidArgumentError, match=rf"{name}: would be lost.*move it"):
        shardwise.convert(src, dst, update=True, overwrite=True)
    mine.unlink()
    updated(src, dst)
    assert shardwise.verify(dst, against=src).problems == []


@pytest.mark.parametrize("dtype", ["i4", "f4"])
@pytest.mark.parametrize("stopped_at", [(ConversionPlan, "ledger_of"), (Commit, "write_nodes")])
def test_only_what_a_stopped_update_left_beyond_the_shape_goes(
    src, dst, monkeypatch, stopped_at, dtype
):
    make = functools.partial(zarr.create_array, src, chunks=(1,), zarr_format=2, overwrite=True)
    array = make(data=np.array([1, 2], "i4"))
    shardwise.convert(src, dst, write_v2=True)
    array.append(np.array([3, 4], "i4"))
    (dst / "2024").write_text("mine")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(*stopped_at, Mock(side_effect=OSError("full")))
        shardwise.convert(src, dst, update=True)
    assert objects(dst).keys() == {"0", "1", "2", "3", "2024"}
    make(data=np.array([1, 2], dtype))
    if dtype == "f4":
        with pytest.raises(InvalidArgumentError, match="2024: would be lost"):
            shardwise.convert(src, dst, update=True)
    else:
        updated(src, dst)
    assert (dst / "2024").read_text() == "mine"
    (dst / "2024").unlink()
    updated(src, dst)
    assert objects(dst).keys() == {"0", "1"}
    assert shardwise.verify(dst, against=src).problems == []


@pytest.mark.parametrize("dtype", ["i4", "f4"])
@pytest.mark.parametrize("path", ["", "a"])
def test_a_stopped_shrink_is_finished(src, dst, monkeypatch, short_lease, path, dtype):
    make = functools.partial(zarr.create_array, src, name=path, chunks=(2,), overwrite=True)
    make(data=np.arange(1, 9, dtype="i4"))
    shardwise.convert(src, dst, shard=(2,))
    make(data=np.arange(1, 4, dtype="i4"))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        for module in growth, recovery:
            patch.setattr(module, "erase_beyond", Mock(side_effect=OSError("full")))
        shardwise.convert(src, dst, update=True)
    make(data=np.arange(1, 4, dtype=dtype))
    shardwise.convert(src, dst, update=True)
    (copy := zarr.open_array(dst, path=path)).resize(8)
    assert copy[:].tolist() == [1, 2, 3, 0, 0, 0, 0, 0]
    assert not [*dst.rglob(".shardwise-unfinished.json")]


@pytest.mark.parametrize("path", ["", "a"])
def test_it_waits_for_a_rival_that_is_still_erasing(src, dst, monkeypatch, path):
    array = zarr.create_array(src, name=path, data=np.arange(1, 13), chunks=(2,))
    shardwise.convert(src, dst, shard=(4,))
    has_shrunk, has_updated, erase = threading.Event(), threading.Event(), growth.erase_beyond

    async def erase_late(*arguments):
        has_shrunk.set()
        await asyncio.to_thread(has_updated.wait, 1)
        await erase(*arguments)

    monkeypatch.setattr(growth, "erase_beyond", erase_late)
    rival = threading.Thread(target=shardwise.open_array(dst / path, "r+").resize, args=[(3,)])
    rival.start()
    assert has_shrunk.wait(30)
    shardwise.convert(src, dst, update=True)
    has_updated.set()
    rival.join()
    assert zarr.open_array(dst, path=path)[:].tolist() == array[:].tolist()


@pytest.mark.parametrize("left", ["values", "a marker"])
@pytest.mark.parametrize(
    ("owner", "step"),
    [(ConversionPlan, "ledger_of"), (Update, "_publish"), (Commit, "write_nodes")],
)
def test_a_rivals_append_to_a_growing_member_is_noticed(src, dst, monkeypatch, owner, step, left):
    array = zarr.create_array(src, name="a", data=np.arange(1, 5), chunks=(2,))
    shardwise.convert(src, dst, shard=(2,))
    array.append(np.arange(5, 9))
    go_on = getattr(owner, step)

    async def after_a_rival(*arguments):
        if left == "values":
            (dst / "a/c/3").write_bytes((dst / "a/c/0").read_bytes())
        else:
            (dst / "a/.shardwise-unfinished.json").write_text('{"appending": [0, 4]}')
        return await go_on(*arguments)

    with monkeypatch.context() as patch, pytest.raises(shardwise.ConflictError, match="again"):
        patch.setattr(owner, step, after_a_rival)
        shardwise.convert(src, dst, update=True)
    assert zarr.open_array(dst / "a").shape == ((8,) if owner is Commit else (4,))
    shardwise.convert(src, dst, update=True)
    assert zarr.open_array(dst / "a")[:].tolist() == array[:].tolist()


@pytest.mark.parametrize("path", ["", "a", "a/b/c/d/e/f"])
def test_an_assignment_at_the_edge_keeps_what_an_update_has_stored(src, dst, monkeypatch, path):
    array = zarr.create_array(src, name=path, data=np.arange(1, 6), chunks=(2,))
    shardwise.convert(src, dst, shard=(2,))
    array.append(np.arange(6, 9))
    rival, write_nodes = shardwise.open_array(dst / path, "r+"), Commit.write_nodes

    async def after_a_rival(*arguments):
        monkeypatch.undo()
        await asyncio.to_thread(rival.write, 4, -5)
        return await write_nodes(*arguments)

    monkeypatch.setattr(Commit, "write_nodes", after_a_rival)
    with pytest.raises(shardwise.ConflictError) if path else contextlib.nullcontext():
        shardwise.convert(src, dst, update=True)
    assert zarr.open_array(dst / path)[:].tolist() == [1, 2, 3, 4, -5, 6, 7, 8]
    assert not (dst / path / MARKER).exists()
    shardwise.convert(src, dst, update=True)
    assert zarr.open_array(dst / path)[:].tolist() == array[:].tolist()


@pytest.mark.parametrize("marked", [["", "a"], ["a"]])
def test_a_rerun_clears_the_markers_of_members_that_have_grown(src, dst, marked):
    zarr.create_array(src, name="a", data=np.arange(1, 6), chunks=(2,))
    shardwise.convert(src, dst)
    for path in marked:
        (dst / path / MARKER).write_text('{"updating": true}')
    shardwise.convert(src, dst, update=True)
    assert not [*dst.rglob(MARKER)]


def test_an_update_leaves_the_marker_of_a_members_own_update(src, dst):
    zarr.create_array(src, name="a", data=np.arange(1, 6), chunks=(2,))
    shardwise.convert(src, dst)
    shardwise.convert(src / "a", dst / "other")
    held = '{"updating": true, "run": "alive", "renewal": 1}'
    (marker := dst / "other" / MARKER).write_text(held)
    shardwise.convert(src, dst, update=True)
    assert marker.read_text() == held


def test_a_rerun_goes_on_beside_a_members_own_update(src, dst):
    zarr.create_array(src, name="a", data=np.arange(1, 6), chunks=(2,))
    shardwise.convert(src, dst)
    shardwise.convert(src / "a", dst / "other")
    tune(lease=0.4)
    block, theirs = runtime.current().block, Claim(resolve(str(dst / "other")))
    block(theirs.take({"updating": True}, read_first=True))
    try:
        (dst / MARKER).write_text('{"updating": true}')
        shardwise.convert(src, dst, update=True)
        block(theirs.check.afresh())
        assert [*dst.rglob(MARKER)] == [dst / "other" / MARKER]
    finally:
        block(theirs.release(finished=True))


def test_the_copy_of_a_plain_array_gains_levels(src, dst):
    array = zarr.create_array(src, data=counting((8, 8)), chunks=(4, 4))
    shardwise.convert(src, dst, levels="auto")
    array.append(counting((8, 8)))
    assert [it.shape for it in shardwise.convert(src, dst, update=True)][-1] == (4, 2)
    assert shardwise.verify(dst, against=src).problems == []


@pytest.mark.parametrize("path", ["", "g", "g/a"])
def test_equal_values_let_no_attribute_be_overwritten(src, dst, path):
    for side in src, dst:
        zarr.create_group(side).create_array("g/a", data=counting((4,)))
        zarr.open(side, path=path).attrs["note"] = side.name
    before = files(dst)
    with pytest.raises(InvalidArgumentError, match="has attributes of its own"):
        shardwise.convert(src, dst, update=True)
    assert files(dst) == before
    updated(src, dst, overwrite=True)
    assert zarr.open(dst, path=path).attrs["note"] == src.name


@pytest.mark.parametrize("moved", [0, 1, 2])
def test_one_that_was_being_moved_in_is_finished(src, dst, moved, monkeypatch, short_lease):
    make = functools.partial(zarr.create_array, src, name="a")
    make(data=counting((4,)))
    shardwise.convert(src, dst)
    make(data=np.ones(4, "f4"), overwrite=True)
    rename, calls = os.rename, itertools.count()

    def failing(*names):
        if next(calls) >= moved:
            raise OSError(errno.ENOSPC, "full")
        rename(*names)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(os, "rename", failing)
        shardwise.convert(src, dst, update=True)
    updated(src, dst)
    assert shardwise.verify(dst, against=src).problems == []


def test_a_group_without_arrays_may_gain_attributes(src, dst):
    group = zarr.create_group(src, attributes={"title": "A run"})
    shardwise.convert(src, dst)
    group.attrs["days"] = 0
    updated(src, dst)
    assert shardwise.verify(dst, against=src).problems == []


def test_levels_without_ledgers_are_known_by_their_values(src, dst):
    array = zarr.create_array(src, data=counting((9, 9)), chunks=(4, 4))
    shardwise.convert(src, dst, levels=3)
    forget(dst)
    array.append(counting((3, 9)))
    updated(src, dst, levels=3)
    assert shardwise.verify(dst, against=src).problems == []


@pytest.mark.skipif(zarr.__version__.startswith("3.1."), reason="no rectilinear grids")
def test_a_copy_of_uneven_chunks_needs_no_ledger(src, dst):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        zarr.create_array(src, data=counting((10, 10)), chunks=[[7, 1, 1, 1], [2, 8]])
    shardwise.convert(src, dst)
    forget(dst)
    assert updated(src, dst) == set()


@pytest.mark.parametrize("dtype", ["f4", str, "M8[s]"])
@pytest.mark.parametrize(("old", "new"), [((1, 9), (9, 1)), ((4, 4), (3, 5))])
def test_an_unknown_array_may_grow_in_any_layout(src, dst, dtype, old, new):
    values = counting((11, 13)).astype(np.dtypes.StringDType() if dtype is str else dtype)
    zarr.create_array(src, data=values, chunks=old)
    zarr.create_array(dst, data=values[:7, :6], chunks=new)
    updated(src, dst)
    assert by_zarr(dst).tolist() == values.tolist()


def test_a_move_alone_is_noted(src, dst):
    start(src)
    shardwise.convert(src, dst, **LAYOUT)
    moved = src.rename(src.with_name("moved"))
    assert updated(moved, dst) == set()
    zarr.open_array(moved / "tas", mode="r+")[...] = 8
    updated(moved, dst)
    assert_level(moved, dst)


def test_a_copy_from_a_web_host_knows_its_source(src, dst, server):
    for values in counting((4, 4)), counting((4, 4)) + 1:
        zarr.create_array(src, data=values, chunks=(2, 2), overwrite=True)
        server.load(src, "data")
        shardwise.convert(server.http()[0], dst, update=dst.exists())
        assert_holds(dst, values)


@pytest.mark.parametrize("has_gone", [False, True])
@pytest.mark.parametrize("has_coordinate", [False, True])
def test_no_variable_is_left_behind_the_others(src, dst, has_gone, has_coordinate):
    def write(count, *names):
        data = days(0, count).assign(pr=lambda it: it.tas)[[*names]]
        (data if has_coordinate else data.drop_vars("time")).to_zarr(src, mode="w")

    write(2, "tas", "pr")
    shardwise.convert(src, dst)
    write(3, "tas", *["pr"] * (not has_gone))
    before = files(dst)
    with pytest.raises(InvalidArgumentError, match=r"pr: would keep 2 steps along time, .* 3"):
        shardwise.convert(src, dst, update=True, variables=None if has_gone else "tas")
    assert files(dst) == before


def test_each_commit_of_an_icechunk_repository_is_the_same_source(src, dst):
    repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(src)))
    for values in counting((4, 4)), counting((4, 4)) + 1:
        session = repository.writable_session("main")
        zarr.create_array(session.store, name="a", data=values, chunks=(2, 2), overwrite=True)
        session.commit("values")
        shardwise.convert(src, dst, update=True)
        assert_holds(dst / "a", values)


def test_one_adapted_store_is_not_taken_for_another(dst):
    one, other = (zarr.create_array({}, data=counting((4, 4)) + n).store for n in (0, 1))
    shardwise.convert(one, dst)
    shardwise.convert(one, dst, update=True)
    with pytest.raises(InvalidArgumentError, match="not known to be a copy"):
        shardwise.convert(other, dst, update=True)


def test_an_original_that_was_itself_converted_is_not_set_back(src, dst, tmp_path):
    start(tmp_path / "raw")
    shardwise.convert(tmp_path / "raw", src)
    shardwise.convert(src, dst)
    zarr.open_array(src / "tas", mode="r+")[3] = -1
    before = files(src)
    with pytest.raises(InvalidArgumentError, match="is itself a copy"):
        shardwise.convert(dst, src, update=True)
    assert files(src) == before
    shardwise.convert(dst, src, overwrite=True)  # then each has been made from the other
    add(src, 10)
    updated(src, dst)
    assert_level(src, dst)


def test_a_copy_of_a_copy_needs_no_ledger(src, dst, tmp_path):
    start(tmp_path / "raw")
    shardwise.convert(tmp_path / "raw", src)
    shardwise.convert(src, dst)
    forget(dst)
    add(tmp_path / "raw", 10)
    updated(tmp_path / "raw", src)
    updated(src, dst)
    assert_level(tmp_path / "raw", dst)


def test_levels_that_were_added_give_way_to_those_of_the_source(src, dst):
    image(src, "yx", [(9, 9)], (4, 4))
    shardwise.convert(src, dst, levels=3)
    shutil.rmtree(src)
    image(src, "yx", [(9, 9), (4, 4)], (4, 4))
    updated(src, dst)
    assert_holds(dst / "1", counting((4, 4)))
    assert shardwise.verify(dst, against=src).problems == []


def test_common_coordinates_make_no_copy_of_another_data_set(src, dst):
    start(src)
    days(0, 10).rename(tas="pr").assign_attrs(title="Rain").to_zarr(dst)
    before = files(dst)
    with pytest.raises(InvalidArgumentError, match="has attributes of its own"):
        shardwise.convert(src, dst, update=True)
    assert files(dst) == before


@pytest.mark.parametrize("options", [{}, {"levels": 2}, {"chunk": (96, 4, 4), "shard": "chunk"}])
def test_a_first_copy_that_was_cut_short_is_finished_after_a_correction(
    src, dst, tmp_path, monkeypatch, options
):
    options = options | {"max_memory": "1MiB"}
    array = zarr.create_array(src, data=counting((96, 32, 32), "f8"), chunks=(1, 32, 32))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(Commit, "write_nodes", Mock(side_effect=OSError("full")))
        shardwise.convert(src, dst, update=True, **options)
    array[5, :8], array[:, 28:] = -1, 0
    updated(src, dst, **options)
    assert shardwise.verify(dst, against=src).problems == []


@pytest.mark.parametrize("remembered", [{"shard": {"t": 4}}, {"levels": 2}])
def test_options_that_are_remembered_need_not_apply_to_the_chosen_variables(src, dst, remembered):
    zarr.create_group(src, zarr_format=2)
    image(src / "image", "tyx", [(1, 8, 8)], (1, 4, 4))
    v2_array(src / "table", counting((4,)), (2,))
    shardwise.convert(src, dst, **remembered)
    zarr.open_array(src / "table", mode="r+")[0] = 9
    updated(src, dst, variables="table")
    assert by_zarr(dst / "table")[0] == 9


def test_levels_that_an_update_asked_for_are_remembered_for_new_images(src, dst):
    zarr.create_group(src, zarr_format=2)
    image(src / "a", "yx", [(8, 8)], (4, 4))
    shardwise.convert(src, dst)
    assert updated(src, dst, levels=2) == {"a/1/c/0/0"}
    image(src / "b", "yx", [(8, 8)], (4, 4))
    assert updated(src, dst) == {"b/0/c/0/0", "b/1/c/0/0"}
