"""The driver of a call, and the joining of concurrent calls."""

import asyncio

import pytest
from numpy.testing import assert_array_equal

from shardwise import aio
from shardwise.concurrency.coalescing import Coalescer
from shardwise.concurrency.tuning import Rule
from shardwise.traffic.driver import Driver
from tests.support.tuning import tune
from tests.traffic.helpers import on_the_loop, paths
from tests.writing.helpers import counting, create


async def turns(count=20):
    for _ in range(count):
        await asyncio.sleep(0)


class Strands:
    """Each waits for a future of its own, and takes a turn of the loop to clean up."""

    def __init__(self, count, most):
        self.futures = [asyncio.get_running_loop().create_future() for _ in range(count)]
        self.begun, self.cancelled, self.cleaned = [], [], []
        driver = Driver()
        self.task = asyncio.create_task(
            driver.run(driver.each(self._run, range(count), lambda: most))
        )

    async def _run(self, number):
        self.begun.append(number)
        try:
            await self.futures[number]
        except asyncio.CancelledError:
            self.cancelled.append(number)
            await turns(3)
            self.cleaned.append(number)
            if number == 0:
                raise KeyError("while cleaning up") from None
            raise


async def test_items_are_taken_in_order_and_only_as_there_is_room():
    strands = Strands(5, most=2)
    for ended, begun in (None, 2), (1, 3), (0, 4), (3, 5), (2, 5):
        if ended is not None:
            strands.futures[ended].set_result(None)
        await turns()
        assert strands.begun == [*range(begun)] and not strands.task.done()
    strands.futures[4].set_result(None)
    await strands.task


async def test_the_first_error_is_raised_once_the_rest_have_ended_newest_first():
    strands = Strands(9, most=4)
    await turns()
    strands.futures[1].set_exception(ValueError("first"))
    with pytest.raises(ValueError, match="first"):
        await strands.task
    assert strands.cancelled == [3, 2, 0] and len(strands.cleaned) == 3
    assert strands.begun == [0, 1, 2, 3]


@pytest.mark.parametrize("again", [False, True])
async def test_a_cancellation_is_raised_once_all_have_ended_whatever_they_raise(again):
    strands = Strands(9, most=3)
    await turns()
    strands.task.cancel()
    if again:
        await turns(2)
        strands.task.cancel()
    await asyncio.wait([strands.task])
    assert strands.task.cancelled()
    assert strands.cancelled == [2, 1, 0] and len(strands.cleaned) == len(strands.begun) == 3


async def test_an_error_of_the_items_or_of_a_nested_strand_ends_all():
    def items():
        yield from range(2)
        raise ValueError("no third")

    async def wait(_):
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(None)

    async def nest(items):
        await driver.each(wait, items, lambda: 9)

    driver, ended = Driver(), []
    with pytest.raises(ValueError, match="no third"):
        await driver.run(driver.each(nest, [range(1), items()], lambda: 9))
    assert len(ended) == 3


async def test_strands_that_never_wait_still_give_the_loop_its_turns():
    async def step(_):
        seen.add(len(ticks))

    async def tick():
        while True:
            ticks.append(await asyncio.sleep(0))

    driver, ticks, seen, ticking = Driver(), [], set(), asyncio.create_task(tick())
    await driver.run(driver.each(step, range(10_000), lambda: 9))
    ticking.cancel()
    assert len(seen) > 2


@pytest.mark.usefixtures("steady")
@pytest.mark.parametrize("is_lean", [True, False])
def test_the_lean_path_has_no_task_for_a_request_or_a_shard(server, is_lean):
    values, (url, options), made = counting((32, 32)), server.s3(), []
    create((url, options), data=values, shape=values.shape)
    tune(without={Rule.WHOLE_SHARD, *[Rule.LEAN] * (not is_lean)}, gap=0)

    def note(loop, coroutine, **named):
        made.append(coroutine.__qualname__)
        return asyncio.Task(coroutine, loop=loop, **named)

    @on_the_loop
    async def read():
        array = await aio.open_array(url, storage_options=options, cache_bytes=0)
        asyncio.get_running_loop().set_task_factory(note)
        try:
            assert_array_equal(await array.read((slice(0, 32, 4),) * 2), values[::4, ::4])
        finally:
            asyncio.get_running_loop().set_task_factory(None)
        assert array.stats.requests > 128 and (paths(array) == {"lean"}) == is_lean

    read()
    tasks = [name for name in made if not name.startswith("Pool.")]  # which open connections
    assert len(tasks) < 8 if is_lean else len(tasks) > 128


