"""Tiles on a dask.distributed cluster. A tile may run twice, as it writes the same objects."""

import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardwise import runtime
from shardwise.conversion.copying import Copier, Job, Outcome, Route
from shardwise.conversion.marker import MARKER
from shardwise.conversion.overlap import probe
from shardwise.conversion.survey import log
from shardwise.conversion.tiles import Tile
from shardwise.errors import InvalidArgumentError, MissingExtraError, NotFoundError, StoreError
from shardwise.traffic.opened import OpenedStore

TASK_BYTES = 64 << 20  # small tiles travel together, up to this or to TASK_TILES
TASK_TILES = 64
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


async def check_shared(client: Any, target: OpenedStore) -> None:
    """Raises unless every worker's destination is ours, and not a folder of the same name."""
    async with probe(target) as key:
        await runtime.current().work(client.run, _check_seen, target, key)


def _check_seen(target: OpenedStore, key: str) -> None:
    try:
        runtime.current().block(target.head(key))
    except NotFoundError:
        raise InvalidArgumentError(
            f"{target.url}: a worker of the cluster does not see this destination; "
            "choose a bucket or a shared disk"
        ) from None


def run(
    client: Any,
    work: Iterable[tuple[Route, Iterable[Tile]]],
    max_memory: int,
    job: Job,
    marked: OpenedStore | None,
    advance: Callable[[float], object],
) -> Outcome:
    """Each task first looks for the marker in `marked`, as a worker may have joined late."""
    import distributed

    tasks = ((route, some) for route, tiles in work for some in _bundles(tiles))
    running: Any = distributed.as_completed(loop=client.loop)  # type: ignore[no-untyped-call]
    weights, outcome = dict[Any, float](), Outcome()
    try:
        while True:
            room = TASKS_PER_THREAD * max(1, sum(client.nthreads().values())) - len(weights)
            for route, tiles in itertools.islice(tasks, max(0, room)):
                task = _Task(route, tiles, max_memory, job, marked)
                future = client.submit(_carry_out, task, pure=False)
                weights[future] = sum(tile.weight for tile in tiles)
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


def _bundles(tiles: Iterable[Tile]) -> Iterator[list[Tile]]:
    bundle: list[Tile] = []
    for tile in tiles:
        bundle.append(tile)
        if len(bundle) == TASK_TILES or sum(tile.weight for tile in bundle) >= TASK_BYTES:
            yield bundle
            bundle = []
    if bundle:
        yield bundle


class _Task:
    """No tuple or dataclass, which dask would search for futures and rebuild."""

    def __init__(
        self, route: Route, tiles: list[Tile], max_memory: int, job: Job, marked: OpenedStore | None
    ) -> None:
        self.work, self.max_memory, self.marked = [(route, tiles)], max_memory, marked
        self.job: Job = job


def _carry_out(task: _Task) -> Outcome:
    if task.marked:
        _check_seen(task.marked, MARKER)
    return runtime.current().block(Copier(task.max_memory, task.job, bool).run(task.work))
