"""NumPy's indexing rules, reduced to a list of picks along each axis."""

import math
import operator
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array

Mode: TypeAlias = Literal["numpy", "outer", "points"]
Pick: TypeAlias = range | Ints

_ALL = slice(None)
_INVALID = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or "
    "boolean arrays are valid indices"
)


class Selection(NamedTuple):
    """The cells that an index means, and where each goes in the result."""

    picks: list[Pick]
    """For each axis of the array."""
    joint: tuple[int, ...]
    """Axes whose picks pair up as the coordinates of points. All others combine freely."""
    shape: tuple[int, ...]
    """Of the result."""
    order: list[int] | None = None
    """The array's axes as the result has them, where NumPy moves some to the front."""
    scalar: bool = False

    def align(self, result: Array, copy: bool | None = None) -> Array:
        """View a result with one axis for each of the array's. Points lie along `joint[0]`."""
        sizes = [len(pick) for pick in self.picks]
        for axis in self.joint[1:]:
            sizes[axis] = 1
        if self.order is None:
            return result.reshape(sizes, copy=copy)
        moved = result.reshape([sizes[axis] for axis in self.order], copy=copy)
        return moved.transpose(np.argsort(self.order))


def select(index: Any, shape: tuple[int, ...], mode: Mode = "numpy") -> Selection:
    """Raises what NumPy would. "outer" is `oindex`, and "points" is `vindex`."""
    items: Any = index if isinstance(index, tuple) else (index,)
    if len(items) == len(shape) and all(type(item) is slice for item in items):
        ranges: list[Pick] = [range(*item.indices(n)) for item, n in zip(items, shape)]
        return Selection(ranges, (), tuple(map(len, ranges)), None, not shape)

    items = [_classify(item) for item in items]
    scalar = len(items) == len(shape) and all(type(item) is int for item in items)
    widths = [_width(item) for item in items]
    ellipses = [at for at, item in enumerate(items) if item is ...]
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if sum(widths) > len(shape):
        raise IndexError(
            f"too many indices for array: array is {len(shape)}-dimensional, "
            f"but {sum(widths)} were indexed"
        )
    if not ellipses:
        items.append(...)
        widths.append(0)
    widths[ellipses[0] if ellipses else -1] = len(shape) - sum(widths)

    picks: list[Any] = []
    result: list[int] = []  # without the axes that index arrays share
    advanced: list[int] = []  # places in `items` of what NumPy broadcasts together
    shapes: list[tuple[int, ...]] = []
    insert_at = 0
    for at, (item, width) in enumerate(zip(items, widths)):
        axis = len(picks)
        if item is None:
            result.append(1)
        elif item is ... or type(item) is slice:
            for length in shape[axis : axis + width]:
                picks.append(range(*(_ALL if item is ... else item).indices(length)))
                result.append(len(picks[-1]))
        else:
            insert_at = insert_at if advanced else len(result)
            advanced.append(at)
            if type(item) is int:
                first = int(_in_bounds(item, axis, shape[axis]))
                picks.append(range(first, first + 1))
                continue
            if mode == "outer" and item.ndim != 1:
                raise IndexError("oindex takes only one-dimensional lists and masks")
            found = _coordinates(item, axis, shape)
            picks += found
            shapes += [pick.shape for pick in found] or [(int(item),)]
            if mode == "outer":
                result.append(len(found[0]))

    joint = tuple(axis for axis, pick in enumerate(picks) if not isinstance(pick, range))
    if mode == "outer" or not shapes:
        for axis in joint:
            picks[axis] = _simplify(_in_bounds(picks[axis], axis, shape[axis]))
        return Selection(picks, (), tuple(result), None, scalar)
    try:
        common = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(
            "shape mismatch: indexing arrays could not be broadcast together with shapes "
            + " ".join(map(str, shapes))
        ) from None
    for axis in joint:
        pick = _in_bounds(picks[axis], axis, shape[axis]) if math.prod(common) else picks[axis]
        picks[axis] = np.broadcast_to(pick, common).reshape(-1)
    order = None
    if mode == "points" or advanced[-1] - advanced[0] >= len(advanced):
        order, insert_at = [*joint, *(a for a in range(len(shape)) if a not in joint)], 0
    result[insert_at:insert_at] = common
    if len(joint) == 1:
        picks[joint[0]], joint = _simplify(picks[joint[0]]), ()
    return Selection(picks, joint, tuple(result), order)


def _classify(item: Any) -> Any:
    if item is None or item is ... or type(item) is slice:
        return item
    if not isinstance(item, bool | np.bool_):
        try:
            return operator.index(item)
        except TypeError:
            pass
    array = np.asarray(item)
    if array.size == 0 and not isinstance(item, np.ndarray):
        return array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise IndexError(_INVALID)
    return array


def _width(item: Any) -> int:
    """How many of the array's axes an item takes up."""
    if item is None or item is ...:
        return 0
    return item.ndim if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _coordinates(item: Array, axis: int, shape: tuple[int, ...]) -> list[Array]:
    if item.dtype != bool:
        return [item]
    for at, length in enumerate(item.shape, axis):
        if length != shape[at]:
            raise IndexError(
                f"boolean index did not match indexed array along axis {at}; size of axis is "
                f"{shape[at]} but size of corresponding boolean axis is {length}"
            )
    return list(item.nonzero()) if item.ndim else []


def _in_bounds(index: Any, axis: int, length: int) -> Any:
    lone = type(index) is int
    extremes = (index,) if lone else (int(index.min()), int(index.max())) if index.size else ()
    for extreme in extremes:
        if not -length <= extreme < length:
            raise IndexError(f"index {extreme} is out of bounds for axis {axis} with size {length}")
    if lone:
        return index % length
    index = index.astype(np.int64)  # a copy: the caller may change its own before the read is made
    return index % length if extremes and extremes[0] < 0 else index


def _simplify(pick: Ints) -> Pick:
    """A list with even steps is a slice, which is much cheaper."""
    step = int(pick[1] - pick[0]) if len(pick) > 1 else 1
    if len(pick) and step and (np.diff(pick) == step).all():
        return range(int(pick[0]), int(pick[-1]) + step, step)
    return pick
