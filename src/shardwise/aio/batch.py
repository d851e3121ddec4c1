"""Writes that are held back, so that each shard is written once for all of them."""

import asyncio
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np

from shardwise.aio.batch_block import BatchBlock
from shardwise.aio.values import Wanted, broadcast
from shardwise.errors import StoreError
from shardwise.format.dtypes import Array
from shardwise.format.filters import flat_bytes
from shardwise.plan.selection import Selection

SPOOL_BYTES = 256 << 20
WRITE_OVERHEAD = 1024  # bytes of Python objects
LEAST_BOOKKEEPING = 16 << 20


class _Write(NamedTuple):
    block: BatchBlock
    wanted: tuple[Selection, Array]
    values: int
    bookkeeping: int
    """Bytes, like `values`."""


class Batch:
    """The writes that an array's open blocks hold. Past `memory` bytes, values wait in files."""

    def __init__(self, memory: int) -> None:
        self.owner = os.getpid()
        self._memory, self._writes, self._blocks = memory, list[_Write](), list[BatchBlock]()
        self._lock, self._storing = threading.Lock(), asyncio.Lock()
        self._values = self._bookkeeping = 0
        self._spool: _Spool | None = None

    def __bool__(self) -> bool:
        """Whether it is in use. A forked child's copy is not: nobody there would store it."""
        return any(block.is_open for block in self._blocks) and self.owner == os.getpid()

    @property
    def full(self) -> bool:
        """Of what cannot wait in a file: indexes, strings and Python objects."""
        return self._bookkeeping > max(self._memory, LEAST_BOOKKEEPING)

    def enter(self, block: BatchBlock) -> None:
        block.begin()
        with self._lock:
            self._blocks = [*self._blocks, block]

    def stop_holding(self, block: BatchBlock) -> None:
        """Before a block's last store, so that no write comes too late for it."""
        with self._lock:
            block.holding = False

    def leave(self, block: BatchBlock) -> None:
        block.ended = True
        with self._lock:
            self._keep(self._writes)

    def _keep(self, writes: list[_Write]) -> None:
        """What an ended block failed to store is dropped: it must not land at some later call."""
        self._blocks = [block for block in self._blocks if block.is_open]
        self._writes = [write for write in writes if write.block in self._blocks]
        self._values = sum(write.values for write in self._writes)
        self._bookkeeping = sum(write.bookkeeping for write in self._writes)
        self._spool = self._spool if self._blocks else None

    def block_here(self) -> BatchBlock | None:
        """The block that holds the caller's writes. Anyone else could not hear of its failure."""
        if not self:
            return None
        blocks = [block for block in self._blocks[::-1] if block.holding and block.is_open]
        for block in blocks:
            if block.entered_here:
                return block
        return next((block for block in blocks if block.started_this_thread), None)

    def add(self, block: BatchBlock, selection: Selection, values: Array) -> bool:
        """Keep a copy of a write. False if the block is ending."""
        size, bookkeeping = values.nbytes, WRITE_OVERHEAD
        bookkeeping += sum(getattr(pick, "nbytes", 0) for pick in selection.picks)
        if values.dtype.hasobject:
            size, bookkeeping = 0, bookkeeping + size + sum(map(len, values.flat))
        with self._lock:
            if not block.holding:
                return False
            aligned = selection.align(broadcast(self._copy(values), selection.shape))
            block.shared |= block.started_this_thread
            self._writes.append(_Write(block, (selection, aligned), size, bookkeeping))
            self._values += size
            self._bookkeeping += bookkeeping
        return True

    def _copy(self, values: Array) -> Array:
        if values.dtype.hasobject or self._values + values.nbytes <= self._memory:
            return values.copy()
        try:
            if not self._spool or self._spool.room < values.nbytes:
                self._spool = _Spool(max(values.nbytes, SPOOL_BYTES))
            return self._spool.copy(values)
        except OSError as error:
            where = tempfile.gettempdir()
            raise StoreError(f"{where}: a batch cannot keep its values there: {error}") from error

    async def store(self, write: Callable[[Wanted, None, bool], Awaitable[None]]) -> None:
        """Runs on the runtime's loop. After a failure, the writes are still held."""
        async with self._storing:
            with self._lock:
                self._keep(self._writes)
                writes, blocks = self._writes[:], self._blocks
            if writes:
                # One thread's failure on one shard must not take the other threads' shards along.
                all_out = len(blocks) > 1 or blocks[0].shared
                await write([held.wanted for held in writes], None, all_out)
            with self._lock:
                stored = {*map(id, writes)}
                self._keep([held for held in self._writes if id(held) not in stored])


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
