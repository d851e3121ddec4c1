"""The shape that a resize or an append asks for."""

from typing import Any

import numpy as np

from shardwise.errors import InvalidArgumentError, MetadataError
from shardwise.format.creation import as_shape
from shardwise.format.layout import Shape


def resized(shape: Shape, wish: Any) -> Shape:
    try:  # here a lone number must not stand for every axis
        return as_shape(wish if np.iterable(wish) else [wish], "the new shape", 0, len(shape))
    except MetadataError as error:
        raise InvalidArgumentError(str(error)) from error


def extended(shape: Shape, extra: Shape, axis: int) -> Shape:
    before, after = shape[:axis], shape[axis + 1 :]
    if len(extra) != len(shape) or extra != (*before, extra[axis], *after):
        raise InvalidArgumentError(f"cannot append {extra} to {shape} along axis {axis}")
    return resized(shape, (*before, shape[axis] + extra[axis], *after))
