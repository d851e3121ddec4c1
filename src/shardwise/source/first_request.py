"""How much of a shard to ask for at first: its index alone, or all of it."""

import functools
import math

import numpy as np

from shardwise.format.chunk import Ints
from shardwise.format.shard import cells_in_order
from shardwise.source.demand import Demand
from shardwise.source.objects import Objects
from shardwise.traffic.channel import Endpoint
from shardwise.traffic.link import BYTE_PRICE, FASTEST_RATE

LARGEST_WHOLE = 16 << 20  # past it, one stream takes many times the round trip that it saves
# Needless bytes that a call may risk on a link whose rate is not yet known: enough to measure it,
# and a tenth of a second on a link of 60 Mbit/s.
TRIAL_BYTES = 768 << 10


class FirstRequest:
    def __init__(self, objects: Objects, endpoint: Endpoint, max_overfetch: float) -> None:
        self._metadata, self._link, self._limiter = (
            objects.metadata,
            endpoint.link,
            endpoint.limiter,
        )
        self._capped = math.isfinite(max_overfetch)
        self._typical_size: float | None = None

    def note_size(self, size: int) -> None:
        known = self._typical_size
        self._typical_size = size if known is None else (3 * known + size) / 4

    @property
    def expected_size(self) -> int:
        """The likely size of a stored object, in bytes."""
        if self._typical_size is not None:
            return int(self._typical_size)
        return self._metadata.object_bytes // (1 if self._metadata.codec.chain.exact else 2)

    def requests_after_index(self, demand: Demand) -> int:
        """A guess: each run of wanted chunks takes one, unless the gaps are short."""
        places = np.sort(self._usual_places[demand.cells])
        runs = 1 + int(np.count_nonzero(np.diff(places) > 1))
        return min(runs, self.expected_size // max(self._link.gap(self._limiter.limit), 1) + 1)

    @functools.cached_property
    def _usual_places(self) -> Ints:
        """Each cell's place in the order that zarr-python and shardwise write by default."""
        return cells_in_order(self._metadata.grid, self._metadata.strides, "morton").argsort()

    def length(self, demand: Demand, shards: int, trial_bytes: float) -> tuple[int, float]:
        """The bytes to ask for, and how many are needless. A whole shard saves a round trip."""
        sharding, link, size = self._metadata.sharding, self._link, self.expected_size
        assert sharding
        if size > LARGEST_WHOLE:
            return sharding.index_size, 0
        cells = self._metadata.cells_in_bounds(demand.tile)
        # Without its index, nobody knows how large the chunks are that would come unasked.
        if self._capped and len(np.unique(demand.cells)) < cells:
            return sharding.index_size, 0
        needed = size * min(1, len(demand.cells) / cells)
        waste, rate = size - needed, link.rate
        if not link.rate_is_measured and waste > needed / 4:
            # A few shards go whole to measure the rate. On a slow link, more would take too long.
            if trial_bytes + waste > TRIAL_BYTES * (1 if trial_bytes or shards < 16 else 4):
                return sharding.index_size, 0
            rate = FASTEST_RATE
        whole = max(size / link.stream_rate, shards * size / rate)
        split = min(needed, link.longest(shards * needed))
        each_more = needed / rate + link.request_cost(self._limiter.bottleneck)
        whole += (BYTE_PRICE - 1) * shards * waste / rate
        if whole > link.latency + max(split / link.stream_rate, shards * each_more):
            return sharding.index_size, 0
        return min(sharding.largest, 2 * size + sharding.index_size + (1 << 16)), waste
