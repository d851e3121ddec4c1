"""Faults, kills and mistaken destinations lose and invent nothing."""

import asyncio
import collections
import contextlib
import os
import shutil
import subprocess
import threading

import numcodecs
import numpy as np
import pytest

import shardwise
from shardwise.conversion.survey import LEDGER
from shardwise.nodes.claim import MARKER
from tests.conversion.helpers import assert_holds, command, counting, files, image, v2_array
from tests.support.server import ACCESS_KEY, SECRET_KEY
from tests.support.tuning import tune


@pytest.fixture
def levels(src):
    return image(src, "yx", [(32, 32), (16, 16)], (4, 4))


@pytest.fixture
def expected(src, levels, tmp_path):
    shardwise.convert(src, tmp_path / "expected", shard="16,16")
    return files(tmp_path / "expected")


def held(server, folder="out/"):
    keys = (key for key in server.objects if key.startswith(folder) and not key.endswith(LEDGER))
    return {key.removeprefix(folder): server.get(key) for key in keys}


def to_bucket(src, server, **options):
    url, storage_options = server.s3("out")
    shardwise.convert(src, url, storage_options=storage_options, **{"shard": "16,16"} | options)


def shards_put(log):
    return [r.key for r in log if r.method == "PUT" and "/c/" in r.key and r.status == 200]


def test_each_shard_is_written_once_and_the_root_last(src, server, expected):
    to_bucket(src, server)
    puts = [request.key for request in server.take_log() if request.method == "PUT"]
    assert set(collections.Counter(key for key in puts if MARKER not in key).values()) == {1}
    assert (puts[0], puts[-1]) == (f"out/{MARKER}", "out/zarr.json")
    assert held(server) == expected


@pytest.mark.parametrize("seed", range(3))
def test_passing_faults_on_both_sides(src, server, expected, seed):
    server.load(src, "in")
    server.inject_randomly(seed, 0.08)
    to_bucket(server.s3("in")[0], server, verify=True)
    assert held(server) == expected


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
@pytest.mark.slow
def test_resuming_after_a_stop_at_every_write(
    src, server, expected, method, short_lease, monkeypatch
):
    """Each run replaces an older conversion, so the stops include those while moving it away."""
    tune(grace=0)
    old = {key: data + b" " for key, data in expected.items()} | {"stale/c/0": b"x"}
    for after in range(0, 26 if method == "PUT" else 14, 2):
        server.objects.clear()
        for key, data in old.items():
            server.put(f"out/{key}", data)
        server.inject(403, method=method, times=None, after=after)
        with contextlib.suppress(PermissionError):
            to_bucket(src, server, overwrite=True)
        server.clear_faults()
        now = held(server)
        if "zarr.json" in now:
            assert now.items() >= old.items() or now.items() >= expected.items()
        if MARKER not in now or now.get("zarr.json") == expected["zarr.json"]:
            continue  # it had not begun, or only what cannot be deleted is left
        finished = {f"out/{key}" for key, data in now.items() if expected.get(key) == data}
        server.take_log()
        to_bucket(src, server, **{"resume" if b"source" in now[MARKER] else "overwrite": True})
        assert finished.isdisjoint(shards_put(server.take_log()))
        assert {k: v for k, v in held(server).items() if "probe" not in k} == expected


def test_a_killed_command_resumes(src, dst, server, levels, expected):
    server.load(src, "data")
    server.inject(30.0, key="data/0/7.7", times=None)
    process = subprocess.Popen(command("convert", server.http()[0], dst, "--shard", "16,16"))
    try:
        while process.poll() is None and not (dst / "1/c/0/0").exists():
            threading.Event().wait(0.02)
    finally:
        process.kill()
        process.wait()
    server.clear_faults()
    for path in (dst, dst / "0"):
        with pytest.raises(FileNotFoundError):
            shardwise.open(path)
    assert "unfinished" in shardwise.verify(dst).problems[0]
    before = {file: file.stat().st_mtime_ns for file in dst.glob("*/c/*/*")}
    for options, message in [
        ({}, "--resume finishes it"),
        ({"resume": True, "shard": "8,8"}, r"shard was \[16, 16\], not \[8, 8\]"),
        ({"resume": True, "compression": "gzip"}, "compression was None"),
    ]:
        with pytest.raises(shardwise.ShardwiseError, match=message):
            shardwise.convert(server.http()[0], dst, **{"shard": "16,16"} | options)
    shardwise.convert(server.http()[0], dst, shard="16 x 16", resume=True, verify=True)
    assert before and before == {file: file.stat().st_mtime_ns for file in before}
    assert files(dst) == expected


