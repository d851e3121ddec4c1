"""How many of zarr's calls this process has served, and how."""

import collections
import dataclasses
from typing import Literal

_counts = collections.Counter[str]()


@dataclasses.dataclass(frozen=True)
class PipelineStats:
    native: int = 0
    fallback: int = 0
    """Calls that were left to zarr-python's own pipeline."""


def count(how: Literal["native", "fallback"]) -> None:
    _counts[how] += 1


def stats() -> PipelineStats:
    """The reads and writes so far."""
    return PipelineStats(**_counts)
