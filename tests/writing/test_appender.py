import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
import zarr

import shardwise
from tests.service.running import until
from tests.support.faces import as_aio
from tests.writing.helpers import counting, create, reopen, with_tensorstore

FRAMES = counting((20, 8))


def empty(place, **arguments):
    return create(place, **{"shape": (0, 8)} | arguments)


def shard_requests(server, method):
    return sorted(r.key[5:] for r in server.log if r.method == method and "/c/" in r.key)


@pytest.mark.parametrize("seed", range(60))
def test_any_stream_reads_back_in_zarr_python_and_tensorstore(tmp_path, seed, request):
    dice = np.random.default_rng(seed)
    rank = dice.integers(1, 4)
    axis, chunks = int(dice.integers(-rank, rank)), dice.integers(1, 4, rank)
    if seed % 3 == 0:
        request.getfixturevalue("streamed")
    model = dice.integers(0, 9, dice.integers(1, 7, rank), "i4").take(range(seed % 2), axis)
    layout = {"chunks": chunks.tolist(), "compressors": dice.choice(["zstd", None])}
    layout["shards"] = (chunks * dice.integers(1, 4, rank)).tolist() if seed % 5 else None
    layout["max_memory"] = [None, 1, 2000][dice.integers(3)]
    layout["index_location"] = "start" if seed % 5 == 1 else "end"
    array = shardwise.create_array(tmp_path, data=model, **layout)
    for _ in range(2):
        with array.appender(axis) as frames:
            for _ in range(dice.integers(8)):
                shape = [*model.shape]
                shape[axis] = dice.integers(6)
                new = dice.integers(0, 9, shape, "i2") * (dice.random() < 0.7)
                model = np.concatenate([model, new], axis)
                frames.append(new)
                new[...] = -1
                if dice.random() < 0.2:
                    frames.flush()
                    np.testing.assert_array_equal(array[...], model)
        np.testing.assert_array_equal(zarr.open_array(tmp_path)[...], model)
        np.testing.assert_array_equal(with_tensorstore(tmp_path), model)
    assert not array._handle.stored.budget.used


def test_on_every_store(writable):
    array = empty(writable)
    for part in FRAMES[:5], FRAMES[5:]:
        with array.appender() as frames:
            for frame in part:
                frames.append([frame])
    assert np.array_equal(reopen(writable)[...], FRAMES) and array.shape == FRAMES.shape


def test_text_and_zarr_v2_under_consolidated_metadata(tmp_path):
    root = zarr.create_group(tmp_path, zarr_format=2)
    root.create_array("a", shape=(0,), dtype=str, chunks=(2,))
    zarr.consolidate_metadata(tmp_path)
    with shardwise.open_array(tmp_path / "a", "r+").appender() as frames:
        frames.append(["one", "", "three"])
    assert zarr.open_consolidated(tmp_path)["a"][...].tolist() == ["one", "", "three"]


async def test_from_asyncio(tmp_path):
    async with as_aio(empty(tmp_path)).appender() as frames:
        await frames.append(FRAMES[:3])
        await frames.flush()
        assert reopen(tmp_path).shape == (3, 8)
        await frames.append(FRAMES[3:])
    assert np.array_equal(with_tensorstore(tmp_path), FRAMES)


def test_each_shard_is_uploaded_once_and_never_read(server):
    with empty(server.s3()).appender() as frames:
        for frame in FRAMES[:18]:
            frames.append(frame[None])
    assert shard_requests(server, "PUT") == [f"c/{t}/{x}" for t in range(5) for x in range(2)]
    assert shard_requests(server, "GET") == shard_requests(server, "HEAD") == []


def test_the_shape_grows_in_the_background_and_only_over_what_is_stored(server):
    array = empty(server.s3())
    reader, arrived, go_on = reopen(server.gcs()), threading.Event(), threading.Event()
    server.inject(
        lambda _: None if go_on.is_set() else arrived.set() or 500, key="*/c/1/1", times=9
    )
    with array.appender() as frames:
        frames.append(FRAMES[:14])
        until(lambda: arrived.is_set() and array.shape[0] and server.get("data/c/2/1"))
        reader.refresh()
        assert np.array_equal(reader[...], FRAMES[:4])
        go_on.set()
    assert array.shape == (14, 8)


def test_a_kill_loses_only_the_unfinished_shard(tmp_path):
    empty(tmp_path)
    code = """
import sys, time, numpy as np, shardwise
frames = shardwise.open_array(sys.argv[1], "r+").appender()
frames.append(np.arange(1, 89).reshape(11, 8))
time.sleep(600)"""
    with subprocess.Popen([sys.executable, "-c", code, tmp_path]) as process:
        try:
            until(lambda: reopen(tmp_path).shape == (8, 8))
        finally:
            process.send_signal(signal.SIGKILL)
    with reopen(tmp_path).appender() as frames:
        frames.append(FRAMES[8:])
    assert np.array_equal(with_tensorstore(tmp_path), FRAMES)


