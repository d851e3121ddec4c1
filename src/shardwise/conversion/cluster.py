"""Regions on a dask.distributed cluster. A region may run twice, as it writes the same objects."""

import concurrent.futures
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from shardwise.concurrency import runtime
from shardwise.conversion.contents import Damage
from shardwise.conversion.copier import Advance, Copier, Work
from shardwise.conversion.overlap import probe
from shardwise.conversion.partition import Region, Transfer
from shardwise.conversion.steps import Step
from shardwise.conversion.survey import exists, log
from shardwise.errors import InvalidArgumentError, MissingExtraError, StoreError
from shardwise.nodes.claim import MARKER
from shardwise.storage.base import Receipts, Storage

TASK_BYTES = 64 << 20  # small regions travel together, up to this or to TASK_REGIONS
TASK_REGIONS = 64
TASKS_PER_THREAD = 2
CONNECT_SECONDS = 10


@contextlib.contextmanager
def connect(address: str) -> Iterator[Any]:
    try:
        import distributed
    except ImportError as error:
        raise MissingExtraError(
            'a scheduler needs dask: pip install "dask[distributed]"'
        ) from error
    try:
        client: Any = distributed.Client(  # type: ignore[no-untyped-call]
            address.strip(), timeout=CONNECT_SECONDS, set_as_default=False
        )
    except (OSError, ValueError) as error:
        raise StoreError(f"{address}: cannot reach a dask scheduler there: {error}") from error
    with contextlib.closing(client):
        if not client.nthreads():
            log.warning("%s has no workers yet; waiting for some", address)
            client.wait_for_workers(1)
        yield client


async def check_shared(client: Any, target: Storage) -> None:
    """Raises unless every worker's destination is ours, and not a folder of the same name."""
    async with probe(target) as key:
        await runtime.current().work(client.run, _check_seen, target, key)


def _check_seen(target: Storage, key: str) -> None:
    if not runtime.current().block(exists(target, key)):
        raise InvalidArgumentError(
            f"{target.url}: a worker of the cluster does not see this destination; "
            "choose a bucket or a shared disk"
        )


def run(client: Any, work: Work, steps: Step, advance: Advance) -> list[Damage]:
    """Does on the cluster what a `Copier` does here."""
    import distributed

    tasks = ((transfer, some) for transfer, regions in work for some in _bundles(regions))
    running: Any = distributed.as_completed(loop=client.loop)  # type: ignore[no-untyped-call]
    pending: dict[Any, tuple[Transfer, float]] = {}
    damage: list[Damage] = []
    try:
        while True:
            room = TASKS_PER_THREAD * max(1, sum(client.nthreads().values())) - len(pending)
            for transfer, regions in itertools.islice(tasks, max(0, room)):
                # Not as arguments, since dask searches tuples for futures and rebuilds them.
                memory = transfer.source.budget.capacity
                task = functools.partial(_run_task, transfer, regions, steps, memory)
                future = client.submit(task, pure=False)
                pending[future] = transfer, sum(region.weight for region in regions)
                running.add(future)
            if not pending:
                return damage
            for future in running.next_batch():
                (transfer, weight), (found, receipts) = pending.pop(future), future.result()
                damage += found
                if transfer.target.store.receipts is not None:
                    transfer.target.store.receipts |= receipts
                advance(weight)
    except (distributed.KilledWorker, concurrent.futures.CancelledError) as error:
        raise StoreError(f"the cluster gave up on a shard: {error}") from error
    finally:
        client.cancel([*pending])


def _bundles(regions: Iterable[Region]) -> Iterator[list[Region]]:
    bundle: list[Region] = []
    for region in regions:
        bundle.append(region)
        if len(bundle) == TASK_REGIONS or sum(region.weight for region in bundle) >= TASK_BYTES:
            yield bundle
            bundle = []
    if bundle:
        yield bundle


def _run_task(
    transfer: Transfer, regions: list[Region], steps: Step, memory: int
) -> tuple[list[Damage], Receipts]:
    """Copies regions on a worker, with a budget of their own, as budgets are not pickled."""
    if claim := transfer.target.check:  # a worker may have joined late
        _check_seen(claim.store, MARKER)
    budget = runtime.current().new_budget(memory)
    source, target = (it.with_budget(budget) for it in (transfer.source, transfer.target))
    work = [(transfer._replace(source=source, target=target), regions)]
    damage = runtime.current().block(Copier(steps, lambda _: None).run(work))
    return damage, target.store.receipts or {}
