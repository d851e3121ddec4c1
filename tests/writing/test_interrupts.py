"""Ctrl-C at any instruction, exit and fork; and whose failure a write shares."""

import asyncio
import contextlib
import functools
import gc
import itertools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from traceback import walk_stack

import dask.array
import numpy as np
import pytest

import shardwise
from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget, Use
from shardwise.handles.array import ArrayHandle
from shardwise.handles.properties import handle_of
from shardwise.nodes.claim import MARKER, ClaimCheck, ClaimLostError
from tests.support.faces import as_aio
from tests.writing.helpers import create, reopen


def interrupted_at(step, call):
    """Raise at the entry to, or return from, this thread's `step`-th function, as a signal does.

    Returns the exception, which keeps its frames alive as a REPL would; None if `call` ended.
    """
    steps = itertools.count()

    def strike(frame, event, _):
        if event in ("call", "c_return") and next(steps) == step:
            raise KeyboardInterrupt

    try:
        sys.setprofile(strike)
        call()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return KeyboardInterrupt() if next(steps) > step else None  # struck in a finalizer


async def tasks_on_the_loop():
    return len(asyncio.all_tasks()) - 1


@pytest.mark.filterwarnings(
    "ignore::RuntimeWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("kind", ["write", "batch", "append", "attrs"])
def test_after_ctrl_c_anywhere_nothing_runs_and_no_batch_is_open(tmp_path, kind):
    array, kept = create(tmp_path, shape=(2, 4), chunks=(1, 4), shards=(2, 4)), []
    idle = runtime.current().block(tasks_on_the_loop())

    def in_a_batch():
        with array.batch():
            array[0] = -1

    call = {
        "write": lambda: array.write(0, -1),
        "batch": in_a_batch,
        "append": lambda: array.append([[-1] * 4]),
        "attrs": lambda: array.attrs.update(a=len(kept)),
    }[kind]
    while error := interrupted_at(len(kept), call):
        kept.append(error)
        assert runtime.current().block(tasks_on_the_loop()) <= idle
        array[0] = len(kept)
        assert reopen(tmp_path)[0, 0] == len(kept)
    assert len(kept) > 20
    kept.clear()
    gc.collect()  # of coroutines that were never begun, while their warnings are off
    assert (reopen(tmp_path)[2:] == -1).all()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_a_lease_leaves_the_budget_as_it_was():
    budget = Budget(100)

    def use():
        with budget.lease(Use.DECODE, 8):
            pass

    for step in itertools.count():
        if not interrupted_at(step, use):
            break
        if budget.used:
            gc.collect()
        assert budget.used == budget.uses[Use.DECODE].used == 0
    assert step > 5


def test_a_cancelled_write_does_not_land_after_its_call(server):
    array = as_aio(create(server.s3()))

    async def cancel_then_write():
        loop = asyncio.get_running_loop()
        task = asyncio.create_task(array.write(np.s_[:4, :4], 1))
        server.inject(lambda _: loop.call_soon_threadsafe(task.cancel) and 0.3, method="PUT")
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(cancel_then_write())
    assert server.in_flight == 0


def test_a_batch_works_as_a_decorator_and_on_an_exit_stack(tmp_path):
    array = create(tmp_path)

    def write(value):
        array[0, 0] = value
        assert reopen(tmp_path)[0, 0] == value - 1

    decorated = array.batch()(write)
    decorated(1)
    decorated(2)
    with contextlib.ExitStack() as stack:
        stack.enter_context(array.batch())
        write(3)
    assert reopen(tmp_path)[0, 0] == 3


def test_a_thread_from_outside_a_batch_writes_at_once_and_hears_of_its_failure(server):
    array = create(server.s3())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(bool).result()
        with array.batch():
            array[0, :2] = 1
            pool.submit(array.write, (0, 1), 2).result()
            assert reopen(server.s3())[0, :2].tolist() == [1, 2]
            server.inject(403, method="PUT")
            assert isinstance(pool.submit(array.write, (7, 7), 2).exception(), PermissionError)


@pytest.mark.usefixtures("steady")
def test_a_batch_that_fails_on_one_shard_keeps_its_threads_other_shards(server):
    array = create(server.s3())
    server.inject(403, key="data/c/0/0", times=2)  # on each path
    server.inject(0.2, key="data/c/1/1")
    with pytest.raises(PermissionError), array.batch():
        array[0, 0] = 1
        (thread := threading.Thread(target=array.write, args=((7, 7), 2))).start()
        thread.join()
    assert array[7, 7] == 2


def test_a_batch_that_cannot_be_stored_does_not_fail_calls_to_other_shards(server):
    array = create(server.s3())
    server.inject(403, key="data/c/0/0", times=None)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(bool).result()
        with pytest.raises(PermissionError), array.batch():
            array[0, 0] = 1
            pool.submit(array.write, (7, 7), 2).result()
            assert pool.submit(array.read, (7, 7)).result() == 2
    assert array[7, 7] == 2


def test_replacing_an_array_by_a_computed_one_is_not_stopped_halfway(server, ctrl_c):
    url, options = server.s3()
    array = create(server.s3(), data=1)
    server.inject(lambda _: ctrl_c() or 0.3, method="PUT", key="data/c/*")
    with pytest.raises(KeyboardInterrupt):
        shardwise.from_dask(array.to_dask() + 1, url, storage_options=options, overwrite=True)
    assert (reopen(server.s3())[...] == 2).all()
    assert sorted(server.objects) == ["data/c/0/0", "data/zarr.json"]


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield functools.partial(signal.pthread_kill, threading.get_ident(), signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_a_second_ctrl_c_does_not_let_the_threads_of_dask_write_later(server, ctrl_c):
    array, main = create(server.s3(), shape=(4, 4), max_memory=100), threading.get_ident()

    def waits_for_them():
        stack = [frame.f_code.co_name for frame, _ in walk_stack(sys._current_frames()[main])]
        return stack[0] == "wait" and "close" in stack

    async def interrupt_twice(request):
        if request.method == "PUT" and request.key == "data/c/0/0":
            server.before_body = None
            ctrl_c()
            while not waits_for_them():
                await asyncio.sleep(0.01)
            ctrl_c()
            await asyncio.sleep(0.2)

    server.before_body = interrupt_twice
    with pytest.raises(KeyboardInterrupt):
        array[...] = dask.array.ones((4, 4))
    assert "data/c/0/0" in server.objects


def test_ctrl_c_does_not_leave_the_scratch_array_of_an_assignment(server, ctrl_c):
    array = create(server.s3(), shape=(4, 4), data=1, max_memory=100)

    def interrupt_the_removal(request):
        if "list-type" in request.query:
            server.clear_faults()
            return ctrl_c() or 0.2

    server.inject(interrupt_the_removal, times=None)
    with pytest.raises(KeyboardInterrupt):
        array[...] = array.to_dask() + 1
    assert sorted(server.objects) == ["data/c/0/0", "data/zarr.json"]


def test_a_superseded_writer_gets_no_share_in_the_turn_of_its_successor(server):
    handle = handle_of(create(server.s3(), shape=(4, 4)))
    server.put(f"data/{MARKER}", b'{"run": "new"}')
    checks = {run: ClaimCheck(handle.store, run) for run in ("old", "new")}

    def write(run, value):
        its = ArrayHandle(handle.store, handle.document, handle.options, claim=checks[run])
        return its.begin_write(its.select(...), value)

    async def together():
        writes = write("new", 1), write("new", 2), write("old", 3)
        return await asyncio.gather(*writes, return_exceptions=True)

    assert isinstance(runtime.current().block(together())[2], ClaimLostError)
    assert (reopen(server.s3())[...] == 2).all()


def test_only_the_write_to_a_damaged_chunk_fails(server):
    array = as_aio(create(server.s3(), data=1))
    server.put("data/c/0/0", b"\0" + server.get("data/c/0/0")[1:])

    async def together():
        writes = [array.write(cell, 2) for cell in [(3, 3), (3, 2), (0, 0), (2, 2)]]
        return await asyncio.gather(*writes, return_exceptions=True)

    outcomes = runtime.current().block(together())
    assert [type(it) is shardwise.CorruptDataError for it in outcomes] == [0, 0, 1, 0]
    assert reopen(server.s3())[2:4, 2:4].tolist() == [[2, 1], [2, 2]]


def output_of(script):
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    return done.stdout + done.stderr


@pytest.mark.parametrize("kind", ["s3", "http"])
def test_an_exit_handler_from_before_the_import_can_read(server, kind):
    create(server.s3(), data=1)
    url, options = getattr(server, kind)()
    script = f"""
import atexit
atexit.register(lambda: print(array[...].sum()))
import shardwise
(array := shardwise.open_array({url!r}, storage_options={options!r}))[0, 0]
"""
    assert output_of(script) == "64\n"


def test_a_child_forked_while_the_memory_store_is_busy_can_write():
    script = """
import os, signal, threading, warnings, shardwise
from shardwise.store import memory
warnings.simplefilter("ignore")
memory._LOCK.acquire()
threading.Timer(0.2, memory._LOCK.release).start()
if not os.fork():
    signal.alarm(20)
    print(shardwise.create_array("memory://a", data=[7])[0], flush=True)
    os._exit(0)
os.wait()
"""
    assert output_of(script) == "7\n"
