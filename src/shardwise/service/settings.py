"""What the operator chose."""

import ipaddress
from dataclasses import dataclass, field

from shardwise.engine.options import Options

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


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
