"""The memory that strings take, which their data type does not tell."""

import numpy as np

from shardwise.format.dtypes import Array


def total_length(strings: Array) -> int:
    """Adds up the lengths of an array's text or bytes."""
    if strings.dtype.kind == "T":
        return int(np.strings.str_len(strings).sum())
    return sum(map(len, strings.flat))


def mean_length(strings: Array) -> int:
    return total_length(strings) // max(strings.size, 1)
