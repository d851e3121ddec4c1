"""From the paths that zarr gives its pipeline back to an array's folder and a chunk's position."""

import contextlib
import math
import re
from typing import Any

import numpy as np

from shardwise.format.layout import Shape

MOST_LEARNED = 20_000  # keys, which are encoded again after each growth and in each dask task
_NUMBER = re.compile("[0-9]+")


def folder_in(path: str, first_key: str) -> str | None:
    """The array's folder, from an object's path and the key of its first chunk. zarr gives none."""
    names, first = path.split("/"), first_key.split("/")
    if (start := len(names) - len(first)) < 0:
        return None
    if _NUMBER.sub("0", names[start]) != _NUMBER.sub("0", first[0]):  # some encodings fan out
        start = max((at for at in range(start) if names[at] == first[0]), default=start)
    return path.removesuffix("/".join(names[start:]))


class Keys:
    """The chunk keys of one array. `theirs` is zarr's metadata object for it."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs
        self._learned: dict[str, Shape] = {}

    def position(self, key: str) -> Shape | None:
        """Where an object lies, if its key shows that or its grid has been learned."""
        theirs = self._theirs
        position = tuple(map(int, _NUMBER.findall(key)))[: len(theirs.shape)]
        if len(position) == len(theirs.shape) and theirs.encode_chunk_key(position) == key:
            return position
        with contextlib.suppress(NotImplementedError, AttributeError, ValueError):
            return tuple(theirs.chunk_key_encoding.decode_chunk_key(key))  # a plugin may offer it
        return self._learned.get(key)

    def learn(self, counts: Shape) -> None:
        """Encodes every key of a grid, since a plugin need not be able to decode them."""
        if can_learn(counts):
            self._learned = {self._theirs.encode_chunk_key(at): at for at in np.ndindex(counts)}


def can_learn(counts: Shape) -> bool:
    return math.prod(counts) <= MOST_LEARNED
