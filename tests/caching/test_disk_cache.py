import asyncio
import errno
import json
import math
import os
import random
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import shardwise
from shardwise.storage import cache_folder
from shardwise.storage.cache_folder import CacheFolder
from tests.caching.conftest import CHUNK, VALUES, Bucket, same
from tests.support.server import SECRET_KEY
from tests.support.tuning import tune


@pytest.fixture
def options(tmp_path):
    """With no cache in memory, a new handle knows no more than a new process would."""
    return {"cache_dir": tmp_path / "cache", "cache_bytes": 0}


def files(options):
    return sorted(path for path in options["cache_dir"].rglob("*") if path.is_file())


def in_a_process(bucket, options, code):
    url, account = bucket.place
    given = json.dumps(options | {"storage_options": account}, default=str)
    start = f"import json, shardwise; a = shardwise.open_array({url!r}, **json.loads({given!r}))"
    return subprocess.Popen([sys.executable, "-c", f"{start}\n{code}"])


@pytest.mark.parametrize("shards", [(16, 32, 32), None])
@pytest.mark.usefixtures("steady")
def test_another_process_fetches_no_chunk_again(server, options, shards):
    bucket = Bucket(server, shards=shards)
    assert in_a_process(bucket, options, "a[:16]").wait() == 0
    array = bucket.open(**options)
    same(array[3:12, 5:], VALUES[3:12, 5:])
    assert bucket.methods() == ["HEAD"] * (1 if shards else 8)
    assert array.stats.bytes_from_disk == 8 * (CHUNK + 4)
    same(bucket.open(**options, max_age=math.inf)[:16], VALUES[:16])
    assert bucket.methods() == []


@pytest.mark.usefixtures("steady")
def test_only_what_is_missing_is_fetched(bucket, options):
    bucket.open(**options)[:8, :16]
    same(bucket.open(**options)[:16], VALUES[:16])
    assert bucket.chunks_sent() == 6


def test_it_is_never_stale(bucket, options):
    bucket.open(**options)[...]
    bucket.stranger()[0] = -1
    assert (bucket.open(**options)[0] == -1).all()


def test_a_write_ends_the_trust_of_other_processes(bucket, options):
    options["max_age"] = math.inf
    bucket.open(**options)[...]
    assert in_a_process(bucket, options | {"mode": "r+"}, "a[0] = -1").wait() == 0
    assert (bucket.open(**options)[0] == -1).all()


def test_equal_names_on_other_servers_and_other_arrays_are_kept_apart(server, tls_server, options):
    options["max_age"] = math.inf
    secure = {"client_options": {"root_certificate": tls_server.certificate}}
    url, account = tls_server.s3("a")
    places = [server.s3("a"), server.s3("b"), (url, account | secure)]
    for value, (url, account) in enumerate(places, 1):
        shardwise.create_array(url, data=[value], storage_options=account)
    for _ in range(2):
        for value, (url, account) in enumerate(places, 1):
            assert shardwise.open_array(url, storage_options=account, **options)[0] == value


def test_a_refusal_that_one_takes_for_absence_is_still_an_error_for_others(bucket, options):
    (url, account), options["max_age"] = bucket.place, math.inf
    bucket.server.inject(403, key="*/c/*", times=None)
    lenient = account | {"forbidden_as_missing": True}
    for cache_bytes in 0, "auto":
        options["cache_bytes"] = cache_bytes
        assert not shardwise.open_array(url, storage_options=lenient, **options)[0].any()
        with pytest.raises(PermissionError):
            bucket.open(**options)[0]


