"""Seeded runs of clients in several "processes", on a faulty bucket or an interleaved disk.

python -m tests.trust.simulation FIRST_SEED STOP_SEED [KIND]

The seed also picks the kind. To name one, such as cells-disk, skips the seeds of the others.
"""

import asyncio
import contextlib
import contextvars
import random
import sys
import traceback
from collections import Counter

from shardwise.errors import StoreError
from tests.trust.faulty_store import Bucket
from tests.trust.interleaved_disk import Disk
from tests.trust.internals import Internals
from tests.trust.lives import Lives
from tests.trust.loops import Loops, Stream
from tests.trust.medium import process
from tests.trust.scenarios import MOST_CLIENTS, Cells, Growth, Nodes, Regions
from tests.trust.virtual_time import VirtualLoop

KINDS = {
    f"{scenario.__name__}-{medium.__name__}".lower(): (scenario, medium)
    for scenario in (Cells, Growth, Regions, Nodes, Loops, Stream, Lives)
    for medium in (Bucket, Disk)
}


class Simulation:
    def __init__(self, scenario, internals):
        self.scenario, self.internals = scenario, internals
        self.medium, self.dice = scenario.medium, scenario.dice

    async def call(self, act, *clients):
        dice, seen = self.dice, self.medium.seen
        task = asyncio.create_task(act(*clients))
        if doomed := dice.random() < self.cancel_rate:
            delay = dice.choice([0.005, 0.03, 0.2]) * dice.random()
            for again in range(dice.choice([1, 1, 3])):
                asyncio.get_running_loop().call_later(delay + 0.001 * again, task.cancel)
        (here := process.get()).calls.add(task)
        if dice.random() < self.stop_rate:
            stop = dice.choice([here.kill, here.kill, lambda: here.stall(dice.uniform(4, 12))])
            timer = asyncio.get_running_loop().call_later(2 ** dice.uniform(-8, 1), stop)
            task.add_done_callback(lambda _: timer.cancel())
        await asyncio.wait([task])
        here.calls.discard(task)
        seen["stalled"] += bool(here.stalled_until)
        if here.is_killed:
            seen["killed"] += task.cancelled() or bool(task.exception())
        elif task.cancelled():
            assert doomed, "another caller's cancellation reached this one"
            seen["cancelled"] += 1
        elif (error := task.exception()) and self.scenario.is_refusal(error):
            seen[f"refused with {type(error).__name__}"] += 1
        elif error:
            injected = "refused" in str(error) or "gave up after" in str(error)
            if not (isinstance(error, StoreError) and injected):
                raise error
            seen["failed"] += 1
        else:
            seen.update([act.__name__, "succeeded"])

    async def calls(self, client):
        for _ in range(self.scenario.calls_each):
            await asyncio.sleep(self.dice.choice([0, 0.01, 0.1]) * self.dice.random())
            if not process.get().is_killed:
                await self.call(self.dice.choice(self.scenario.acts()), client)

    async def settle(self):
        """What a loop fetches ahead outlives its last read, and must end by itself."""
        await self.internals.idle()
        await asyncio.sleep(1e-6)  # a cancelled hedge ends on the loop's next turns

    async def start_process(self, name):
        """Its client, and the context to run its tasks in."""
        self.internals.become_a_process()
        return await self.scenario.connect(name), contextvars.copy_context()

    async def run(self):
        dice, medium, complaints = self.dice, self.medium, []
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, complaint: complaints.append(complaint))

        def start(function, client, context):
            return loop.create_task(function(client), context=context.copy())

        names = "ABC"[: dice.choice([2, 2, MOST_CLIENTS - 1])]
        processes = [await loop.create_task(self.start_process(name)) for name in names]
        second_thread = processes[0][0]._replace(name="A2"), processes[0][1]
        medium.fault_rate = fault_rate = dice.choice([0, 0.02, 0.05, 0.1])
        self.cancel_rate = dice.choice([0, 0.15, 0.3])
        self.stop_rate = dice.choice([0, 0.2, 0.5]) if self.scenario.stops_processes else 0
        medium.stall_rate = self.stop_rate / 3
        clients = [start(self.calls, *one) for one in [*processes, second_thread]]
        await asyncio.wait(clients)  # all of them, so that none runs on into the next seed
        await asyncio.gather(*clients)
        await asyncio.sleep(15 * bool(self.stop_rate))  # until stalled processes have woken
        await self.settle()
        held = {"tasks": asyncio.all_tasks() - {asyncio.current_task()}}
        held |= medium.held() | self.internals.held()
        assert not any(held.values()), f"leaked: {held}"
        medium.fault_rate = medium.stall_rate = 0
        await asyncio.sleep(1)
        all_succeeded = not any(
            medium.seen[it] for it in ("failed", "cancelled", "killed", "stalled")
        )
        could_clear = all_succeeded and not (medium.seen["refusal"] or medium.seen["disk full"])
        assert not (could_clear and medium.leftovers()), f"left: {medium.leftovers()}"
        if self.scenario.stops_processes:
            processes = [await loop.create_task(self.start_process("Z"))]
        for one in processes:
            await start(self.scenario.look_back, *one)
        medium.seen["runs without a failure"] += all_succeeded
        self.scenario.judge(all_succeeded)
        medium.fault_rate = fault_rate
        for act in self.scenario.last_acts():
            (one, context), (other, _) = processes[:2]
            await loop.create_task(self.call(act, one, other), context=context)
        assert not complaints, complaints


def kind_of(seed):
    return [*KINDS][seed % len(KINDS)]


def simulate(seed, without=None, other_scenario=None):
    """Returns how often each event happened. `without` names a guard to switch off.

    `other_scenario` takes the place of the seed's own, on the same medium.
    """
    dice, (make_scenario, make_medium) = random.Random(seed), KINDS[kind_of(seed)]
    internals = Internals(dice, without)
    with (
        make_medium(dice, without) as medium,
        internals.watching(),
        contextlib.closing(VirtualLoop()) as loop,
    ):
        scenario = (other_scenario or make_scenario)(medium)
        try:
            loop.run_until_complete(Simulation(scenario, internals).run())
        except Exception as error:
            error.add_note(f"seed {seed}, {kind_of(seed)}: {scenario.layout}")
            raise
    return medium.seen + Counter([kind_of(seed)])


def main(first, stop, kind=None):
    seen, violations = Counter(), []
    for seed in range(int(first), int(stop)):
        try:
            seen += simulate(seed) if kind in (None, kind_of(seed)) else Counter()
        except Exception:
            traceback.print_exc()
            violations.append(seed)
    print(dict(sorted(seen.items())))
    print(f"seeds with a violation: {violations or 'none'}")
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
