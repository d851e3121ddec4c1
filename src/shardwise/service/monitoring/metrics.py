"""Prometheus metrics. They lie in shared memory, so that any worker can report for all."""

import bisect
import itertools
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardwise.traffic.channel import Stats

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


class Metrics:
    """Made before forking. Each worker writes its own row alone, so there is no lock."""

    def __init__(self, workers: int, mounts: Sequence[str]) -> None:
        self._mounts, width = mounts, _IN_FLIGHT + 1 + len(mounts) * len(_UPSTREAM)
        self._table = np.frombuffer(mmap.mmap(-1, 8 * workers * width)).reshape(workers, width)

    def claim(self, worker: int) -> None:
        """A worker that replaces another counts on from where that one stopped."""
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
        totals, lines = self._table.sum(axis=0), list[str]()
        routes = {f'route="{route}"': totals[at:][:_ROUTE_CELLS] for route, at in _STARTS.items()}

        def family(name: str, text: str, samples: Mapping[str, float], kind: str = "") -> None:
            kind = kind or ("counter" if name.endswith("_total") else "gauge")
            lines.append(f"# HELP shardwise_{name} {text}\n# TYPE shardwise_{name} {kind}\n")
            lines.extend(f"shardwise_{name}{tail} {n:.15g}\n" for tail, n in samples.items())

        answered, durations = {}, {}
        for route, cells in routes.items():
            for status in np.flatnonzero(cells[:_BYTES]):
                answered[f'{{{route},status="{status}"}}'] = cells[status]
            below = cells[_FIRST_BUCKET:].cumsum()
            for edge, count in zip((*BUCKETS, "+Inf"), below):
                durations[f'_bucket{{{route},le="{edge}"}}'] = count
            durations |= {f"_sum{{{route}}}": cells[_SECONDS], f"_count{{{route}}}": below[-1]}
        sent = {f"{{{route}}}": cells[_BYTES] for route, cells in routes.items()}
        family("requests_total", "Requests answered; 499 if the client hung up.", answered)
        family("request_duration_seconds", "Time to answer.", durations, "histogram")
        family("sent_bytes_total", "Bytes of bodies sent.", sent)
        family("requests_in_flight", "Requests that are waiting.", {"": totals[_IN_FLIGHT]})
        escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
        labels = [f'{{mount="{mount.translate(escapes)}"}}' for mount in self._mounts]
        rows = totals[_IN_FLIGHT + 1 :].reshape(len(_UPSTREAM), -1)
        for (name, text), row in zip(_UPSTREAM.values(), rows):
            family(name, text, dict(zip(labels, row)))
        return "".join(lines)
