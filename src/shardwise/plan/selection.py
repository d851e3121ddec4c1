"""NumPy's indexing rules, reduced to a list of picks along each axis."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from shardwise.format.chunk import Ints
from shardwise.format.dtypes import Array
from shardwise.plan.mask import Mask, reduce_boxes

Mode: TypeAlias = Literal["numpy", "outer", "points"]
Pick: TypeAlias = range | Ints | Mask

# A mask becomes a list of points if they are this few, or if that list is no larger than it.
FEW_POINTS, BYTES_PER_POINT = 1024, 32

_ALL = slice(None)
_INVALID = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or "
    "boolean arrays are valid indices"
)


class Selection(NamedTuple):
    """The cells that an index means, and where each goes in the result."""

    picks: list[Pick]
    """What is selected on each axis of the array. A mask is repeated for each axis it spans."""
    joint: tuple[int, ...]
    """Axes whose picks pair up as the coordinates of points. All others combine freely."""
    shape: tuple[int, ...]
    """The shape of the result."""
    order: list[int] | None = None
    """The array's axes as the result has them, where NumPy moves some to the front."""
    scalar: bool = False
    folds: dict[int, tuple[int, ...]] | None = None
    """By axis, the shape of picks that take up several axes of the result."""

    @property
    def nbytes(self) -> int:
        """The memory that its lists and masks take."""
        held = {id(pick): pick.nbytes for pick in self.picks if not isinstance(pick, range)}
        return sum(held.values())

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether all its cells lie in an array of that shape."""

        def reach(axis: int, pick: Pick) -> int:
            if isinstance(pick, Mask):
                return int(pick.values.shape[self.joint.index(axis) if self.joint else 0])
            ends = [*pick[:1], *pick[-1:]] if isinstance(pick, range) else pick
            return int(np.max(ends, initial=-1)) + 1

        reaches = [reach(axis, pick) for axis, pick in enumerate(self.picks)]
        return len(reaches) == len(shape) and all(map(operator.le, reaches, shape))

    def is_aligned(self, box: tuple[int, ...], shape: tuple[int, ...]) -> bool:
        """Whether it covers every box of that grid which it touches, in an array of that shape."""
        return all(
            isinstance(pick, range)
            and pick.step == 1
            and pick.start % side == 0
            and (pick.stop % side == 0 or pick.stop == length)
            for pick, side, length in zip(self.picks, box, shape)
        )

    def touched(self, box: tuple[int, ...]) -> int:
        """How many boxes of a grid it reaches into."""
        if 0 in self.shape:
            return 0
        count = 1
        for axis, (pick, side) in enumerate(zip(self.picks, box)):
            axes = self.joint if axis in self.joint else (axis,)
            if isinstance(pick, range):
                count *= min(len(pick), abs(pick[-1] // side - pick[0] // side) + 1)
            elif axis != axes[0]:
                continue
            elif isinstance(pick, Mask):
                count *= int(reduce_boxes(np.logical_or, pick.values, [box[a] for a in axes]).sum())
            else:
                points = [np.asarray(self.picks[a]) // box[a] for a in axes]
                count *= np.unique(points, axis=1).shape[1]
        return count

    def align(self, result: Array) -> Array:
        """View a result with one axis for each of the array's. Points lie along `joint[0]`.

        Where the strides allow no such view, the axes of `folds` are left apart.
        """
        sizes = tuple(map(len, self.picks))
        if sizes == result.shape and not self.joint and self.order is None:
            return result
        sides = [(1 if axis in self.joint[1:] else size,) for axis, size in enumerate(sizes)]
        try:
            return self._view(result, sides)
        except ValueError:
            folds = self.folds or {}
            return self._view(result, [folds.get(axis, side) for axis, side in enumerate(sides)])

    def _view(self, result: Array, sides: Sequence[tuple[int, ...]]) -> Array:
        order = self.order or range(len(sides))
        view = result.reshape([n for axis in order for n in sides[axis]], copy=False)
        if self.order is None:
            return view
        owners = [axis for axis in order for _ in sides[axis]]
        return view.transpose(sorted(range(len(owners)), key=owners.__getitem__))


def select(index: Any, shape: tuple[int, ...], mode: Mode = "numpy") -> Selection:
    """Parse an index, raising what NumPy would. Mode "outer" is `oindex`, and "points" `vindex`."""
    items: Any = index if isinstance(index, tuple) else (index,)
    picks: list[Any] = []
    for item, length in zip(items, shape):
        if type(item) is not slice:
            break
        picks.append(range(length)[item])
    if len(picks) == len(items):
        picks += map(range, shape[len(picks) :])
        return Selection(picks, (), tuple(map(len, picks)), None, not shape)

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

    arrays = [item for item in items if isinstance(item, np.ndarray)]
    # Only a mask that pairs up with no other array can stay a mask, and only one does.
    alone = max(arrays, key=np.size, default=None) if mode == "outer" or len(arrays) == 1 else None
    picks = []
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
            found = _coordinates(item, axis, shape, may_stay=item is alone)
            alone = None if item is alone else alone
            picks += found
            shapes += [_shape(pick) for pick in found] or [(int(item),)]
            if mode == "outer":
                result.append(len(found[0]))

    listed = [axis for axis, pick in enumerate(picks) if not isinstance(pick, range)]
    if mode == "outer" or not shapes:
        for axis in listed:
            picks[axis] = _simplify(_in_bounds(picks[axis], axis, shape[axis]))
        return Selection(picks, (), tuple(result), None, scalar)
    try:
        common = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(
            "shape mismatch: indexing arrays could not be broadcast together with shapes "
            + " ".join(map(str, shapes))
        ) from None
    for axis in listed:
        empty = 0 in common  # NumPy then checks no bounds
        picks[axis] = np.empty(common, int) if empty else _in_bounds(picks[axis], axis, shape[axis])
    groups = _groups({axis: _shape(picks[axis]) for axis in listed}, len(common))
    joint: tuple[int, ...] = ()
    folds = {}
    for axes, span in groups:
        sides = common[span]
        if len(axes) > 1:
            joint = tuple(axes)
        if sum(side > 1 for side in sides) > 1:
            folds[axes[0]] = sides
        for axis in axes:
            picks[axis] = _flatten(picks[axis], sides + (1,) * (len(common) - span.stop))
        if len(axes) == 1 and axes[0] not in folds:
            picks[axes[0]] = _simplify(picks[axes[0]])
    if mode == "points" or advanced[-1] - advanced[0] >= len(advanced):
        insert_at, before = 0, []
    else:
        before = [*range(min(listed, default=0))]
    result[insert_at:insert_at] = common
    order = before + [axis for axes, _ in groups for axis in axes]
    order += [axis for axis in range(len(shape)) if axis not in order]
    moved = None if order == sorted(order) else order
    return Selection(picks, joint, tuple(result), moved, folds=folds)


def _groups(shapes: dict[int, tuple[int, ...]], rank: int) -> list[tuple[list[int], slice]]:
    """The axes whose index arrays pair up, with the stretch of the broadcast shape that they fill.

    Arrays that vary along different axes, as those of `np.ix_` do, combine freely instead.
    Only one group has several axes.
    """
    spans = {}
    for axis, shape in shapes.items():
        varying = [at for at, length in enumerate(shape, rank - len(shape)) if length != 1]
        spans[axis] = (varying[0], varying[-1] + 1) if varying else (0, 0)
    shared = [
        (start, stop)
        for axis, (start, stop) in spans.items()
        if any(start < b and a < stop for other, (a, b) in spans.items() if other != axis)
    ]
    first, last = min(shared, default=(0, 0))[0], max((stop for _, stop in shared), default=0)
    joint = [axis for axis, (start, stop) in spans.items() if first < stop and start < last]
    groups = [([axis], slice(*span)) for axis, span in spans.items() if axis not in joint]
    if joint:
        groups.append((joint, slice(first, last)))
    return sorted(groups, key=lambda group: group[1].start)


def _shape(pick: Array | Mask) -> tuple[int, ...]:
    return (len(pick),) if isinstance(pick, Mask) else pick.shape


def _flatten(pick: Array | Mask, shape: tuple[int, ...]) -> Pick:
    if isinstance(pick, Mask):
        return pick
    return np.broadcast_to(pick, np.broadcast_shapes(pick.shape, shape)).reshape(-1)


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


def _coordinates(item: Array, axis: int, shape: tuple[int, ...], may_stay: bool) -> list[Any]:
    if item.dtype != bool:
        return [item]
    for at, length in enumerate(item.shape, axis):
        if length != shape[at]:
            raise IndexError(
                f"boolean index did not match indexed array along axis {at}; size of axis is "
                f"{shape[at]} but size of corresponding boolean axis is {length}"
            )
    most_points = max(FEW_POINTS, item.size // BYTES_PER_POINT)
    if may_stay and np.count_nonzero(item) > most_points:
        return [Mask(item)] * item.ndim
    return list(item.nonzero()) if item.ndim else []


def _in_bounds(index: Any, axis: int, length: int) -> Any:
    if isinstance(index, Mask):
        return index
    lone = type(index) is int
    extremes = (index,) if lone else (int(index.min()), int(index.max())) if index.size else ()
    for extreme in extremes:
        if not -length <= extreme < length:
            raise IndexError(f"index {extreme} is out of bounds for axis {axis} with size {length}")
    if lone:
        return index % length
    index = index.astype(np.int64)  # a copy: the caller may change its own before the read is made
    return np.remainder(index, length, out=index) if extremes and extremes[0] < 0 else index


def _simplify(pick: Ints | Mask) -> Pick:
    """A list with even steps is a slice, which is much cheaper."""
    if isinstance(pick, Mask):
        return pick
    step = int(pick[1] - pick[0]) if len(pick) > 1 else 1
    if len(pick) and step and (np.diff(pick) == step).all():
        return range(int(pick[0]), int(pick[-1]) + step, step)
    return pick
