"""The settings of an open array or group. None of them is stored."""

import math
import numbers
from dataclasses import dataclass
from typing import get_args

from shardwise.errors import InvalidArgumentError
from shardwise.format.shard import WriteOrder
from shardwise.plan.text import parse_size


@dataclass(frozen=True)
class Options:
    writable: bool = False
    cache_bytes: int = 0
    max_memory: int | None = None
    """None for the budget that the whole process shares."""
    order: WriteOrder = "morton"
    write_empty_chunks: bool = False
    max_overfetch: float = math.inf

    @classmethod
    def checked(
        cls,
        writable: bool,
        cache_bytes: int | str = 0,
        max_memory: int | str | None = None,
        subchunk_write_order: WriteOrder = "morton",
        write_empty_chunks: bool = False,
        max_overfetch: float | None = None,
    ) -> "Options":
        if subchunk_write_order not in (orders := get_args(WriteOrder)):
            raise InvalidArgumentError(
                f"subchunk_write_order must be one of {orders}, not {subchunk_write_order!r}"
            )
        memory = None if max_memory is None else parse_size(max_memory, "max_memory")
        if memory is not None and memory < 1:
            raise InvalidArgumentError("max_memory must be more than 0")
        cap = math.inf if max_overfetch is None else max_overfetch
        if isinstance(cap, bool) or not (isinstance(cap, numbers.Real) and cap >= 1):
            raise InvalidArgumentError(
                "max_overfetch is the most bytes fetched over bytes needed, so a number from 1 up, "
                f"not {max_overfetch!r}"
            )
        cache = parse_size(cache_bytes, "cache_bytes") if cache_bytes else 0
        order, keep_empty = subchunk_write_order, bool(write_empty_chunks)
        return cls(writable, cache, memory, order, keep_empty, float(cap))
