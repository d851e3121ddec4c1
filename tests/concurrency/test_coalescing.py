import asyncio
import itertools
import time

from shardwise.concurrency.coalescing import Coalescer


async def crowd(longest, seconds_each):
    """The items of each run, for six callers who come in one turn of the loop."""
    coalescer, runs = Coalescer(), []

    async def run(items):
        runs.append(items)
        await asyncio.sleep(0.01)
        return items

    async def call(item):
        time.sleep(seconds_each)
        assert item in await coalescer.gather("key", item, run, longest)

    await asyncio.gather(*map(call, range(6)))
    return runs


async def test_those_who_come_together_share_one_run():
    assert await crowd(60, 0) == [[0, 1, 2, 3, 4, 5]]


async def test_a_crowd_that_takes_too_long_to_arrive_is_split():
    runs = await crowd(0.001, 0.002)
    assert max(map(len, runs)) <= 2 and sorted(itertools.chain(*runs)) == [0, 1, 2, 3, 4, 5]


async def test_a_caller_waits_its_window_only_behind_a_run_for_its_key(monkeypatch):
    coalescer, is_over = Coalescer(), asyncio.Event()
    busy = asyncio.create_task(coalescer.gather("key", 0, lambda _: is_over.wait()))
    for _ in range(5):
        await asyncio.sleep(0)

    async def run(items):
        return items

    with monkeypatch.context() as patch:
        patch.setattr(asyncio.get_running_loop(), "call_later", None)
        assert await coalescer.gather("other", 1, run, window=60) == [1]
    early = asyncio.create_task(coalescer.gather("key", 2, run, window=0.2))
    for _ in range(20):
        await asyncio.sleep(0)
    assert await coalescer.gather("key", 3, run) == await early == [2, 3]
    is_over.set()
    await busy
