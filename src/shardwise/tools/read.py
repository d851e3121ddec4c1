"""A selection, to be shown or saved as a `.npy` file."""

import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.api.array import Array
from shardwise.errors import InvalidArgumentError
from shardwise.format.dtypes import widened
from shardwise.format.summary import size_text
from shardwise.plan.selection import select

MOST_IN_MEMORY = 64 << 20  # bytes


def _saved_type(array: Array) -> np.dtype[Any]:
    """The .npy format has no low-precision types, so those are widened."""
    return widened(np.empty(0, array.dtype)).dtype


def _measure(array: Array, selection: Any) -> tuple[tuple[int, ...], int]:
    shape = select(selection, array.shape).shape
    return shape, math.prod(shape) * _saved_type(array).itemsize


def to_show(array: Array, selection: Any, progress: bool) -> Any:
    if (size := _measure(array, selection)[1]) > MOST_IN_MEMORY:
        raise InvalidArgumentError(
            f"{array.url}: {size_text(size)} is too much to print; "
            "choose less with --select, or save it with -o FILE.npy"
        )
    return array.read(selection, progress=progress)


def save(array: Array, selection: Any, path: Path, progress: bool) -> tuple[int, ...]:
    """Returns the shape. The file appears whole, or stays as it was."""
    shape, size = _measure(array, selection)
    saved = _saved_type(array)
    if path.suffix.lower() != ".npy":
        raise InvalidArgumentError(f"{path}: the output is in NumPy's format, so name it *.npy")
    target = path.expanduser().resolve()
    if not target.parent.is_dir():
        raise InvalidArgumentError(f"{path}: there is no folder {target.parent}")
    if size > (free := shutil.disk_usage(target.parent).free):
        raise InvalidArgumentError(f"{path}: needs {size_text(size)}; {size_text(free)} is free")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".shardwise-") as folder:
        draft = Path(folder, "draft.npy")
        if size <= MOST_IN_MEMORY or array.dtype.hasobject:
            np.save(draft, _fixed_width(array.read(selection, progress=progress), saved))
        else:
            mapped = np.lib.format.open_memmap(draft, "w+", saved, shape)
            array.read(selection, out=np.asarray(mapped), progress=progress)
        draft.replace(target)
    return shape


def _fixed_width(values: Any, dtype: np.dtype[Any]) -> Any:
    """Strings of any length would be pickled, and `np.load` refuses pickles."""
    values = np.asarray(values, dtype)
    if not dtype.hasobject:
        return values
    listed = values.ravel().tolist()
    fixed = np.array(listed, "U" if dtype.kind == "T" else "S")
    if fixed.tolist() != listed:
        raise InvalidArgumentError("some values end in a zero byte, which a .npy file would drop")
    return fixed.reshape(values.shape)
