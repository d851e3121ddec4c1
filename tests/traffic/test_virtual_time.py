"""The limiter, hedging, retries and the link estimate, against modelled links."""

import asyncio
import itertools
import time

import pytest

from shardwise.concurrency.semaphore import Semaphore
from shardwise.errors import ConflictError, NotFoundError, ThrottledError, TransientError
from shardwise.traffic.warming import warm
from tests.traffic.virtual import ModelStore, simulate


def burst(count, size=1):
    async def scenario(client, loop):
        await client.fetch("zarr.json")
        await asyncio.gather(*(client.fetch(str(n), 0, size) for n in range(count)))

    return scenario


def in_turn(count):
    async def scenario(client, loop):
        for n in range(count):
            await client.fetch(str(n))

    return scenario


def test_a_short_read_goes_out_in_one_wave():
    _, seconds = simulate(ModelStore(lambda _: 0.1), burst(200))
    assert seconds == pytest.approx(0.2)


def test_the_limit_grows_while_latency_stays_flat():
    store = ModelStore(lambda _: 0.03)
    stats, _ = simulate(store, burst(3000))
    assert stats.limit >= 400 and store.peak >= 400
    assert stats.hedges == stats.retries == 0


def test_the_limit_finds_a_throttle_and_keeps_it_full():
    store = ModelStore(lambda _: 0.03, capacity=40)
    stats, seconds = simulate(store, burst(2000))
    assert 36 <= stats.limit <= 44
    assert store.refused == stats.retries < 300  # the first 250 leave at once
    assert seconds < 1.2 * 0.03 * 2000 / 40


def test_the_limit_counts_the_answers_that_came_before_the_refusals():
    store = ModelStore(lambda it: 0.031 if it.refused else 0.03, capacity=40)
    stats, seconds = simulate(store, burst(200))
    assert 36 <= stats.limit <= 44
    assert seconds < 0.03 * (4 + 200 / 40)


def test_an_old_batch_says_nothing_of_a_throttle():
    store = ModelStore(lambda _: 0.03)

    async def scenario(client, loop):
        async def read(count, begin):
            await asyncio.sleep(begin)
            await in_turn(count)(client, loop)

        steady = asyncio.gather(*(read(200, n / 100) for n in range(4)))
        await burst(1500)(client, loop)
        await asyncio.sleep(3)
        store.capacity = 20
        await asyncio.gather(steady, *(read(5, 0) for _ in range(30)))

    stats, _ = simulate(store, scenario)
    assert 18 <= stats.limit <= 26


@pytest.mark.parametrize("tls", [False, True])
def test_the_limit_rises_again_from_its_lowest(tls):
    def delay(store):
        store.capacity = 0 if len(store.keys) < 400 else 10**6
        return 0.03

    stats, _ = simulate(ModelStore(delay), burst(200), tls)
    assert stats.retries >= 399 and stats.limit > 4


def test_a_stray_refusal_costs_little_concurrency():
    store, turns = ModelStore(lambda _: 0.03), itertools.count()

    def delay(store):
        store.capacity = 0 if next(turns) % 100 == 99 else 10**6
        if not store.in_flight:
            store.capacity = 10**6
        return 0.03

    store.delay = delay
    stats, _ = simulate(store, burst(2000))
    assert store.refused > 10 and stats.limit > 80


def test_our_own_lag_neither_lowers_the_limit_nor_fires_hedges():
    async def scenario(client, loop):
        async def read_and_decode(key):
            await client.fetch(key)
            loop.compute(0.002)

        await client.fetch("zarr.json")
        await asyncio.gather(*(read_and_decode(str(n)) for n in range(1500)))

    stats, _ = simulate(ModelStore(lambda _: 0.03), scenario)
    assert stats.limit >= 120 and stats.hedges == 0


