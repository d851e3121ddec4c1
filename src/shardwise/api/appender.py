"""The blocking appender."""

import threading
import weakref
from typing import Self

from numpy.typing import ArrayLike

from shardwise.api.node import block
from shardwise.handles.appender import AppenderHandle


class Appender:
    """Takes frames for the end of an array, and stores them in the background."""

    def __init__(self, handle: AppenderHandle) -> None:
        self._handle, self._turn = handle, threading.RLock()
        weakref.finalize(self, handle.close_soon).atexit = False

    def __enter__(self) -> Self:
        self._handle.check_usable()
        block(self._handle.begin())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def append(self, values: ArrayLike) -> None:
        """Values as for `Array.append`. They are copied, so their array may be used again."""
        with self._turn:
            for step in self._handle.append(values):
                block(step)

    def flush(self) -> None:
        """Return once all frames so far are stored, and the shape covers them."""
        with self._turn:
            self._handle.check_usable()
            block(self._handle.flush())

    def close(self) -> None:
        """Flush, and take no more."""
        self._handle.check_not_forked()
        with self._turn:
            block(self._handle.close())
