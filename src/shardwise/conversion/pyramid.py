"""An OME-Zarr image's levels: its axes, which of them each level halves, and where it lies."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from shardwise.conversion import ome
from shardwise.conversion.downsampling import Factors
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
METHODS = ("mean", "mode")  # as the `type` of the images that are made here
LARGEST_WINDOW = 255  # values that become one label; counting them takes the square of that


class Level(NamedTuple):
    shape: Shape
    scale: list[float]
    translation: list[float]

    @classmethod
    def of(cls, dataset: Document, shape: Shape) -> "Level":
        scale = _vector(dataset, "scale", [1.0] * len(shape))
        return cls(shape, scale, _vector(dataset, "translation", [0.0] * len(shape)))

    def scaled(self, factors: Factors) -> "Level":
        # A translation places the middle of the first pixel, which now covers several.
        steps = zip(self.translation, self.scale, factors)
        return Level(
            tuple(-(-length // n) for length, n in zip(self.shape, factors)),
            [size * n for size, n in zip(self.scale, factors)],
            [at + size * (n - 1) / 2 for at, size, n in steps],
        )

    def factors_to(self, after: "Level") -> Factors:
        """A whole number for each axis where one leads to the next level, rounded either way."""
        found: list[int | Fraction] = []
        for old, new, size, later in zip(self.shape, after.shape, self.scale, after.scale):
            ratio = Fraction(old or 1, new or 1)
            by_scale = later / size if size and math.isfinite(later / size) else 0
            fitting = (
                n for n in (round(by_scale), round(ratio)) if n > 0 and abs(old - new * n) < n
            )
            found.append(next(fitting, ratio))
        is_countable = math.prod(n for n in found if isinstance(n, int)) <= LARGEST_WINDOW
        return tuple(found if is_countable else map(Fraction, found))


def image_around(shape: Shape, names: list[Any] | None) -> tuple[Document, list[int]]:
    """The entry of `multiscales` for a plain array as level 0, and the axes to halve."""
    rank = len(shape)
    if not 2 <= rank <= len(_USUAL_AXES):
        raise MetadataError(f"an OME-Zarr image has 2 to 5 axes, and this array has {rank}")
    usual = _USUAL_AXES[-rank:]
    kinds: list[str | None] = [None] * rank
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
    """One entry of `multiscales`, which `grow` changes. A level that is lost has the shape ()."""

    def __init__(self, image: Document, shapes: list[Shape], spatial: list[int] | None) -> None:
        self._datasets = image["datasets"]
        self.shapes = shapes
        rank = len(shapes[-1])
        axes = ome.objects(image.get("axes"))
        if len(axes) != rank or rank < 2:
            raise MetadataError("its multiscales does not name the axes of its levels")
        self.names = [str(axis.get("name")).lower() for axis in axes]
        typed = [at for at, axis in enumerate(axes) if axis.get("type") == "space"]
        self._spatial = spatial or (typed if len(typed) > 1 else [rank - 2, rank - 1])
        depth = [at for at in self._spatial if self.names[at] == "z"]
        self._depth = (depth or self._spatial)[0] if len(self._spatial) > 2 else None
        self._plane = [axis for axis in self._spatial if axis != self._depth]
        units = [_METERS.get(str(axis.get("unit"))) for axis in axes]
        has_units = all(units[axis] for axis in self._spatial)
        self._stretch = [
            size * (unit if unit and has_units else 1)
            for size, unit in zip(_vector(image, "scale", [1.0] * rank), units)
        ]
        if self._depth is not None and image.get("type") in METHODS and self._spares(self._depth):
            self._depth = None

    def level(self, number: int) -> Level:
        return Level.of(self._datasets[number], self.shapes[number])

    def _spares(self, depth: int) -> bool:
        """Whether the last step left alone a depth that was due, as it is for a stack of planes."""
        if [*map(len, self.shapes[-2:])] != [len(self.names)] * 2:
            return False
        before = self.level(-2)
        return self.shapes[-1][depth] == before.shape[depth] > self._halved(before).shape[depth]

    def grow(
        self,
        count: int | None,
        chunks: Shape,
        is_taken: Callable[[str], bool],
        guide: "Pyramid | None",
    ) -> Iterator[tuple[str, Shape, Factors]]:
        """Adds levels up to that count; with None, until a plane fits one chunk.

        Labels have their image as `guide`. Yields each new level's path, shape and factors.
        """
        while len(self.shapes) < (count or math.inf):
            last = self.level(-1)
            level = self._following(guide) if guide else None
            if level is None:
                if all(last.shape[axis] <= (1 if count else chunks[axis]) for axis in self._plane):
                    return
                level = self._halved(last)
            transforms = [
                {"type": "scale", "scale": level.scale},
                {"type": "translation", "translation": level.translation},
            ]
            path = _next_path(ome.path_of(self._datasets[-1]), is_taken)
            self._datasets.append({"path": path, "coordinateTransformations": transforms})
            self.shapes.append(level.shape)
            yield path, level.shape, last.factors_to(level)

    def _halved(self, level: Level) -> Level:
        """Halves the plane, and the depth too if that leaves voxels nearer to cubes."""
        sizes = [abs(size * stretch) for size, stretch in zip(level.scale, self._stretch)]
        finest = min((sizes[axis] for axis in self._plane if level.shape[axis] > 1), default=0)
        halved = [*self._plane]
        if self._depth is not None and sizes[self._depth] < finest * math.sqrt(2):
            halved.append(self._depth)
        return level.scaled(
            tuple(2 if at in halved and n > 1 else 1 for at, n in enumerate(level.shape))
        )

    def _following(self, guide: "Pyramid") -> Level | None:
        """The next level as the guide has it, counted from its level that is like our first."""
        rank = len(guide.names)
        first = self.shapes[0]
        if len(first) != len(self.names) or {*map(len, guide.shapes)} != {rank}:
            return None
        places = range(rank - len(first), rank)
        by_name = [guide.names.index(name) for name in self.names if name in guide.names]
        pairs = [*enumerate(by_name if len(by_name) == len(first) else places)]
        for number, like in enumerate(guide.shapes[: -len(self.shapes)], len(self.shapes)):
            shared = {ours: at for ours, at in pairs if at >= 0 and first[ours] == like[at]}
            if shared.keys() >= {*self._plane}:
                return _stepped(
                    self.level(-1), guide.level(number - 1), guide.level(number), shared
                )
        return None


def _stepped(level: Level, before: Level, after: Level, axes: dict[int, int]) -> Level:
    """The level after a step like that from `before` to `after`. `axes` maps its axes to theirs."""
    shape, scale, translation = [*level.shape], [*level.scale], [*level.translation]
    for ours, at in axes.items():
        unit = scale[ours] / (before.scale[at] or 1)
        offset = translation[ours] - before.translation[at] * unit
        shape[ours], scale[ours] = after.shape[at], after.scale[at] * unit
        translation[ours] = after.translation[at] * unit + offset
    return Level(tuple(shape), scale, translation)


def _vector(owner: Document, kind: str, default: list[float]) -> list[float]:
    for step in ome.objects(owner.get("coordinateTransformations")):
        if step.get("type") == kind:
            given = step.get(kind)
            fits = isinstance(given, list) and len(given) == len(default)
            if not fits or not all(isinstance(number, int | float) for number in step[kind]):
                raise MetadataError(f"its {kind} {given!r:.80} is not a number for each axis")
            return [*map(float, step[kind])]
    return default


def _next_path(last: str, is_taken: Callable[[str], bool]) -> str:
    """Finds the next free path. After "s0" comes "s1"."""
    match = re.fullmatch("([^/]*?)([0-9]{1,9})", last)
    stem, first = (match[1], int(match[2]) + 1) if match else ("", 1)
    return next(itertools.filterfalse(is_taken, (f"{stem}{n}" for n in itertools.count(first))))
