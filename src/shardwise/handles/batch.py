"""Writes that are held back, so that each shard is written once for all of them."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from shardwise.concurrency.budget import Budget, Use
from shardwise.concurrency.semaphore import Lease
from shardwise.format.dtypes import Array
from shardwise.format.filters import flat_bytes
from shardwise.handles.batch_scope import BatchScope
from shardwise.plan.selection import Selection
from shardwise.plan.strings import total_length
from shardwise.plan.values import Wanted, broadcast
from shardwise.storage.spool import Spool

SPOOL_BYTES, ALIGNMENT = 256 << 20, 16
WRITE_OVERHEAD = 1024  # bytes of Python objects for each held write
LEAST_BOOKKEEPING = 16 << 20  # bytes, so that a tiny budget does not store after every write


class _HeldWrite(NamedTuple):
    scope: BatchScope
    wanted: tuple[Selection, Array]
    lease: Lease | None
    """For values that wait in memory."""
    bookkeeping: int


class HeldWrites:
    """The writes that an array's open scopes hold. Past the budget, values wait in files."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._writes, self._scopes = budget, list[_HeldWrite](), list[BatchScope]()
        self._lock, self._storing = threading.Lock(), asyncio.Lock()
        self._bookkeeping = 0  # bytes
        self._spool: Spool | None = None

    def __bool__(self) -> bool:
        return bool(self._scopes) and any(scope.is_open for scope in self._scopes)

    @property
    def full(self) -> bool:
        """Whether it must be stored now: indexes and strings cannot wait in a file."""
        return self._bookkeeping > max(self._budget.limits.kept, LEAST_BOOKKEEPING)

    @property
    def held(self) -> Wanted:
        return [write.wanted for write in self._writes]

    def enter(self, scope: BatchScope) -> None:
        scope.begin()
        with self._lock:
            self._scopes = [*self._scopes, scope]

    def stop_holding(self, scope: BatchScope) -> None:
        """Takes no more writes for a scope, so that its last store leaves none behind."""
        with self._lock:
            scope.holding = False

    def leave(self, scope: BatchScope) -> None:
        scope.ended = True
        with self._lock:
            self._keep(self._writes)

    def _keep(self, writes: list[_HeldWrite]) -> None:
        """Keeps these writes, but for those of ended scopes: a failed one must not land later."""
        self._scopes = [scope for scope in self._scopes if scope.is_open]
        before, self._writes = self._writes, [it for it in writes if it.scope in self._scopes]
        kept = {*map(id, self._writes)}
        for write in before:
            if write.lease and id(write) not in kept:
                write.lease.release()
        self._bookkeeping = sum(write.bookkeeping for write in self._writes)
        self._spool = self._spool if self._scopes else None

    def scope_here(self) -> BatchScope | None:
        """The scope that the caller is in, if any. Other callers would never see its errors."""
        if not self:
            return None
        scopes = [scope for scope in self._scopes[::-1] if scope.holding and scope.is_open]
        for scope in scopes:
            if scope.entered_here:
                return scope
        return next((scope for scope in scopes if scope.started_this_thread), None)

    def add(self, scope: BatchScope, selection: Selection, values: Array) -> bool:
        """Keep a copy of a write. False if the scope is ending."""
        lease, bookkeeping = None, WRITE_OVERHEAD + selection.nbytes
        # Copy only one element along an axis that the caller has broadcast.
        values = values[(*(slice(None if step else 1) for step in values.strides), ...)]
        if values.dtype.hasobject:
            bookkeeping += values.nbytes + total_length(values)
        else:
            lease = self._budget.lease_if_free(Use.KEEP, values.nbytes)
        with self._lock:
            if not scope.holding:
                return False
            copy = values.copy() if lease or values.dtype.hasobject else self._spill(values)
            aligned = selection.align(broadcast(copy, selection.shape))
            scope.shared |= scope.started_this_thread
            self._writes.append(_HeldWrite(scope, (selection, aligned), lease, bookkeeping))
            self._bookkeeping += bookkeeping
        return True

    def _spill(self, values: Array) -> Array:
        if not self._spool or self._spool.mapped - self._spool.size < values.nbytes + ALIGNMENT:
            self._spool = Spool("a batch", max(values.nbytes, SPOOL_BYTES))
        start = self._spool.size + -self._spool.size % ALIGNMENT
        self._spool.write_at(start, [flat_bytes(values)])
        return self._spool.view(start, values.shape, values.dtype)

    async def store(self, write: Callable[[Wanted, None, bool], Awaitable[object]]) -> None:
        """Stores the writes, on the runtime's loop. After a failure, they are still held."""
        async with self._storing:
            with self._lock:
                self._keep(self._writes)
                writes, scopes = self._writes[:], self._scopes
            if writes:
                # One thread's failure on one shard must not take the other threads' shards along.
                keep_going = len(scopes) > 1 or scopes[0].shared
                await write([held.wanted for held in writes], None, keep_going)
            with self._lock:
                stored = {*map(id, writes)}
                self._keep([held for held in self._writes if id(held) not in stored])
