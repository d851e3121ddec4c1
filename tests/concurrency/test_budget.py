"""The rules by which the budget lends."""

import asyncio
import threading

from shardwise.concurrency.budget import Budget, Use
from shardwise.concurrency.coalescing import Coalescer


async def ask(budget, use, size):
    """A task that has the lease once it is done."""
    task = asyncio.create_task(budget.lease(use, size).__aenter__())
    for _ in range(3):
        await asyncio.sleep(0)
    return task


async def test_writes_and_what_is_kept_leave_room_for_reads():
    budget = Budget(800)
    kept = budget.lease_if_free(Use.KEEP, 400)
    assert kept and not budget.lease_if_free(Use.KEEP, 1)
    writes = [await ask(budget, Use.WRITE, 100) for _ in range(3)]
    reads = [await ask(budget, Use.FETCH, 50) for _ in range(3)]
    assert [task.done() for task in writes + reads] == [True, True, False] * 2
    kept.release()
    await asyncio.gather(*writes, *reads)
    assert budget.used == 450


async def test_what_exceeds_the_budget_runs_alone_but_does_not_stop_other_uses():
    budget = Budget(800)
    huge, small = await ask(budget, Use.WRITE, 5000), await ask(budget, Use.WRITE, 1)
    reads = [await ask(budget, Use.FETCH, 50) for _ in range(2)]
    assert [task.done() for task in (huge, small, *reads)] == [True, False, True, True]
    huge.result().release()
    await small


async def test_a_lease_that_is_cancelled_or_forgotten_holds_nothing():
    budget = Budget(100)
    first, second = budget.lease_if_free(Use.FETCH, 80), await ask(budget, Use.FETCH, 80)
    second.cancel()
    await asyncio.wait([second])
    assert first and budget.used == 80
    del first
    assert budget.used == 0


def test_what_is_cached_gives_way():
    budget = Budget(80_000)
    budget.indexes.put("old", 1, 8000)
    budget.indexes.put("new", 2, 8000)
    with budget.lease(Use.DECODE, 70_000):
        assert (budget.indexes.get("old"), budget.indexes.get("new")) == (None, 2)


async def test_a_shared_fetch_gives_its_outcome_to_all_and_a_fresh_one_begins_later():
    shared, begun = Coalescer(), []

    async def fetch():
        begun.append(len(begun))
        await asyncio.sleep(0)
        if len(begun) == 1:
            raise KeyError
        return begun[-1]

    calls = [shared.get("k", fetch, fresh) for fresh in (False, False, True, True)]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(it) for it in outcomes[:2]] == [KeyError] * 2 and outcomes[2:] == [1, 1]


def test_a_lease_that_is_collected_inside_the_cache_deadlocks_nobody():
    budget, ended = Budget(4000), []
    budget.indexes.put("index", "rows", 500)
    abandoned = [budget.lease_if_free(Use.KEEP, 100)]

    def decode():
        with budget.lease(Use.DECODE, 3800):  # the cache has to give way
            ended.append("decode")

    class CollectingKey:
        def __hash__(self):
            other.start()
            other.join(0.2)
            abandoned.clear()
            return 0

    other = threading.Thread(target=decode, daemon=True)
    one = threading.Thread(target=budget.indexes.get, args=(CollectingKey(),), daemon=True)
    one.start()
    one.join(5)
    other.join(5)
    assert (ended, budget.used) == (["decode"], 0)


def test_the_cache_leaves_room_for_replies_until_the_last_has_gone():
    budget = Budget(100 << 20)

    def fill():
        for key in range(100):
            budget.chunks.put(key, None, 1 << 20)
            budget.make_room()
        return round(budget.chunks.used / 2**20)

    with budget.lease(Use.FETCH, 1 << 20):
        with budget.lease(Use.FETCH, 29 << 20):
            assert fill() == 54
        assert fill() == 54
    assert fill() == 74