@pytest.mark.parametrize("length", [0, 1])
@pytest.mark.parametrize("shards", [(4, 4), None])
def test_what_a_killed_appender_left_beyond_the_shape_is_replaced(writable, shards, length):
    create(writable, shape=FRAMES.shape, data=FRAMES, shards=shards)
    array = reopen(writable)
    document = array._handle.document | {"shape": [length, 8]}
    store = array._handle.store
    shardwise.api.node.block(
        store.write("zarr.json", shardwise.format.documents.serialize(document))
    )
    with array.appender() as frames:
        frames.append(np.zeros((9, 8)))
    assert array.shape == (length + 9, 8) and not array[length:].any()


def test_a_write_over_the_whole_array_spares_frames_that_are_about_to_show(server):
    array, other = create(server.s3(), shape=(1, 8), data=FRAMES[:1]), reopen(server.gcs())
    written, go_on = threading.Event(), threading.Event()

    def hold_the_growth(_):
        if shard_requests(server, "PUT") and not go_on.is_set():
            written.set()
            return 503

    server.take_log()
    server.inject(hold_the_growth, method="PUT", key="*/zarr.json", times=None)
    with array.appender() as frames:
        frames.append(FRAMES[1:4])
        assert written.wait(30)
        other[...] = 7
        go_on.set()
    assert np.array_equal(array[...], [[7] * 8, *FRAMES[1:4]])


@pytest.mark.parametrize("rival", ["appender", "append", "resize"])
@pytest.mark.parametrize("length", [0, 1])
def test_a_rival_is_noticed_and_keeps_its_values(writable, rival, length):
    array, other = create(writable, shape=(length, 8)), reopen(writable)
    theirs = -FRAMES[:6] * (rival != "resize")
    frames = array.appender()
    frames.append(FRAMES[:1])
    if rival == "appender":
        with other.appender() as second:
            second.append(theirs)
    else:
        other.append(theirs) if rival == "append" else other.resize((length + 6, 8))
    with pytest.raises(shardwise.ConflictError, match=rf"another writer .* \({length}, 8\)"):
        frames.close()
    assert np.array_equal(reopen(writable)[length:], theirs)


def test_a_failure_in_the_background_is_raised_by_the_next_call(server):
    array = empty(server.s3())
    server.inject(403, method="PUT", key="*/c/1/*", times=None)
    with array.appender() as frames:
        frames.append(FRAMES[:4])
        frames.flush()
        frames.append(FRAMES[4:8])
        until(lambda: frames._handle._failure)
        for call in lambda: frames.append(FRAMES[8:9]), frames.flush:
            with pytest.raises(PermissionError, match="c/1/"):
                call()
    assert np.array_equal(reopen(server.s3())[...], FRAMES[:4])
    assert not array._handle.stored.budget.used


def test_it_blocks_when_the_budget_is_full(server):
    frame = np.random.default_rng(0).integers(1, 256, (1, 1 << 16), "u1")
    layout = {"shape": (0, 1 << 16), "dtype": "u1", "chunks": frame.shape, "shards": (2, 1 << 16)}
    array, go_on, taken = create(server.s3(), **layout, max_memory="2MiB"), threading.Event(), []
    server.inject(lambda _: None if go_on.is_set() else 503, key="*/c/*", times=None)

    def camera():
        with array.appender() as frames:
            for _ in range(100):
                taken.append(frames.append(frame))

    (thread := threading.Thread(target=camera)).start()
    until(lambda: len(shard_requests(server, "PUT")) > 20)
    blocked_at = len(taken)
    go_on.set()
    thread.join()
    assert 4 <= blocked_at <= 32 and np.array_equal(array[...], frame.repeat(100, 0))


def test_a_large_shard_goes_up_on_condition(server, streamed):
    values = np.random.default_rng(0).integers(0, 256, (12, 1 << 20), "u1")
    layout = {"dtype": "u1", "chunks": (1, 1 << 20), "shards": values.shape}
    with (array := create(server.s3(), shape=(0, 1 << 20), **layout)).appender() as frames:
        frames.append(values)
    assert [request.if_absent for request in server.log if request.received > 1 << 20] == [True]
    assert np.array_equal(array[...], values)


def test_frames_are_stored_even_if_the_block_raises(tmp_path):
    with pytest.raises(KeyboardInterrupt), empty(tmp_path).appender() as frames:
        frames.append(FRAMES[:3])
        raise KeyboardInterrupt
    assert np.array_equal(with_tensorstore(tmp_path), FRAMES[:3])