def test_a_straggler_is_hedged():
    store = ModelStore(lambda s: 5.0 if len(s.keys) == 10 else 0.03)
    stats, seconds = simulate(store, in_turn(20))
    assert (stats.requests, stats.hedges, store.in_flight) == (21, 1, 0)
    assert seconds < 22.5 * 0.03


def test_a_hedge_that_is_late_too_is_hedged():
    store = ModelStore(lambda s: 5.0 if len(s.keys) in (10, 11) else 0.03)
    stats, seconds = simulate(store, in_turn(20))
    assert (stats.requests, stats.hedges, store.in_flight) == (22, 2, 0)
    assert seconds < 25 * 0.03


def test_a_key_that_is_always_slow_is_sent_three_times_at_most():
    store = ModelStore(lambda s: 5.0 if s.keys[-1] == "9" else 0.03)
    _, seconds = simulate(store, in_turn(20))
    assert (store.keys.count("9"), store.in_flight) == (3, 0)
    assert seconds == pytest.approx(5 + 19 * 0.03)


def hedge_meets(error):
    """A store in which the key "late" is slow, and a second request for it raises."""

    def delay(store):
        if store.keys[-2:] == ["late", "late"]:
            raise error("late")
        return 5.0 if store.keys[-1] == "late" else 0.03

    return ModelStore(delay)


def test_a_hedge_that_finds_nothing_is_not_believed():
    async def scenario(client, loop):
        await in_turn(10)(client, loop)
        await client.fetch("late")

    stats, seconds = simulate(hedge_meets(NotFoundError), scenario)
    assert stats.hedges and seconds > 5


def test_a_hedge_that_finds_the_object_changed_ends_the_wait():
    async def scenario(client, loop):
        await in_turn(10)(client, loop)
        with pytest.raises(ConflictError):
            await client.fetch("late")

    stats, seconds = simulate(store := hedge_meets(ConflictError), scenario)
    assert (stats.hedges, store.in_flight) == (1, 0)
    assert seconds < 13 * 0.03


def test_a_hedge_that_fails_leaves_the_first_attempt_running():
    def delay(store):
        if store.keys[-2:] == ["9", "9"]:
            raise TransientError("reset")
        return 5.0 if store.keys[-1] == "9" else 0.03

    stats, seconds = simulate(ModelStore(delay), in_turn(10))
    assert stats.retries == 0 and seconds == pytest.approx(5 + 9 * 0.03)


def test_a_large_burst_may_hedge_its_whole_share():
    def delay(store):
        key = store.keys[-1]
        return 5.0 if key.isdigit() and int(key) % 30 == 29 and store.keys.count(key) == 1 else 0.03

    stats, seconds = simulate(ModelStore(delay), burst(600))
    assert stats.hedges == 20 and seconds < 0.5


def test_hedges_stay_within_their_budget():
    stats, _ = simulate(ModelStore(lambda s: 0.03 if len(s.keys) % 8 else 5.0), in_turn(1000))
    assert 20 < stats.hedges <= 60


def test_nothing_is_hedged_while_throttled():
    async def scenario(client, loop):
        await burst(50)(client, loop)
        await client.fetch("late")

    store = ModelStore(lambda s: 1.0 if s.keys[-1] == "late" else 0.03, capacity=10)
    stats, _ = simulate(store, scenario)
    assert stats.retries > 0 and stats.hedges == 0


def test_retries_back_off_and_then_name_the_cause():
    def delay(store):
        if len(store.keys) > 1:
            raise TransientError("connection reset")
        return 0.03

    async def scenario(client, loop):
        await client.fetch("zarr.json")
        with pytest.raises(TransientError, match=r"connection reset .*10 attempts"):
            await client.fetch("c/0")

    stats, seconds = simulate(ModelStore(delay), scenario)
    assert stats.retries == 9 and 5 < seconds < 20


def failing(*failures):
    rest = [*failures]

    def delay(store):
        if rest and len(store.keys) > 1:
            raise rest.pop(0)
        return 0.03

    return ModelStore(delay)


