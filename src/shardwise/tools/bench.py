"""Measuring the link to an array, by reads alone, within a number of bytes and of seconds."""

import asyncio
import contextlib
import itertools
import math
import posixpath
import random
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from shardwise.concurrency import runtime
from shardwise.concurrency.tasks import each
from shardwise.errors import (
    AccessDeniedError,
    InvalidArgumentError,
    MissingExtraError,
    NotFoundError,
    NotListableError,
    StoreError,
    TransientError,
)
from shardwise.handles.array import ArrayHandle
from shardwise.handles.group import GroupHandle
from shardwise.handles.opening import load, prepare
from shardwise.storage.opening import resolve
from shardwise.storage.remote import RemoteStorage
from shardwise.traffic.driver import send_alone
from shardwise.traffic.request import Request

FEWEST_BYTES = 1 << 20
FIRST_BYTE_SAMPLES = 200
RANGE_SIZES = (1 << 12, 1 << 16, 1 << 18, 1 << 20, 1 << 22, 1 << 24)
CONCURRENCIES = (1, 4, 16, 64)
CANDIDATES = 64  # objects looked at, of which the larger ones are read
GROUPS_AT_ONCE = 6


class Target(NamedTuple):
    key: str
    size: int


@dataclass
class Trial:
    """Requests of one size at one concurrency."""

    size: int
    concurrency: int
    bytes: int = 0
    seconds: float = 0.0
    failures: int = 0
    finished: bool = False
    first_bytes: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.bytes / self.seconds

    def first_byte(self, percentile: float) -> float:
        """NaN if no request was answered."""
        return float(np.percentile(self.first_bytes or [math.nan], percentile))

    def to_json(self) -> dict[str, Any]:
        answered = len(self.first_bytes)
        return {
            "range_bytes": self.size,
            "concurrency": self.concurrency,
            "answered": answered,
            "failed": self.failures,
            "bytes_per_second": self.rate if answered else None,
            "first_byte_seconds": {
                f"p{it}": self.first_byte(it) if answered else None for it in (50, 95, 99)
            },
        }


class Conclusions(NamedTuple):
    """The traffic layer's estimates of the link after a few reads, and the settings it derives."""

    latency: float
    rate: float | None
    """None if too little was read to tell."""
    gap: int
    longest: int
    hedge_after: float
    limit: int


class Measurement(NamedTuple):
    url: str
    objects: int
    latency: Trial
    by_size: list[Trial]
    by_concurrency: list[Trial]
    conclusions: Conclusions

    def to_json(self) -> dict[str, Any]:
        plan = self.conclusions
        return {
            "url": self.url,
            "objects": self.objects,
            "latency": self.latency.to_json(),
            "by_size": [trial.to_json() for trial in self.by_size],
            "by_concurrency": [trial.to_json() for trial in self.by_concurrency],
            "planner": {
                "latency_seconds": plan.latency,
                "bytes_per_second": plan.rate,
                "gap_bytes": plan.gap,
                "request_bytes": plan.longest,
                "hedge_after_seconds": plan.hedge_after,
                "limit": plan.limit,
            },
        }


def measure(
    url: str, storage_options: Mapping[str, Any] | None, max_bytes: int, seconds: float
) -> Measurement:
    """Below a group, the largest array that has data is read."""
    if max_bytes < FEWEST_BYTES or not 0 < seconds < math.inf:
        raise InvalidArgumentError("a measurement needs at least 1MiB, and a time above 0 seconds")
    return runtime.current().block(_measure(url, storage_options, max_bytes, seconds))


