"""An OME-Zarr image's levels: its axes, which of them each level halves, and where it lies."""

import itertools
import math
import re
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from shardwise.conversion import grids, ome
from shardwise.errors import MetadataError
from shardwise.format.documents import Document
from shardwise.format.layout import Shape

_KINDS = {
    **dict.fromkeys(("t", "time"), "time"),
    **dict.fromkeys(("c", "ch", "channel", "channels", "band", "rgb"), "channel"),
    **dict.fromkeys(("x", "y", "z", "width", "height", "depth", "row", "col", "column"), "space"),
    **dict.fromkeys(("lat", "latitude", "lon", "longitude"), "space"),
}
_USUAL_AXES = "tczyx"
_METERS = {"angstrom": 1e-10, "picometer": 1e-12, "nanometer": 1e-9, "micrometer": 1e-6}
_METERS |= {"millimeter": 1e-3, "centimeter": 1e-2, "meter": 1.0, "kilometer": 1e3}


class Level(NamedTuple):
    path: str
    shape: Shape
    factors: Shape
    """For each axis, how many times smaller it is than the level before."""


def image_around(shape: Shape, names: list[Any] | None) -> tuple[Document, list[int]]:
    """The entry of `multiscales` for a plain array as level 0, and the axes to halve."""
    rank = len(shape)
    if not 2 <= rank <= len(_USUAL_AXES):
        raise MetadataError(f"an OME-Zarr image has 2 to 5 axes, and this array has {rank}")
    usual, kinds = _USUAL_AXES[-rank:], list[str | None]([None] * rank)
    if not names or not all(names):
        if rank == 3 and shape[2] in (3, 4) and min(shape[:2]) > 4:
            raise MetadataError("its last axis looks like colors, which OME-Zarr puts first")
        names = [*usual]
    else:
        kinds = [_KINDS.get(name.lower()) for name in names]
    if kinds.count("space") < 2:
        kinds[-2:] = [kind or "space" for kind in kinds[-2:]]
    halved = [axis for axis, kind in enumerate(kinds) if kind == "space"]
    by_place = [kind or _KINDS[letter] for kind, letter in zip(kinds, usual)]
    if names == [*usual] or not _is_in_order(kinds):
        kinds = [*by_place]
    if not _is_in_order(kinds) or rank - 1 not in halved or len({*names}) < rank:
        raise MetadataError(
            f"its axes are {', '.join(names)}, but OME-Zarr needs time, then one channel or other "
            "axis, then two or three of space"
        )
    axes = [{"name": name} | ({"type": kind} if kind else {}) for name, kind in zip(names, kinds)]
    first = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1.0] * rank}]}
    return {"name": "image", "axes": axes, "datasets": [first]}, halved


def _is_in_order(kinds: list[str | None]) -> bool:
    return bool(re.fullmatch("t?c?s{2,3}", "".join((kind or "c")[0] for kind in kinds)))


class Pyramid:
    """One entry of `multiscales`, which `grow` changes. `shape` is that of its last level."""

    def __init__(self, image: Document, shape: Shape, spatial: list[int] | None) -> None:
        self._image, self._shape, rank = image, shape, len(shape)
        axes = ome.objects(image.get("axes"))
        if len(axes) != rank or rank < 2:
            raise MetadataError("its multiscales does not name the axes of its levels")
        typed = [at for at, axis in enumerate(axes) if axis.get("type") == "space"]
        self._spatial = spatial or (typed if len(typed) > 1 else [rank - 2, rank - 1])
        depth = [at for at in self._spatial if str(axes[at].get("name")).lower() == "z"]
        self._depth = (depth or self._spatial)[0] if len(self._spatial) > 2 else None
        self._plane = [axis for axis in self._spatial if axis != self._depth]
        last = image["datasets"][-1]
        self._scale = _vector(last, "scale", [1.0] * rank)
        self._translation = _vector(last, "translation", [0.0] * rank)
        units = [_METERS.get(str(axis.get("unit"))) for axis in axes]
        has_units = all(units[axis] for axis in self._spatial)
        self._stretch = [
            size * (unit if unit and has_units else 1)
            for size, unit in zip(_vector(image, "scale", [1.0] * rank), units)
        ]

    def grow(self, count: int | None, chunks: Shape, taken: Container[str]) -> Iterator[Level]:
        """Adds levels up to that count; with None, until a plane fits one chunk."""
        datasets = self._image["datasets"]
        while len(datasets) < (count or math.inf):
            if all(self._shape[axis] <= (1 if count else chunks[axis]) for axis in self._plane):
                return
            factors = self._factors()
            self._shape = grids.counts(self._shape, factors)
            # A translation places the middle of the first pixel, which now covers two.
            steps = zip(self._translation, self._scale, factors)
            self._translation = [at + size * (n - 1) / 2 for at, size, n in steps]
            self._scale = [size * n for size, n in zip(self._scale, factors)]
            transforms = [
                {"type": "scale", "scale": self._scale},
                {"type": "translation", "translation": self._translation},
            ]
            path = _next_path(ome.path_of(datasets[-1]), taken)
            datasets.append({"path": path, "coordinateTransformations": transforms})
            yield Level(path, self._shape, factors)

    def _factors(self) -> Shape:
        """Depth is halved if that leaves voxels nearer to cubes than not halving it."""
        sizes = [abs(size * stretch) for size, stretch in zip(self._scale, self._stretch)]
        finest = min(sizes[axis] for axis in self._plane if self._shape[axis] > 1)
        halved = [*self._plane]
        if self._depth is not None and sizes[self._depth] < finest * math.sqrt(2):
            halved.append(self._depth)
        return tuple(2 if at in halved and n > 1 else 1 for at, n in enumerate(self._shape))


def _vector(owner: Document, kind: str, default: list[float]) -> list[float]:
    for step in ome.objects(owner.get("coordinateTransformations")):
        if step.get("type") == kind:
            given = step.get(kind)
            fits = isinstance(given, list) and len(given) == len(default)
            if not fits or not all(isinstance(number, int | float) for number in step[kind]):
                raise MetadataError(f"its {kind} {given!r:.80} is not a number for each axis")
            return [*map(float, step[kind])]
    return default


def _next_path(last: str, taken: Container[str]) -> str:
    """After "s0" comes "s1"."""
    match = re.fullmatch("([^/]*?)([0-9]{1,9})", last)
    stem, first = (match[1], int(match[2]) + 1) if match else ("", 1)
    return next(path for n in itertools.count(first) if (path := f"{stem}{n}") not in taken)
