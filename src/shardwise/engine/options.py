"""The settings of an open array or group. None of them is stored."""

import datetime
import math
import numbers
import os
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from shardwise.errors import InvalidArgumentError
from shardwise.format.shard import WriteOrder
from shardwise.plan.text import parse_size
from shardwise.storage.versions import ReadOptions
from shardwise.store.registry import scheme_of

Missing = Literal["fill", "raise"]

SMALLEST_CACHE_DIR = 64 << 10  # bytes; its folders alone take a good part of that
LONGEST_TIMEOUT = 1e9  # seconds, which a timer still takes


@dataclass(frozen=True)
class Options(ReadOptions):
    writable: bool = False
    max_memory: int | None = None
    """None for the budget that the whole process shares."""
    order: WriteOrder = "morton"
    write_empty_chunks: bool = False
    missing: Missing = "fill"
    timeout: float | None = None
    is_unpublished: bool = False
    """Whether the array is still being made, so that no object is expected to be there yet."""

    @classmethod
    def checked(
        cls,
        writable: bool,
        cache_bytes: int | str = "auto",
        max_memory: int | str | None = None,
        subchunk_write_order: WriteOrder = "morton",
        write_empty_chunks: bool = False,
        max_overfetch: float | None = None,
        max_age: float | datetime.timedelta = 0,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_bytes: int | str = ReadOptions.cache_dir_bytes,
        missing: Missing = "fill",
        timeout: float | datetime.timedelta | None = None,
    ) -> "Options":
        if not isinstance(missing, str) or missing not in get_args(Missing):
            raise InvalidArgumentError(f'missing must be "fill" or "raise", not {missing!r:.80}')
        if subchunk_write_order not in (orders := get_args(WriteOrder)):
            raise InvalidArgumentError(
                f"subchunk_write_order must be one of {orders}, not {subchunk_write_order!r}"
            )
        memory = None if max_memory is None else parse_size(max_memory, "max_memory")
        if memory is not None and memory < 1:
            raise InvalidArgumentError("max_memory must be more than 0")
        cap = math.inf if max_overfetch is None else max_overfetch
        return cls(
            writable,
            memory,
            subchunk_write_order,
            bool(write_empty_chunks) or missing == "raise",  # or it could not read what it wrote
            missing,
            None if timeout is None else _timeout(timeout),
            cache_bytes=_cache_size(cache_bytes),
            max_age=_at_least(0, _seconds(max_age), 'max_age is in seconds, or float("inf")'),
            cache_dir=None if cache_dir is None else _cache_folder(cache_dir),
            cache_dir_bytes=_cache_folder_size(cache_dir_bytes),
            max_overfetch=_at_least(
                1, cap, "max_overfetch is the most bytes fetched over bytes needed"
            ),
        )


def _seconds(time: float | datetime.timedelta) -> float:
    if isinstance(time, datetime.timedelta | np.timedelta64):
        return float(np.timedelta64(time) / np.timedelta64(1, "s"))
    return time


def _timeout(given: float | datetime.timedelta) -> float | None:
    if not (seconds := _at_least(0, _seconds(given), "timeout is in seconds")):
        raise InvalidArgumentError("timeout must be more than 0; None stands for no timeout")
    return None if seconds > LONGEST_TIMEOUT else seconds


def _at_least(least: int, number: float, meaning: str) -> float:
    if type(number) is bool or not (isinstance(number, (int, numbers.Real)) and number >= least):
        raise InvalidArgumentError(f"{meaning}, so a number from {least} up, not {number!r:.80}")
    return float(number) if number < 2**62 else math.inf


def _cache_size(size: int | str) -> int | Literal["auto"]:
    if isinstance(size, str) and size.strip().lower() == "auto":
        return "auto"
    return parse_size(size, "cache_bytes") if size else 0


def _cache_folder(given: str | os.PathLike[str]) -> str:
    path = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    if not path or not isinstance(path, str) or "\0" in path or scheme_of(path):
        raise InvalidArgumentError("cache_dir must be the path of a local folder, or None")
    path = os.path.abspath(os.path.expanduser(path))  # a worker may have another directory
    if os.path.exists(path) and not os.path.isdir(path):
        raise InvalidArgumentError(f"{path}: is a file, and cache_dir must be a folder")
    return path


def _cache_folder_size(given: int | str) -> int:
    size = given if type(given) is int else parse_size(given, "cache_dir_bytes")
    if size < SMALLEST_CACHE_DIR:
        raise InvalidArgumentError(f"cache_dir_bytes must be 64KiB or more, not {size} bytes")
    return size
