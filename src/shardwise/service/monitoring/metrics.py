"""Prometheus metrics. They lie in shared memory, so that any worker can report for all."""

import bisect
import itertools
import mmap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from shardwise.traffic.stats import Stats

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


class Metrics(Collector):
    """A table of metrics with a row for each worker, and the collector that adds the rows up.

    It is made before forking. Each worker writes its own row alone, so there is no lock.
    """

    def __init__(self, workers: int, mounts: Sequence[str]) -> None:
        self._mounts = mounts
        width = _IN_FLIGHT + 1 + len(mounts) * len(_UPSTREAM)
        self._table = np.frombuffer(mmap.mmap(-1, 8 * workers * width)).reshape(workers, width)

    def claim(self, worker: int) -> None:
        """Take a worker's row. One that replaces another counts on from where that one stopped."""
        self._row: Any = self._table[worker].data
        self._before = self._table[worker].tolist()

    def observe(self, route: str, status: int, sent: int, seconds: float) -> None:
        row, start = self._row, _STARTS[route]
        row[start + status] += 1
        row[start + _BYTES] += sent
        row[start + _SECONDS] += seconds
        row[start + _FIRST_BUCKET + bisect.bisect_left(BUCKETS, seconds)] += 1

    def publish(self, in_flight: int, stats: Mapping[str, Stats]) -> None:
        self._row[_IN_FLIGHT] = in_flight
        cells = itertools.product(_UPSTREAM, self._mounts)
        for at, (field, mount) in enumerate(cells, _IN_FLIGHT + 1):
            earlier = 0 if field == "limit" else self._before[at]  # only counters add up
            self._row[at] = earlier + getattr(stats[mount], field)

    def render(self) -> str:
        """The metrics in Prometheus's text format, with a count as 1 and not as 1.0."""
        return generate_latest(self).decode().replace(".0\n", "\n")

    def collect(self) -> Iterator[Metric]:
        totals = self._table.sum(axis=0)
        yield from _route_metrics(totals)
        yield GaugeMetricFamily(
            "shardwise_requests_in_flight", "Requests that are waiting.", totals[_IN_FLIGHT]
        )
        rows = totals[_IN_FLIGHT + 1 :].reshape(len(_UPSTREAM), -1)
        for (name, text), row in zip(_UPSTREAM.values(), rows):
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"shardwise_{name}", text, labels=["mount"])
            for mount, value in zip(self._mounts, row):
                family.add_metric([mount], value)
            yield family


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