def test_misuse(tmp_path):
    array = empty(tmp_path)
    with pytest.raises(PermissionError, match="read-only"):
        reopen(tmp_path, "r").appender()
    with pytest.raises(ValueError, match="axis 2"):
        array.appender(2)
    with array.appender() as frames:
        for wrong, words in (FRAMES[0], "cannot append"), ([["x"] * 8], "cannot be stored"):
            with pytest.raises(ValueError, match=words):
                frames.append(wrong)
        frames.append(FRAMES[:1])
    frames.close()
    with pytest.raises(ValueError, match="closed"):
        frames.append(FRAMES[:1])
    assert array.shape == (1, 8)


def test_one_that_is_dropped_stores_its_frames(tmp_path):
    (array := empty(tmp_path)).appender().append(FRAMES[:3])
    until(lambda: gc.collect() is not None and array.shape == (3, 8))
    assert np.array_equal(with_tensorstore(tmp_path), FRAMES[:3])


def test_one_that_is_never_closed_stores_its_frames_at_exit(writable):
    url, options = writable
    if url.startswith("memory"):
        pytest.skip("ends with its process")
    empty(writable)
    code = f"""import shardwise
frames = shardwise.open_array({url!r}, "r+", storage_options={options!r}).appender()
frames.append({FRAMES[:7].tolist()})"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert np.array_equal(reopen(writable)[...], FRAMES[:7])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_appender_that_crosses_a_fork_raises(tmp_path):
    with empty(tmp_path).appender() as frames:
        frames.append(FRAMES[:1])
        if not (child := os.fork()):
            try:
                frames.append(FRAMES[1:])
            except shardwise.ShardwiseError:
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("how", ["assigning", "appending"])
def test_a_loop_that_rewrites_a_shard_gets_one_warning(tmp_path, how):
    array = create(tmp_path, shape=(32 * (how == "assigning"), 8), shards=(32, 8))
    with pytest.warns(UserWarning, match=r"batch\(\).*appender\(\)") as caught:
        for row in range(30):
            array.append(FRAMES[:1]) if how == "appending" else array.write(row, 1)
    assert [warning.filename for warning in caught] == [__file__]


def test_other_loops_get_none(tmp_path):
    array = create(tmp_path, shape=(128, 8))
    with warnings.catch_warnings(action="error"):
        for row in range(30):
            array[:4] = array[4 * row] = row
        with array.batch():
            for row in range(30):
                array[0] = row


@pytest.mark.parametrize("shards", [(4, 4), None])
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("batched", [False, True])
def test_a_late_appender_spares_an_append_of_the_fill_value(writable, shards, rows, batched):
    array, other = empty(writable, shards=shards), reopen(writable)
    frames = array.appender()
    frames.append(FRAMES[:1])
    until(frames._handle._checks.done)
    with other.batch() if batched else contextlib.nullcontext():
        other.append(np.zeros((rows, 8)))
    with pytest.raises(shardwise.ConflictError, match="another writer"):
        frames.close()
    assert other.shape == (rows, 8) and not other[...].any()


def test_the_frames_before_a_shard_that_fails_are_kept(server):
    array = empty(server.s3())
    server.inject(403, method="PUT", key="*/c/2/*", times=None)
    server.inject(503, method="PUT", key="*/c/0/0", times=4)
    with pytest.raises(PermissionError, match="c/2/"), array.appender() as frames:
        frames.append(FRAMES[:12])
    assert np.array_equal(reopen(server.s3())[...], FRAMES[:8])


def test_a_failure_that_nobody_heard_of_is_told_in_the_end(server):
    server.inject(403, method="PUT", key="*/c/*", times=None)
    (frames := empty(server.s3()).appender()).append(FRAMES[:4])
    handle = weakref.ref(frames._handle)
    until(lambda: handle()._failure and not handle()._tasks)
    with pytest.warns(UserWarning, match="never closed.*lost.*c/0/") as caught:
        del frames
        until(lambda: gc.collect() is not None and len(caught))


def test_a_recording_can_be_trimmed_before_it_is_closed(tmp_path):
    with (array := empty(tmp_path)).appender() as frames:
        frames.append(FRAMES)
        frames.flush()
        array.resize((2, 8))
    assert array.shape == (2, 8)


def test_frames_that_waited_in_files_hold_no_descriptors(tmp_path):
    array = empty(tmp_path, chunks=(1, 8), shards=(200, 8), max_memory=1)
    with array.appender() as frames:
        before = len(os.listdir("/dev/fd"))
        frames.append(np.ones((100, 8)))
        assert len(os.listdir("/dev/fd")) < before + 20


def test_a_late_appender_spares_rows_that_were_appended_and_then_cleared(writable):
    array, other = empty(writable), reopen(writable)
    frames = array.appender()
    frames.append(FRAMES[:4])
    frames.flush()
    other.append(FRAMES[:4])
    other[4:] = 0  # which deletes their shards
    frames.append(FRAMES[:4] + 1)
    with pytest.raises(shardwise.ConflictError, match="another writer"):
        frames.close()
    assert other.shape == (8, 8) and not other[4:].any()
