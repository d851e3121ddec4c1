"""Regions on a dask.distributed cluster. A region may run twice, as it writes the same objects."""

import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.conversion.copier import Action, Copier, Outcome
from shardwise.conversion.overlap import probe
from shardwise.conversion.partition import Region
from shardwise.conversion.route import Route
from shardwise.conversion.survey import log
from shardwise.errors import InvalidArgumentError, MissingExtraError, NotFoundError, StoreError
from shardwise.nodes.claim import MARKER
from shardwise.traffic.folder import StoreFolder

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


async def check_shared(client: Any, target: StoreFolder) -> None:
    """Raises unless every worker's destination is ours, and not a folder of the same name."""
    async with probe(target) as key:
        await runtime.current().work(client.run, _check_seen, target, key)


def _check_seen(target: StoreFolder, key: str) -> None:
    try:
        runtime.current().block(target.head(key))
    except NotFoundError:
        raise InvalidArgumentError(
            f"{target.url}: a worker of the cluster does not see this destination; "
            "choose a bucket or a shared disk"
        ) from None


def run(
    client: Any,
    work: Iterable[tuple[Route, Iterable[Region]]],
    action: Action,
    advance: Callable[[float], object],
) -> Outcome:
    import distributed

    tasks = ((route, some) for route, regions in work for some in _bundles(regions))
    running: Any = distributed.as_completed(loop=client.loop)  # type: ignore[no-untyped-call]
    weights, outcome = dict[Any, float](), Outcome()
    try:
        while True:
            room = TASKS_PER_THREAD * max(1, sum(client.nthreads().values())) - len(weights)
            for route, regions in itertools.islice(tasks, max(0, room)):
                task = _Task(route, regions, action)
                future = client.submit(_carry_out, task, pure=False)
                weights[future] = sum(region.weight for region in regions)
                running.add(future)
            if not weights:
                return outcome
            for future in running.next_batch():
                outcome.add(future.result())
                advance(weights.pop(future))
    except (distributed.KilledWorker, concurrent.futures.CancelledError) as error:
        raise StoreError(f"the cluster gave up on a shard: {error}") from error
    finally:
        client.cancel([*weights])


def _bundles(regions: Iterable[Region]) -> Iterator[list[Region]]:
    bundle: list[Region] = []
    for region in regions:
        bundle.append(region)
        if len(bundle) == TASK_REGIONS or sum(region.weight for region in bundle) >= TASK_BYTES:
            yield bundle
            bundle = []
    if bundle:
        yield bundle


class _Task:
    """A plain class, since dask searches tuples and dataclasses for futures and rebuilds them."""

    def __init__(self, route: Route, regions: list[Region], action: Action) -> None:
        self.route, self.regions = route, regions
        self.max_memory = route.source.budget.capacity
        self.action: Action = action


def _carry_out(task: _Task) -> Outcome:
    if claim := task.route.target.check:  # a worker may have joined late
        _check_seen(claim.store, MARKER)
    work = [(task.route.within(Budget(task.max_memory)), task.regions)]
    return runtime.current().block(Copier(task.action, lambda _: None).run(work))