def test_throttles_do_not_use_up_the_attempts():
    stats, _ = simulate(failing(*[ThrottledError()] * 12, TransientError()), in_turn(2))
    assert stats.retries == 13


def test_a_short_retry_after_is_waited_for_and_a_long_one_is_shown():
    throttle = ThrottledError("slow down")
    throttle.retry_after = 20
    assert 20 < simulate(failing(throttle), in_turn(2))[1] < 21
    throttle.retry_after = 45
    with pytest.raises(ThrottledError, match="a wait of 45 s"):
        simulate(failing(throttle), in_turn(2))


def test_an_urgent_request_passes_a_scan():
    async def scenario(client, loop):
        scan = asyncio.gather(*(client.fetch("scan", delay=1.0) for _ in range(3000)))
        await asyncio.sleep(0.04)
        await client.fetch("index")
        assert loop.time() <= 0.091
        await scan

    simulate(ModelStore(lambda _: 0.03), scenario)


@pytest.mark.parametrize("rate", [10e6, 100e6, 600e6])
def test_the_gap_follows_the_measured_rate(rate):
    async def scenario(client, loop):
        await burst(100, 200_000)(client, loop)
        link = client.endpoint.link
        assert link.rate == pytest.approx(rate, rel=0.2)
        assert link.gap(1000) < link.rate * 0.001 < link.gap(2)

    simulate(ModelStore(lambda _: 0.03, rate), scenario)


async def test_what_exceeds_the_budget_runs_alone_and_a_cancelled_waiter_holds_nothing():
    gate = Semaphore(10)
    await gate.acquire(4)
    huge, small, dropped = (asyncio.create_task(gate.acquire(n)) for n in (50, 1, 1))
    await asyncio.sleep(0)
    dropped.cancel()
    gate.release(4)
    await huge
    assert gate.used == 50 and not small.done()
    gate.release(50)
    await small
    assert gate.used == 1


@pytest.mark.parametrize(("tls", "limits"), [(False, range(275, 295)), (True, range(64, 100))])
def test_the_start_is_narrower_where_connecting_is_dear(tls, limits):
    stats, _ = simulate(ModelStore(lambda _: 0.034), in_turn(1), tls=tls)
    assert stats.limit in limits


@pytest.mark.parametrize(("wanted", "opened"), [(100, 100), (9000, 384), (20, 0)])
def test_connections_are_opened_once_and_within_the_limit(wanted, opened):
    async def scenario(client, loop):
        await client.fetch("zarr.json")
        for _ in range(2):
            await warm(client.storage.route(), "zarr.json", lambda: wanted)

    stats, _ = simulate(ModelStore(lambda _: 0.2), scenario)
    assert stats.requests == 1 + opened


@pytest.mark.parametrize(("count", "grows"), [(500, False), (2000, True)])
def test_on_a_distant_link_the_limit_grows_only_for_a_long_queue(count, grows):
    stats, _ = simulate(ModelStore(lambda _: 0.2), burst(count))
    assert (stats.limit > 384) == grows


def test_a_busy_thread_of_the_users_does_not_make_a_thin_link_look_fat(monkeypatch):
    async def scenario(client, loop):
        monkeypatch.setattr(time, "process_time", loop.time)  # some thread never rests
        await burst(100, 200_000)(client, loop)
        assert client.endpoint.link.rate == pytest.approx(50e6, rel=0.2)

    simulate(ModelStore(lambda _: 0.03, 50e6), scenario)


def test_a_loop_that_never_rests_does_not_make_a_fat_link_look_thin():
    async def scenario(client, loop):
        async def read_and_decode(key):
            await client.fetch(key, 0, 30_000)
            loop.compute(0.0005)

        await client.fetch("zarr.json")
        await asyncio.gather(*(read_and_decode(str(n)) for n in range(1000)))
        assert client.endpoint.link.rate > 500e6

    simulate(ModelStore(lambda _: 0.03), scenario)
