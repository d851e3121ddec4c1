"""A write keeps asking for its array's metadata. That must not bury a store that is slow."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import shardwise
from shardwise.concurrency import runtime
from shardwise.nodes.claim import MARKER
from tests.pipeline import helpers as pipeline
from tests.service.running import until
from tests.writing.helpers import counting, create, reopen

pytestmark = pytest.mark.usefixtures("steady")
WRITERS = 12
LONG = {"shape": (256, 256), "chunks": (256, 256), "shards": None, "compressors": None}
STRINGS = LONG | {"shape": (2,), "chunks": (2,), "dtype": str}
STALL = 4  # seconds, in which each write has twenty chances to ask


class Stall:
    """Holds the requests that `applies` to, from the first that `begins` the stall."""

    def __init__(self, begins, applies=lambda request: True):
        self.begins, self.applies, self.held = begins, applies, []
        self.begun, self.over = threading.Event(), threading.Event()

    async def __call__(self, request):
        if self.begins(request):
            self.begun.set()
        if self.begun.is_set() and self.applies(request) and not self.over.is_set():
            self.held.append(request)
            while not self.over.is_set():
                await asyncio.sleep(0.01)

    def questions(self, name="zarr.json"):
        return sum(it.method == "GET" and it.key.endswith(name) for it in self.held)


@pytest.mark.parametrize(("method", "most"), [("GET", 3), ("PUT", 8)])
def test_questions_do_not_pile_up_on_a_store_that_has_stalled(server, method, most):
    arrays, values = [create(server.s3(f"a{n}")) for n in range(WRITERS)], counting((2, 2))
    stalls = {
        f"a{n}": Stall(lambda it: it.method == method and "/c/" in it.key) for n in range(WRITERS)
    }
    server.before_body = lambda request: stalls[request.key.partition("/")[0]](request)
    with ThreadPoolExecutor(WRITERS) as pool:
        try:
            writes = [pool.submit(array.write, np.s_[:2, :2], values) for array in arrays]
            assert all(stall.begun.wait(30) for stall in stalls.values())
            time.sleep(STALL)
        finally:
            for stall in stalls.values():
                stall.over.set()
    assert sum(stall.questions() for stall in stalls.values()) <= most * WRITERS
    for write, array in zip(writes, arrays):
        write.result()
        assert_array_equal(array[:2, :2], values)


def test_an_upload_is_watched_within_the_grace_though_no_question_is_answered(server):
    array, is_deaf = create(server.s3()), True
    server.before_body = stall = Stall(
        lambda it: it.method == "PUT" and "/c/" in it.key, lambda it: is_deaf
    )
    with ThreadPoolExecutor(1) as pool:
        try:
            write = pool.submit(array.write, (slice(4), slice(4)), 1)
            assert stall.begun.wait(30)
            until(lambda: stall.questions() >= 10, 20)  # doubling pauses would take a minute
            del server.objects["data/zarr.json"]
            is_deaf = False
            with pytest.raises(shardwise.NotFoundError, match="no longer exists"):
                write.result(20)
        finally:
            stall.over.set()


@contextlib.contextmanager
def stalled_uploads(server, layout=LONG, value=1):
    """Gives the stalls of many arrays, each during its long upload. Other arrays are just slow."""

    async def hold(request):
        if stall := stalls.get(request.key.partition("/")[0]):
            return await stall(request)
        await asyncio.sleep(0.5)

    arrays = [create(server.s3(f"a{n}"), **layout) for n in range(WRITERS)]
    stalls = {
        f"a{n}": Stall(lambda it: it.method == "PUT" and "/c/" in it.key) for n in range(WRITERS)
    }
    server.before_body = hold
    with ThreadPoolExecutor(WRITERS) as pool:
        try:
            writes = [pool.submit(array.write, ..., value) for array in arrays]
            yield stalls.values()
        finally:
            server.before_body = None
            for stall in stalls.values():
                stall.over.set()
    for write, array in zip(writes, arrays):
        write.result()
        assert (array[...] == value).all()


@pytest.mark.parametrize(
    ("layout", "value", "fitting"),
    [(LONG, 1, WRITERS), (STRINGS, "x" * 20_000, 4)],  # unseen strings are lent much memory
    ids=["numbers", "strings"],
)
def test_long_uploads_are_watched_within_the_grace_however_many_questions_are_open(
    server, layout, value, fitting
):
    with stalled_uploads(server, layout, value) as stalls:
        # Pauses that grow with the lag would take a minute.
        until(lambda: sum(stall.questions() >= 14 for stall in stalls) >= fitting, 20)


def left_to_zarr(server, folder, selection=...):
    with zarr.config.set(pipeline.OURS):
        store = pipeline.through_obstore(server.s3("late"))
        array = pipeline.create(store, **LONG, serializer=pipeline.Mine())
    return lambda: array.__setitem__(selection, 1)


def swapped_for_zarr(server, folder):
    return left_to_zarr(server, folder, slice(1, None))


def copied_as_it_is(server, folder):
    shardwise.open_group(folder, "w")
    (folder / "notes.txt").write_bytes(bytes(1 << 18))
    url, options = server.s3("late")
    return lambda: shardwise.convert(folder, url, storage_options=options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prepare", "name"),
    [(left_to_zarr, "zarr.json"), (swapped_for_zarr, "zarr.json"), (copied_as_it_is, MARKER)],
)
def test_long_uploads_that_bypass_the_engine_are_watched_too(server, tmp_path, prepare, name):
    async def hold(request):
        await (others if request.key.startswith("a") else late)(request)

    write = prepare(server, tmp_path)
    arrays = [create(server.s3(f"a{n}")) for n in range(30)]
    late = Stall(lambda it: it.method == "PUT" and it.key.endswith(("c/0/0", "notes.txt")))
    server.before_body, others = hold, Stall(lambda _: True)
    with ThreadPoolExecutor(len(arrays) + 1) as pool:
        try:
            calls = [pool.submit(write)]
            assert late.begun.wait(30)
            calls += [pool.submit(array.__getitem__, (0, 0)) for array in arrays]
            until(lambda: late.questions(name) >= 14, 25)
        finally:
            late.over.set()
            others.over.set()
    assert not any(call.exception() for call in calls)


def test_no_further_upload_leaves_while_many_questions_are_open(server):
    late = create(server.s3("late"), **LONG)
    with ThreadPoolExecutor(1) as pool, stalled_uploads(server) as stalls:
        until(lambda: min(stall.questions() for stall in stalls) >= 3, 20)
        write = pool.submit(late.write, ..., 1)
        time.sleep(STALL)
        assert "late/c/0/0" not in server.objects
    write.result()
    assert late[...].all()


def test_an_upload_does_not_wait_for_the_questions_of_reads(server):
    async def hold(request):
        await (stall(request) if request.key.startswith("a") else asyncio.sleep(0.5))

    arrays = [create(server.s3(f"a{n}")) for n in range(30)]
    late = create(server.s3("late"), **LONG)
    stall = Stall(lambda _: True, lambda it: it.key.endswith("zarr.json"))
    server.before_body = hold
    with ThreadPoolExecutor(len(arrays) + 1) as pool:
        try:
            reads = [pool.submit(array.__getitem__, (0, 0)) for array in arrays]
            until(lambda: stall.questions() >= len(arrays), 20)
            pool.submit(late.write, ..., 1).result(12)
        finally:
            stall.over.set()
    assert late[...].all() and not any(read.result() for read in reads)


def test_an_upload_that_waits_holds_no_slot(server):
    create(server.s3("late"), **LONG | {"shape": (1024, 256)})
    late = reopen(server.s3("late"), max_requests=2)
    with ThreadPoolExecutor(2) as pool, stalled_uploads(server) as stalls:
        until(lambda: min(stall.questions() for stall in stalls) >= 3, 20)
        write = pool.submit(late.write, slice(768), 1)
        time.sleep(STALL / 2)
        assert not pool.submit(late.read, slice(768, None)).result(12).any()
    write.result()
    assert late[:768].all()


@pytest.mark.parametrize("columns", [slice(None), slice(1, None)], ids=["whole", "part"])
def test_an_upload_that_waits_holds_no_memory(server, tmp_path, monkeypatch, columns):
    with monkeypatch.context() as patch:  # only these two share it
        patch.setattr(runtime.current(), "budget", runtime.current().new_budget(4 << 20))
        late = create(server.s3("late"), **LONG | {"shape": (4096, 256)})
        local = create(tmp_path, **LONG)
    late[0, 1] = 1  # which tries the store's conditions
    with ThreadPoolExecutor(2) as pool, stalled_uploads(server) as stalls:
        until(lambda: min(stall.questions() for stall in stalls) >= 3, 20)
        write = pool.submit(late.write, (slice(None), columns), 1)
        time.sleep(STALL / 2)
        pool.submit(local.write, ..., 2).result(12)
    write.result()
    assert late[:, columns].all() and (local[...] == 2).all()
