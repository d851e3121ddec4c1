"""What the operator chose, and the limits that follow from it."""

import ipaddress
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwise.engine.options import Options

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

MOST_IDLE = 2048  # connections beside those that --max-requests allows; each may hold an answer


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    workers: int
    cors: tuple[str, ...]
    token: str | None = field(repr=False)
    max_age: int
    max_slice: int
    max_requests: int
    timeout: float
    drain: float
    access_log: bool
    cache_bytes: int
    reading: Options
    """How arrays are opened."""
    trusted_proxy: tuple[Network, ...]


class Limits(NamedTuple):
    """What one worker may have open. A quarter of its descriptors is left for all else."""

    connections: int
    requests: int
    """Each may hold a file, or a connection to a store, while it streams."""
    upstream: int
    """Requests in flight to all stores."""

    @classmethod
    def within(cls, descriptors: int, max_requests: int) -> "Limits":
        requests = min(max_requests, descriptors // 4)
        return cls(min(requests + MOST_IDLE, descriptors // 3), requests, descriptors // 6)