async def _measure(
    url: str, storage_options: Mapping[str, Any] | None, max_bytes: int, seconds: float
) -> Measurement:
    deadline = time.perf_counter() + seconds
    store = resolve(url, storage_options)
    name = store.url
    if not isinstance(store, RemoteStorage):
        raise InvalidArgumentError(f"{name}: is local, so there is no link to measure")
    try:
        async with asyncio.timeout(seconds):
            targets = await _find_targets(node := await load(*prepare(store, "r", {})))
    except TimeoutError:
        raise StoreError(f"{name}: found nothing to read within {seconds:g} s") from None
    if not targets:
        raise NotFoundError(f"{name}: found no stored chunks to read")
    prober = _Prober(cast(RemoteStorage, node.store), targets)
    left = deadline - time.perf_counter()
    largest = min(target.size for target in targets)

    # The four parts end at 25%, 50%, 85% and all of the time; what one leaves, the next may use.
    latency = await prober.step(1, 1, FIRST_BYTE_SAMPLES, left * 0.2, deadline - left * 0.75)
    if not latency.first_bytes:
        raise StoreError(f"{name}: no read was answered in time; allow more than {seconds:g} s")

    # Of the bytes, 30% go to the sizes, 50% to the concurrencies and 15% to the planner.
    share = int(max_bytes * 0.3 / len(RANGE_SIZES))
    by_size = []
    for size in sorted({min(size, largest, share) for size in RANGE_SIZES}):
        step = await prober.step(size, 1, min(share // size, 8), left * 0.03, deadline - left * 0.5)
        if not step.finished:
            break
        by_size.append(step)

    # What one stream brings in a round trip, so that a thin link is not swamped.
    fitting = max((s.rate for s in by_size), default=0) * max(latency.first_byte(50), 0.03)
    largest = min(largest, max(int(fitting), RANGE_SIZES[0]))
    size = min(largest, max_bytes // 2 // (2 * sum(CONCURRENCIES)))
    end = deadline - left * 0.15
    by_concurrency = []
    for width in CONCURRENCIES:
        await prober.step(1, width, width, left, end)  # opens the connections, off the clock
        step = await prober.step(size, width, 2 * width, left * 0.05, end)
        if not step.finished:
            break
        by_concurrency.append(step)

    conclusions = await prober.conclude(min(largest, int(max_bytes * 0.15) // 16), 16, deadline)
    return Measurement(name, len(targets), latency, by_size, by_concurrency, conclusions)


async def _find_targets(node: ArrayHandle | GroupHandle) -> list[Target]:
    """Of a hierarchy, a few groups are opened at a time, so that a plate is not walked through."""
    if isinstance(node, ArrayHandle):
        return await _larger_objects(node)
    groups = [node]
    arrays: list[ArrayHandle] = []
    opened = 0
    while groups:
        members = [member for _, member in await groups.pop().members()]
        opened += 1
        arrays += [it for it in members if isinstance(it, ArrayHandle)]
        groups += [it for it in reversed(members) if isinstance(it, GroupHandle)]
        if not groups or not opened % GROUPS_AT_ONCE:
            for array in _data_first(arrays):
                if targets := await _larger_objects(array):
                    return targets
            arrays.clear()
    return []


def _data_first(arrays: list[ArrayHandle]) -> list[ArrayHandle]:
    """The largest first, but last those that others name as their coordinates."""
    attributes = [array.metadata.document.get("attributes") or {} for array in arrays]
    coordinates = {name for it in attributes for name in str(it.get("coordinates", "")).split()}

    def rank(array: ArrayHandle) -> tuple[bool, int]:
        size = math.prod(array.metadata.shape) * array.metadata.dtype.itemsize
        return posixpath.basename(array.store.prefix) in coordinates, -size

    return sorted(arrays, key=rank)


async def _larger_objects(array: ArrayHandle) -> list[Target]:
    try:
        found = await _listed(array)
    except (NotListableError, AccessDeniedError):
        found = await _guessed(array)
    largest = max((target.size for target in found), default=0)
    return [target for target in found if target.size > largest // 2]


async def _listed(array: ArrayHandle) -> list[Target]:
    found = []
    async for key, size in array.store.list():
        if array.metadata.position(key) is not None:
            found.append(Target(array.store.folder + key, size))
            if len(found) == CANDIDATES:
                break
    return found


async def _guessed(array: ArrayHandle) -> list[Target]:
    """Ask for the first object, the middle one, and others from all over the grid."""
    metadata, store = array.metadata, array.store
    counts = metadata.object_counts
    dice = random.Random(0)
    found = []
    if 0 in counts:
        return []
    positions = {tuple(map(dice.randrange, counts)) for _ in range(CANDIDATES - 2)}
    positions |= {(0,) * len(counts), tuple(count // 2 for count in counts)}

    async def ask(position: tuple[int, ...]) -> None:
        # A bucket that may not be listed answers "denied" for what it does not have.
        with contextlib.suppress(NotFoundError, AccessDeniedError):
            key = metadata.key(position)
            size = (await store.head(key)).size
            found.append(Target(store.folder + key, size or metadata.object_bytes))

    await each(ask, sorted(positions), lambda: 16)
    return found


class _Prober:
    """Times reads. They begin at 0, so a host that ignores `Range` need send no more."""

    def __init__(self, store: RemoteStorage, targets: list[Target]) -> None:
        self._route = store.route()
        self._bare = self._route._replace(gates=(), hedges=False)
        self._keys = itertools.cycle([target.key for target in targets])

    async def step(
        self, size: int, concurrency: int, count: int, seconds: float, end: float
    ) -> Trial:
        """Runs one trial. No request starts after `seconds`, and none goes on past `end`.

        Each goes straight out: a retry, a hedge or our own limit would hide the link.
        """
        step = Trial(size, concurrency)
        began = time.perf_counter()

        async def read(number: int) -> None:
            if (sent := time.perf_counter()) > began + seconds and number >= concurrency:
                return
            request = Request(self._bare, next(self._keys), 0, size, None, size)
            request.retries = False
            request.check = lambda _: step.first_bytes.append(time.perf_counter() - sent)
            try:
                data = (await send_alone(request)).data
                step.bytes += len(data)
            except TransientError:
                step.failures += 1

        step.finished = await _repeat(read, count, concurrency, end)
        step.seconds = time.perf_counter() - began
        return step

    async def conclude(self, size: int, count: int, end: float) -> Conclusions:
        async def read(_: int) -> None:
            await send_alone(Request(self._route, next(self._keys), 0, size, None, size))

        await _repeat(read, count, count // 2, end)
        link, limit = self._route.endpoint.link, self._route.endpoint.limiter.limit
        rate = link.rate if link.rate_is_measured else None
        return Conclusions(
            link.latency, rate, link.gap(limit), link.longest(1e9), link.late_after, limit
        )


async def _repeat(
    read: Callable[[int], Coroutine[Any, Any, None]], count: int, concurrency: int, end: float
) -> bool:
    """Whether all were done before the moment `end`."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(end - time.perf_counter()):
            await each(read, range(count), lambda: concurrency)
        return True
    return False


def plotter(file: Path) -> Callable[[Measurement], None]:
    """Refuses now, rather than after measuring, a plot that cannot be saved."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise MissingExtraError("a plot needs matplotlib: pip install matplotlib") from error
    if file.suffix.lower() not in (".png", ".svg", ".pdf") or not file.parent.is_dir():
        raise InvalidArgumentError(f"{file}: a plot is a .png, .svg or .pdf in an existing folder")

    def plot(found: Measurement) -> None:
        figure = Figure(figsize=(12, 3.6), layout="constrained")
        figure.suptitle(found.url, parse_math=False)
        first, second, third = (figure.add_subplot(1, 3, at) for at in (1, 2, 3))
        first.ecdf(np.multiply(found.latency.first_bytes, 1e3))
        first.set(xlabel="time to first byte, ms", ylabel="share of requests")
        for axes, steps, name, label in (
            (second, found.by_size, "size", "bytes a request, one at a time"),
            (third, found.by_concurrency, "concurrency", "requests at once"),
        ):
            axes.plot([getattr(s, name) for s in steps], [s.rate / 1e6 for s in steps], "o-")
            axes.set(xlabel=label, ylabel="MB/s", xscale="log" if steps else "linear")
            axes.set_ylim(bottom=0)
        figure.savefig(file)

    return plot
