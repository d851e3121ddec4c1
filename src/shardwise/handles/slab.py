"""An appender's copy of the frames that will be encoded together."""

import numpy as np

from shardwise.concurrency.semaphore import Lease
from shardwise.format.dtypes import Array, DType
from shardwise.format.filters import flat_bytes
from shardwise.storage.spool import Spool


class Slab:
    """The frames from index `start` on, along its first axis. Without a lease it uses a file."""

    def __init__(
        self, start: int, shape: tuple[int, ...], dtype: DType, size: int, lease: Lease | None
    ) -> None:
        self.start, self.filled, self._lease = start, 0, lease
        self._spool = None if lease or dtype.hasobject or not size else Spool("an appender", size)
        self._values = self._spool.view(0, shape, dtype) if self._spool else np.empty(shape, dtype)

    @property
    def room(self) -> int:
        return len(self._values) - self.filled

    @property
    def frames(self) -> Array:
        return self._values[: self.filled]

    def add(self, frames: Array) -> None:
        if self._spool:
            step = (1 << 20) // self._values[:1].nbytes + 1  # frames that are converted at a time
            pieces = (frames[at : at + step] for at in range(0, len(frames), step))
            stored = (np.ascontiguousarray(piece, self._values.dtype) for piece in pieces)
            self._spool.write_at(self.frames.nbytes, map(flat_bytes, stored))
        else:
            self._values[self.filled : self.filled + len(frames)] = frames
        self.filled += len(frames)

    def unload(self) -> None:
        if self._spool:
            self._spool.unload()

    def close(self) -> None:
        self._values = np.empty(0)
        if self._lease:
            self._lease.release()
        if self._spool:
            self._spool.close()
        self._spool = None  # its map holds a descriptor, and the space on disk
