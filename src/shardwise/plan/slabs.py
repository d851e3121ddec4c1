"""Going through a large array a little at a time."""

import itertools
import math
from collections.abc import Iterator

SLAB = 1 << 16  # cells: enough to hide the cost of a call, and few enough to stay in the cache


def slabs(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `SLAB` cells that fill a shape, in C order."""
    sides: list[int] = []
    for length in reversed(shape):
        sides.insert(0, max(1, min(length, SLAB // math.prod(sides))))
    return itertools.product(
        *(
            [slice(start, min(start + side, length)) for start in range(0, length, side)]
            for length, side in zip(shape, sides)
        )
    )
