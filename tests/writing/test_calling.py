"""Who may call: other event loops, many threads, and a user who presses Ctrl-C."""

import asyncio
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwise
from shardwise import aio
from tests.support.faces import as_aio
from tests.writing.helpers import counting, create, reopen


async def test_the_whole_async_api_from_a_foreign_loop(writable):
    url, options = writable
    root = await aio.create_group(url, storage_options=options)
    array = await root.create_array("a/b", data=counting((4, 4)), chunks=2, shards=4)
    model = counting((4, 4))
    await array.write((0, slice(None)), -1)
    async with array.batch():
        await array.oindex.write(([1, 3], [0, 3]), -2)
        await array.vindex.write(([2, 2], [1, 2]), [-3, -4])
    model[0], model[np.ix_([1, 3], [0, 3])], model[2, 1:3] = -1, -2, (-3, -4)
    assert await array.append(model[:1]) == (5, 4)
    await array.resize((5, 3))
    await array.update_attributes({"x": 1})
    await (await root.require_group("a")).create_group("c")
    await aio.consolidate_metadata(url, storage_options=options)
    root = await aio.open_group(url, storage_options=options)
    assert await (await root.getitem("a")).keys() == ["b", "c"]
    array = await root.getitem("a/b")
    assert array.attrs == {"x": 1}
    assert_array_equal(await array.read(), np.vstack([model, model[:1]])[:, :3])
    assert [row[0] async for row in array.iter_many(range(2))] == [-1, -2]


def test_one_array_serves_many_loops_at_once_and_in_turn(writable):
    url, options = writable
    layout = {"shape": (8, 8), "dtype": "i4", "chunks": 2, "shards": 8}
    array = asyncio.run(aio.create_array(url, storage_options=options, **layout))

    async def fill(row):
        await asyncio.gather(*(array.write((row, n), 8 * row + n + 1) for n in range(8)))

    with ThreadPoolExecutor(4) as pool:
        [*pool.map(lambda row: asyncio.run(fill(row)), range(8))]
    assert_array_equal(asyncio.run(array.read()), counting((8, 8)))


async def test_a_task_that_writes_as_a_batch_ends_loses_nothing(tmp_path):
    array = as_aio(create(tmp_path, shape=200, chunks=10, shards=200))

    async def trickle():
        for n in range(1, 200):
            await array.write(n, 1)
            await asyncio.sleep(0)

    async with array.batch():
        await array.write(0, 1)
        other = asyncio.create_task(trickle())
    await other
    assert reopen(tmp_path)[...].all()


async def test_the_blocking_api_inside_a_running_loop(writable):
    array = create(writable, data=1)
    with array.batch():
        array[0, 0] = 2
    array.append(np.full((1, 8), 3))
    array.attrs["x"] = 1
    assert reopen(writable)[:, 0].tolist() == [2, *[1] * 7, 3]


def test_threads_share_an_array(writable):
    array = create(writable)

    def work(row):
        for column in range(8):
            array[row, column] = value = 8 * row + column + 1
            assert array[row, column] == value
        array.attrs[str(row)] = row

    with ThreadPoolExecutor(8) as pool:
        [*pool.map(work, range(8))]
    assert_array_equal(reopen(writable)[...], counting((8, 8)))
    assert array.attrs == reopen(writable).attrs == {str(row): row for row in range(8)}


def test_a_pickled_array_writes_at_once_and_knows_its_last_shape(writable):
    array = create(writable, write_empty_chunks=True)
    array.resize((9, 8))
    with array.batch():
        pickle.loads(pickle.dumps(array))[8, 0] = 0
        assert reopen(writable).stored_chunks() == [(4, 0)]


def test_lazy_values_may_themselves_be_read_through_the_loop(server):
    source = create(server.s3("source"), data=counting((8, 8)))
    group = shardwise.create_group(server.s3()[0], storage_options=server.s3()[1])
    array = group.create_array("a", data=source)
    array.append(source)
    array[:8] = source
    assert_array_equal(array[...], np.vstack([counting((8, 8))] * 2))


INTERRUPTED = """
import shardwise
array = shardwise.open_array({!r}, "r+", storage_options={!r}, max_memory="16MiB")
try:
    {}
except KeyboardInterrupt:
    array[-1, -1] = 7
    print("stopped", array[-1, -1], array._handle.stored.budget.used)
"""


@pytest.mark.parametrize(
    ("statement", "method", "delay"),
    [
        ("array[...] = 1", "PUT", 0.5),
        ("array[0, 0] = 1", "GET", 600.0),
        ("with array.batch(): array[0, 0] = 1", "GET", 600.0),
    ],
    ids=["upload", "stalled", "batch"],
)
@pytest.mark.usefixtures("steady")
def test_ctrl_c_stops_a_write_and_the_array_still_works(server, statement, method, delay):
    shape = (64, 1 << 18)
    array = create(server.s3(), shape=shape, chunks=(1, shape[1]), shards=shape, compressors=None)
    # A shell starts background jobs with the signal ignored.
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    script += INTERRUPTED.format(*server.s3(), statement)

    def interrupt(_):
        child.send_signal(signal.SIGINT)
        return delay

    server.inject(interrupt, method=method, key="data/c/*")
    child = subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    try:
        assert child.communicate(timeout=60)[0] == "stopped 7 0\n"
    finally:
        child.kill()
    assert not server.uploads
    assert array[0, 0] == 0
