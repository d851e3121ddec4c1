"""Prometheus metrics. They lie in shared memory, so that any worker can report for all."""

import bisect
import hashlib
import mmap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from shardwise.storage.base import Storage

MOST_MOUNTS = 4096
ROUTES = ("raw", "flat", "slice", "catalog", "other")
BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_UPSTREAM = {
    "requests": ("upstream_requests_total", "Requests to the store."),
    "bytes": ("upstream_bytes_total", "Bytes fetched from the store."),
    "retries": ("upstream_retries_total", "Requests sent again after a failure."),
    "hedges": ("upstream_hedges_total", "Requests sent again because the answer was late."),
    "cache_hits": ("index_cache_hits_total", "Shard indexes that did not have to be fetched."),
    "bytes_from_memory": ("cache_memory_bytes_total", "Stored bytes that memory had."),
    "bytes_from_disk": ("cache_disk_bytes_total", "Stored bytes that --cache-dir had."),
    "limit": ("upstream_limit", "Requests now allowed in flight to the store."),
}
# A route's cells: one for each status, then its bytes, its seconds, and its buckets.
_BYTES, _SECONDS, _FIRST_BUCKET = 600, 601, 602
_ROUTE_CELLS = _FIRST_BUCKET + len(BUCKETS) + 1
_STARTS = {route: at * _ROUTE_CELLS for at, route in enumerate(ROUTES)}
_IN_FLIGHT = len(ROUTES) * _ROUTE_CELLS
_MOUNTS = _IN_FLIGHT + 2  # after their count
_ZEROS = np.zeros(len(_UPSTREAM))


class Metrics:
    """A table of metrics with a row for each worker.

    It is made before forking. Each worker writes its own row alone, so there is no lock. Mounts
    come and go, so a row ends in a list of them, each with a number that stands for its name.
    """

    def __init__(self, workers: int) -> None:
        width = _MOUNTS + MOST_MOUNTS * (1 + len(_UPSTREAM))
        self._table = np.frombuffer(mmap.mmap(-1, 8 * workers * width)).reshape(workers, width)

    def claim(self, worker: int) -> None:
        """Take a worker's row. One that replaces another counts on from where that one stopped."""
        self._own = self._table[worker]
        self._row: Any = self._own.data
        self._published: dict[str, tuple[Storage, list[Any]]] = {}

    def observe(self, route: str, status: int, sent: int, seconds: float) -> None:
        row, start = self._row, _STARTS[route]
        row[start + status] += 1
        row[start + _BYTES] += sent
        row[start + _SECONDS] += seconds
        row[start + _FIRST_BUCKET + bisect.bisect_left(BUCKETS, seconds)] += 1

    def publish(self, in_flight: int, stores: Mapping[str, Storage]) -> None:
        """Adds what the stores have counted since the last time."""
        totals, published, cells = _mounts_in(self._own), {}, []
        for name, store in stores.items():
            stats, total = store.stats, totals.get(_number_of(name), _ZEROS)
            counts = [getattr(stats, field) for field in _UPSTREAM]
            counted, before = self._published.get(name, (None, _ZEROS))
            total = total + counts - (before if counted is store else 0)
            cells += [_number_of(name), *total[:-1], counts[-1]]  # the last is no counter
            published[name] = store, counts
        self._published = published
        self._own[_IN_FLIGHT : _MOUNTS + len(cells)] = in_flight, len(stores), *cells

    def render(self, mounts: Sequence[str], with_totals: bool) -> str:
        """The metrics in Prometheus's text format, with a count as 1 and not as 1.0."""
        families = _Families([*self._totals()] if with_totals else [])
        rows = [*map(_mounts_in, self._table)]
        sums = [sum(row.get(_number_of(name), _ZEROS) for row in rows) for name in mounts]
        for at, (name, text) in enumerate(_UPSTREAM.values()):
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            families.append(family := kind(f"shardwise_{name}", text, labels=["mount"]))
            for mount, values in zip(mounts, sums):
                family.add_metric([mount], values[at])  # type: ignore[index]
        return generate_latest(families).decode().replace(".0\n", "\n")

    def _totals(self) -> Iterator[Metric]:
        totals = self._table[:, :_MOUNTS].sum(axis=0)
        yield from _route_metrics(totals)
        yield GaugeMetricFamily(
            "shardwise_requests_in_flight", "Requests that are waiting.", totals[_IN_FLIGHT]
        )


class _Families(list[Metric], Collector):
    def collect(self) -> Iterator[Metric]:
        return iter(self)


def _number_of(mount: str) -> float:
    return int.from_bytes(hashlib.sha256(mount.encode(errors="replace")).digest()[:6])


def _mounts_in(row: np.ndarray) -> dict[float, np.ndarray]:
    listed = row[_MOUNTS:].reshape(MOST_MOUNTS, -1)[: int(row[_MOUNTS - 1])].copy()
    return {cells[0]: cells[1:] for cells in listed}


def _route_metrics(totals: np.ndarray) -> list[Metric]:
    requests = CounterMetricFamily(
        "shardwise_requests_total",
        "Requests answered; 499 if the client hung up.",
        labels=["route", "status"],
    )
    durations = HistogramMetricFamily(
        "shardwise_request_duration_seconds", "Time to answer.", labels=["route"]
    )
    sent = CounterMetricFamily(
        "shardwise_sent_bytes_total", "Bytes of bodies sent.", labels=["route"]
    )
    bounds = [*map(str, BUCKETS), "+Inf"]
    for route, start in _STARTS.items():
        cells = totals[start : start + _ROUTE_CELLS]
        for status in np.flatnonzero(cells[:_BYTES]):
            requests.add_metric([route, str(status)], cells[status])
        buckets = list(zip(bounds, cells[_FIRST_BUCKET:].cumsum()))
        durations.add_metric([route], buckets, cells[_SECONDS])
        sent.add_metric([route], cells[_BYTES])
    return [requests, durations, sent]