class Work:
    """Notes its calls, each of which waits to be told how to end."""

    def __init__(self):
        self.calls, self.outcomes = [], []

    async def __call__(self, items=None):
        self.calls.append(items)
        self.outcomes.append(asyncio.get_running_loop().create_future())
        return await self.outcomes[-1]


async def start(*calls):
    tasks = [asyncio.create_task(call) for call in calls]
    await turns()
    return tasks


@pytest.mark.parametrize("outcome", ["value", ValueError()], ids=["value", "error"])
async def test_followers_get_the_leaders_outcome_and_later_calls_their_own(outcome):
    joined, work = Coalescer(), Work()
    leader, quitter, follower = await start(*(joined.get("k", work) for _ in range(3)))
    quitter.cancel()
    ending = work.outcomes[0]
    (ending.set_result if outcome == "value" else ending.set_exception)(outcome)
    await turns()
    assert len(work.calls) == 1
    assert await asyncio.gather(leader, follower, return_exceptions=True) == [outcome] * 2
    (later,) = await start(joined.get("k", work))
    work.outcomes[1].set_result("later")
    assert await later == "later"


async def test_one_follower_takes_over_from_a_cancelled_leader():
    joined, work = Coalescer(), Work()
    leader, *followers = await start(*(joined.get("k", work) for _ in range(4)))
    leader.cancel()
    await turns()
    assert len(work.calls) == 2
    work.outcomes[1].set_result("second")
    assert await asyncio.gather(*followers) == ["second"] * 3


async def test_fresh_calls_share_a_fetch_that_began_after_them():
    joined, work = Coalescer(), Work()
    tasks = await start(*(joined.get("k", work, fresh=True) for _ in range(3)))
    for number in range(2):
        work.outcomes[number].set_result(number)
        await turns()
    assert await asyncio.gather(*tasks) == [0, 1, 1]


async def test_those_who_come_together_are_gathered_and_latecomers_are_not():
    joined, work = Coalescer(), Work()
    tasks = await start(*(joined.gather(key, item, work) for key, item in ["k1", "k2", "j3"]))
    tasks += await start(joined.gather("k", "4", work))
    assert sorted(work.calls) == [["1", "2"], ["3"], ["4"]]
    for items, outcome in zip(work.calls, work.outcomes):
        outcome.set_result("".join(items))
    assert await asyncio.gather(*tasks) == ["12", "12", "3", "4"]
    assert not (joined._gathering or joined._followers or joined._running)


async def test_a_gathering_goes_on_without_its_cancelled_leader():
    joined, work = Coalescer(), Work()
    leader, *others = await start(*(joined.gather("k", item, work) for item in "123"))
    leader.cancel()
    await turns()
    assert work.calls == [["1", "2", "3"], ["2", "3"]]
    work.outcomes[1].set_result("done")
    assert await asyncio.gather(*others) == ["done"] * 2


async def test_waiting_for_keys_ends_with_their_leaders_however_those_end():
    async def lead(keys):
        with joined.leading(keys):
            await work()

    joined, work = Coalescer(), Work()
    first, second = await start(lead("ab"), lead("bc"))
    for_b, for_all, for_none = await start(*map(joined.wait_for, ["b", "abc", "x"]))
    assert for_none.result() is False and not for_b.done()
    first.cancel()
    await turns()
    assert for_b.result() is True and not for_all.done()
    work.outcomes[1].set_result(None)
    assert await asyncio.gather(for_all, second) == [True, None]
