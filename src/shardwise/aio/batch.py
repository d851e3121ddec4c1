"""Writes that are held back, so that each shard is written once for all of them."""

import asyncio
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Awaitable, Callable

import numpy as np

from shardwise.aio.values import Wanted, broadcast
from shardwise.errors import StoreError
from shardwise.format.dtypes import Array
from shardwise.format.filters import flat_bytes
from shardwise.plan.selection import Selection

SPOOL_BYTES = 256 << 20
WRITE_OVERHEAD = 1024  # bytes of Python objects
LEAST_BOOKKEEPING = 16 << 20


class Batch:
    """Any thread may add to it. Past `memory` bytes, values wait in temporary files."""

    def __init__(self, memory: int) -> None:
        self.owner = os.getpid()
        self._memory, self._writes = memory, Wanted()
        self._blocks = self._holding = 0
        self._lock, self._storing = threading.Lock(), asyncio.Lock()
        self._values = self._bookkeeping = 0  # bytes
        self._spool: _Spool | None = None

    def __bool__(self) -> bool:
        """Whether it is in use. A forked child's copy is not: nobody there would store it."""
        return self._blocks > 0 and self.owner == os.getpid()

    @property
    def full(self) -> bool:
        """Of what cannot wait in a file: indexes, strings and Python objects."""
        return self._bookkeeping > max(self._memory, LEAST_BOOKKEEPING)

    def enter(self) -> None:
        with self._lock:
            self._holding += 1
            self._blocks += 1

    def stop_holding(self) -> None:
        """Before a block's last store, so that no write comes too late for it."""
        with self._lock:
            self._holding -= 1

    def leave(self) -> None:
        """What the last block failed to store is dropped: it must not land at some later call."""
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._writes, self._values, self._bookkeeping, self._spool = [], 0, 0, None

    def add(self, selection: Selection, values: Array) -> bool:
        """Keep a copy of a write. False if the last block is ending."""
        picks = [pick if isinstance(pick, range) else pick.copy() for pick in selection.picks]
        with self._lock:
            if not self._holding:
                return False
            aligned = selection.align(broadcast(self._copy(values), selection.shape))
            self._writes.append((selection._replace(picks=picks), aligned))
            self._bookkeeping += WRITE_OVERHEAD + sum(getattr(p, "nbytes", 0) for p in picks)
        return True

    def _copy(self, values: Array) -> Array:
        if values.dtype.hasobject:
            self._bookkeeping += values.nbytes + sum(map(len, values.flat))
            return values.copy()
        self._values += values.nbytes
        if self._values <= self._memory:
            return values.copy()
        try:
            if not self._spool or self._spool.room < values.nbytes:
                self._spool = _Spool(max(values.nbytes, SPOOL_BYTES))
            return self._spool.copy(values)
        except OSError as error:
            where = tempfile.gettempdir()
            raise StoreError(f"{where}: a batch cannot keep its values there: {error}") from error

    async def store(self, write: Callable[[Wanted], Awaitable[None]]) -> None:
        """Runs on the runtime's loop. After a failure, the writes are still held."""
        async with self._storing:
            with self._lock:
                held, values, bookkeeping = self._writes, self._values, self._bookkeeping
                writes = held[:]
            if writes:
                await write(writes)
            with self._lock:
                if held is self._writes:
                    del held[: len(writes)]
                    self._values -= values
                    self._bookkeeping -= bookkeeping


class _Spool:
    """Read through a map, but written by calls: through a map, a full disk kills the process."""

    def __init__(self, size: int) -> None:
        self._file, self.room = tempfile.TemporaryFile(), size  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(size)
        self._map = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ)

    def copy(self, values: Array) -> Array:
        start = self._file.seek(len(self._map) - self.room)
        self._file.write(flat_bytes(values))
        self._file.flush()
        self.room -= values.nbytes + -values.nbytes % 16
        return np.frombuffer(self._map, values.dtype, values.size, start).reshape(values.shape)