DAMAGE = {
    "emptied": lambda data, _: b"",
    "cut": lambda data, _: data[: len(data) // 2],
    "longer": lambda data, _: data + b"\0",
    "zeroed": lambda data, _: bytes(len(data)),
    "a bit": lambda data, _: data[:20] + bytes([data[20] ^ 1]) + data[21:],
    "another's": lambda _, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("kind", ["pieces", "indexes"])
@pytest.mark.usefixtures("steady")
def test_a_damaged_file_costs_one_fetch(server, options, damage, kind):
    bucket, options["max_age"] = Bucket(server, compressors=None), math.inf
    bucket.open(**options)[...]
    chosen = [it for it in files(options) if ("-" in it.name) == (kind == "pieces")]
    chosen = [path for path in chosen if path.name != "ledger"]
    contents = [path.read_bytes() for path in chosen]
    for path, data, other in zip(chosen, contents, contents[1:] + contents[:1]):
        path.write_bytes(damage(data, other))
    for expected in True, False:
        same(bucket.open(**options)[...], VALUES)
        assert bool(bucket.methods()) == expected


@pytest.mark.usefixtures("steady")
def test_the_folder_may_be_deleted_at_any_time(bucket, options):
    array = bucket.open(**options)
    array[...]
    shutil.rmtree(options["cache_dir"])
    bucket.methods()
    for expected in 32, 0:
        same(array[...], VALUES)
        assert bucket.chunks_sent() == expected


def test_a_full_disk_is_logged_once_and_leaves_nothing(bucket, options, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache_folder, "_checksum", full)
    same(bucket.open(**options)[...], VALUES)
    assert [path.name for path in files(options)] == ["ledger"]
    assert len(caplog.records) == 1 and "No space left" in caplog.text


def test_processes_that_share_a_small_cache_and_are_killed(bucket, options):
    options["cache_dir_bytes"] = 16 * CHUNK
    code = """
import numpy as np
values, dice = np.arange(1, a.size + 1).reshape(a.shape), np.random.default_rng()
while True:
    plane = dice.integers(64)
    assert (a[plane] == values[plane]).all()"""
    processes = [in_a_process(bucket, options, code) for _ in range(3)]
    try:
        while len(bucket.server.log) < 600 and all(it.poll() is None for it in processes):
            time.sleep(0.02)
    finally:
        for process in processes:
            process.kill()
    assert [process.wait() for process in processes] == [-9] * 3
    same(bucket.open(**options)[...], VALUES)
    # An eviction cannot count the files that others are still writing, but the next one does.
    folder = CacheFolder(str(options["cache_dir"]), 16 * CHUNK)
    for number in range(4):
        folder.write(f"more/{number}", bytes(4 * CHUNK))
    assert sum(path.stat().st_size for path in files(options)) <= 16 * CHUNK


def test_it_is_bounded_and_drops_what_was_used_longest_ago(tmp_path):
    folder, dice = CacheFolder(str(tmp_path), 1 << 20), random.Random(0)
    (tmp_path / "mine").write_text("not the cache's")
    folder.write("a/b/often", b"used")
    for number in range(300):
        folder.write(f"a/{number // 3}/{number}", dice.randbytes(dice.randrange(40_000)))
        assert folder.read("a/b/often", 4) == b"used"
        used = sum(path.lstat().st_blocks * 512 for path in tmp_path.glob("*/a/**/*"))
        assert used <= 1 << 20
        if number % 100 == 50:
            next(tmp_path.glob("*/ledger")).unlink()
        if number % 10 == 0:
            time.sleep(0.01)  # past the tick of the file system's clock
    assert used > 0.7 * (1 << 20) and folder.read("a/99/299", 1 << 20) is not None
    assert (tmp_path / "mine").exists()


def test_its_files_are_private_and_hold_no_secret(bucket, options):
    before = os.umask(0)
    try:
        bucket.open(**options)[...]
        web = bucket.server.http()[0].replace("//", f"//me:{SECRET_KEY}@") + f"?sig={SECRET_KEY}"
        shardwise.open_array(web, **options)[...]
    finally:
        os.umask(before)
    for path in options["cache_dir"], *options["cache_dir"].rglob("*"):
        assert path.stat().st_mode & 0o077 == 0 and SECRET_KEY not in str(path)
        assert path.is_dir() or SECRET_KEY.encode() not in path.read_bytes()


@pytest.mark.usefixtures("steady")
def test_a_folder_that_others_could_write_to_is_not_used(bucket, options, caplog):
    bucket.open(**options)[...]
    next(options["cache_dir"].iterdir()).chmod(0o777)
    same(bucket.open(**options)[...], VALUES)
    assert bucket.chunks_sent() == 32 and "open to other users" in caplog.text


@pytest.mark.usefixtures("steady")
def test_rows_of_uncompressed_chunks_are_pieced_together_rightly(server, options):
    bucket = Bucket(server, chunks=(16, 32, 32), shards=(64, 32, 32), compressors=None)
    array, dice = bucket.open(**options), np.random.default_rng(0)
    for start, stop in np.sort(dice.integers(0, 65, (60, 2))):
        same(array[start:stop], VALUES[start:stop])
    assert array.stats.bytes_from_disk > array.stats.bytes


def test_a_local_array_is_not_copied(tmp_path, options):
    shardwise.create_array(tmp_path / "a", data=VALUES, **options)[...]
    assert not options["cache_dir"].exists()


@pytest.mark.usefixtures("steady")
def test_a_shard_that_has_changed_costs_only_its_index_and_the_chunk(bucket, options):
    bucket.open(**options)[0, 0, 0]
    bucket.stranger()[0, 0, 0] = -1
    assert bucket.open(**options)[0, 0, 0] == -1
    assert bucket.chunks_sent() == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_change_through_a_handle_that_has_gone_ends_the_trust_in_a_child_too(bucket, options):
    (array := bucket.open(max_age=math.inf, **options))[0, 0, 0]
    url, account = bucket.place
    shardwise.open_array(url, "r+", storage_options=dict(reversed(account.items())))[0] = -1
    if not (child := os.fork()):
        try:
            os._exit(int(array[0, 0, 0] != -1))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    del array
    assert bucket.open(max_age=math.inf, **options)[0, 0, 0] == -1


def test_a_shard_that_was_cached_with_damage_reads_again_once_repaired(bucket, options):
    """A chunk that comes unasked with its shard is kept without being decoded."""
    tune(latency=0.05, rate=1e9, stream_rate=1e9)
    url, account = bucket.place
    store = shardwise.open_store(url, storage_options=account)

    async def flip_a_bit():
        shard = bytearray(await (await store.read("c/0/0/0")).read())
        shard[0] ^= 1
        await store.write("c/0/0/0", bytes(shard))

    asyncio.run(flip_a_bit())
    same(bucket.open(**options)[15, 16:], VALUES[15, 16:])
    with pytest.raises(shardwise.CorruptDataError):
        bucket.open(**options)[0]
    asyncio.run(flip_a_bit())
    same(bucket.open(**options)[0], VALUES[0])