@pytest.mark.parametrize("change", ["chunk", "attributes", "place"])
def test_resuming_refuses_another_source(src, server, levels, change):
    (src / "0/0.0").rename(src.with_name("late"))
    server.inject(403, method="PUT", key="out/0/zarr.json")
    with pytest.raises(PermissionError):
        to_bucket(src, server)
    if change == "chunk":
        src.with_name("late").rename(src / "0/0.0")
    elif change == "attributes":
        (src / "0/.zattrs").write_text('{"a": 1}')
    else:
        src = shutil.copytree(src, src.with_name("other"))
    with pytest.raises(ValueError, match=r"cannot resume.*source"):
        to_bucket(src, server, resume=True)


def test_a_complete_destination(src, dst, levels):
    shardwise.convert(src, dst, resume=True)
    before = files(dst)
    shardwise.convert(src, dst, resume=True, verify=True)
    for options in ({}, {"dry_run": True}, {"resume": True, "shard": "8,8"}):
        with pytest.raises(FileExistsError, match="--overwrite"):
            shardwise.convert(src, dst, **options)
    shardwise.convert(src, dst, overwrite=True, dry_run=True, shard="none")
    assert files(dst) == before
    shardwise.convert(src / "1", dst, overwrite=True)
    assert files(dst).keys() == {"zarr.json", "c/0/0"}


@pytest.mark.parametrize("write_v2", [False, True])
def test_resuming_what_is_complete_holds_with_consolidated_metadata(src, dst, levels, write_v2):
    shardwise.consolidate_metadata(src)
    shardwise.convert(src, dst, write_v2=write_v2)
    before = files(dst)
    shardwise.convert(src, dst, write_v2=write_v2, resume=True)
    assert files(dst) == before


def test_a_folder_that_is_no_zarr_is_never_erased(src, dst, levels):
    dst.mkdir()
    (dst / "thesis.tex").write_text("mine")
    for path in (dst, dst / "thesis.tex"):
        with pytest.raises(FileExistsError):
            shardwise.convert(src, path, overwrite=True)
    assert files(dst) == {"thesis.tex": b"mine"}


@pytest.mark.parametrize("tail", ["", "/", "/0", "/new/deeper", "/..", "/0/..", "/.zgroup"])
def test_a_destination_that_overlaps_the_source(src, tmp_path, levels, tail):
    (tmp_path / "link").symlink_to(src)
    before = files(src)
    for name in (src, tmp_path / "link", f"file://{src}"):
        with pytest.raises(ValueError, match="overlaps"):
            shardwise.convert(src, f"{name}{tail}", overwrite=True)
    assert files(src) == before


def test_a_source_that_links_into_the_destination(src, dst, levels):
    shutil.copytree(src, dst)
    (src / "1/0.0").unlink()
    (src / "1/0.0").symlink_to(dst / "1/0.0")
    with pytest.raises(ValueError, match="overlaps"):
        shardwise.convert(src, dst, overwrite=True)
    assert_holds(src / "1", levels[1])


def test_erasing_follows_no_link_into_the_source(src, dst, levels):
    shardwise.create_group(dst)
    (dst / "0").symlink_to(src / "0")
    before = files(src)
    shardwise.convert(src, dst, overwrite=True)
    assert files(src) == before


@pytest.mark.parametrize(("source", "target"), [("in", "in"), ("in", "in/0"), ("in/0", "in")])
@pytest.mark.parametrize("view", ["s3", "http"])
def test_one_bucket_under_any_address(src, server, levels, view, source, target):
    server.load(src, "in")
    url, options = server.s3(target)
    with pytest.raises(ValueError, match="overlaps"):
        shardwise.convert(
            getattr(server, view)(source)[0], url, overwrite=True, storage_options=options
        )
    assert held(server, "in/") == files(src)


@pytest.mark.parametrize("keep", [0, 10, -1])
@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"chunk": "8,8"}])
def test_a_cut_chunk_is_named_and_the_rest_is_kept_for_resuming(src, dst, levels, options, keep):
    good = (src / "0/5.5").read_bytes()
    (src / "0/5.5").write_bytes(good[:keep])
    with pytest.raises(shardwise.CorruptDataError, match=r"0/5\.5: damaged chunk"):
        shardwise.convert(src, dst, shard="16,16", **options)
    # In rechunking, such small shards are made together.
    shards = set() if "chunk" in options else {"0/c/0/0", "0/c/0/1", "0/c/1/0"}
    assert files(dst).keys() == {MARKER, "1/zarr.json", "1/c/0/0", *shards}
    (src / "0/5.5").write_bytes(good)
    shardwise.convert(src, dst, shard="16,16", resume=True, **options)
    assert_holds(dst / "0", levels[0])


def test_a_damaged_source_index(src, dst, levels, expected, tmp_path):
    (tmp_path / "expected/0/c/0/1").write_bytes(expected["0/c/0/1"][:-1])
    with pytest.raises(shardwise.CorruptDataError, match="0/c/0/1: damaged shard"):
        shardwise.convert(tmp_path / "expected", dst)
    assert not (dst / "zarr.json").exists()


