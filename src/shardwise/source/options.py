"""The settings that bear on where bytes come from."""

import math
from dataclasses import dataclass
from typing import Literal

from shardwise.traffic.link import BYTE_PRICE


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    cache_bytes: int | Literal["auto"] = 0
    """With "auto", all handles of an array share its indexes and chunks."""
    max_age: float = 0.0
    cache_dir: str | None = None
    cache_dir_bytes: int = 10 << 30
    max_overfetch: float = math.inf
    byte_price: float = BYTE_PRICE
    """A gap is fetched if that saves this many times the time that it takes."""