@pytest.mark.parametrize("status", [403, 404])
def test_a_listed_chunk_that_cannot_be_had_is_no_gap(src, server, levels, status):
    server.load(src, "in")
    server.inject(status, key="in/0/3.3", times=None)
    for chunk in (None, "8,8"):
        with pytest.raises(shardwise.StoreError):
            to_bucket(server.s3("in")[0], server, chunk=chunk, overwrite=True)
        assert not held(server).keys() & {"zarr.json", "0/zarr.json", "0/c/0/0"}


@pytest.mark.parametrize("chunk", [None, "8,8"])
def test_a_chunk_that_goes_once_it_is_listed_is_no_gap(src, server, levels, chunk):
    server.load(src, "in")
    server.inject(404, key="in/0/3.3", times=None)
    with pytest.raises(shardwise.StoreError, match=r"0/3\.3: is listed, but"):
        to_bucket(server.s3("in")[0], server, chunk=chunk)
    assert not held(server).keys() & {"zarr.json", "0/zarr.json", "0/c/0/0"}


@pytest.mark.parametrize("shard", ["none", "8,8"])
def test_resuming_among_objects_that_share_source_chunks(src, server, tmp_path, shard):
    values = counting((40, 40))
    values[14:28, :14] = 0
    v2_array(src, values, (14, 14))
    options = {"chunk": "4,4", "shard": shard}
    shardwise.convert(src, tmp_path / "expected", verify=True, **options)
    assert_holds(tmp_path / "expected", values)
    server.inject(403, method="PUT", key="out/zarr.json")
    with pytest.raises(PermissionError):
        to_bucket(src, server, **options)
    url, account = server.s3("out")
    store = shardwise.open_store(url, storage_options=account)
    lost = sorted(held(server).keys() - {MARKER})[::7]
    for key in lost:
        asyncio.run(store.delete(key))
    server.take_log()
    to_bucket(src, server, resume=True, **options)
    assert {*shards_put(server.take_log())} == {f"out/{key}" for key in lost}
    assert held(server) == files(tmp_path / "expected")


def test_verify_finds_a_wrong_shard_and_resuming_makes_it_again(src, server, expected):
    server.inject(403, method="PUT", key="out/0/zarr.json")
    with pytest.raises(PermissionError):
        to_bucket(src, server)
    server.put("out/0/c/0/1", expected["0/c/1/0"])
    with pytest.raises(shardwise.CorruptDataError, match=r"0/c/0/1: chunk .* differs"):
        to_bucket(src, server, resume=True, verify=True)
    to_bucket(src, server, resume=True)
    assert held(server) == expected


def test_damage_that_is_copied_unseen_is_found_by_verify_and_not_kept(src, dst):
    values = v2_array(src, counting((8, 8)), (4, 4), compressors=numcodecs.GZip())
    good = (src / "0.1").read_bytes()
    (src / "0.1").write_bytes(good[:-1])
    with pytest.raises(shardwise.CorruptDataError, match=r"chunk \(0, 1\)"):
        shardwise.convert(src, dst, verify=True)
    (src / "0.1").write_bytes(good)
    shardwise.convert(src, dst, resume=True)
    assert_holds(dst, values)


def test_a_good_shard_outlives_later_damage_to_its_source(src, server, expected):
    server.inject(403, method="PUT", key="out/0/zarr.json")
    with pytest.raises(PermissionError):
        to_bucket(src, server)
    (src / "0/0.0").write_bytes(b"")
    with pytest.raises(shardwise.CorruptDataError, match=r"0/0\.0"):
        to_bucket(src, server, resume=True, verify=True)
    assert held(server)["0/c/0/0"] == expected["0/c/0/0"]


def test_verify_finds_an_invented_chunk(src, dst, levels):
    shardwise.convert(src, dst)
    os.remove(src / "0/1.1")
    with pytest.raises(shardwise.CorruptDataError, match="chunks that the source does not"):
        shardwise.convert(src, dst, resume=True, verify=True)


def test_minio_to_minio_with_a_shard_in_several_parts(src, s3, monkeypatch):
    url, options = s3
    values = np.random.default_rng(0).integers(0, 2**16, (24, 512, 1024), "uint16")
    v2_array(src, values, (1, 512, 512))
    shardwise.convert(src, f"{url}/v2", write_v2=True, storage_options=options)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    account = "--endpoint", options["endpoint"], "--region", options["region"]
    words = command("convert", f"{url}/v2", f"{url}/v3", "--verify", "--max-memory", "32MiB")
    subprocess.run([*words, *account], check=True)
    subprocess.run(command("verify", f"{url}/v3", *account), check=True)
    assert (shardwise.open_array(f"{url}/v3", storage_options=options)[...] == values).all()
