"""The claim: a writer's turn to create, replace, delete, grow or shrink a node.

It is held by way of a *marker*, a file in the node's folder. The marker says what is under way (its
*task*) and which *run* does it. The holder renews it, so one that stays as it is has been left.
Runs on the runtime's loop.
"""

import asyncio
import contextlib
import functools
import hashlib
import math
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from shardwise.concurrency import runtime
from shardwise.concurrency.cache import Cache
from shardwise.concurrency.waiting import cancel_all, shield_steps
from shardwise.engine.options import Options
from shardwise.errors import ConflictError, MetadataError, StoreError, TransientError
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.nodes.files import File, read_bytes, swap_if_possible
from shardwise.storage.base import Storage
from shardwise.storage.check import Check
from shardwise.storage.versions import NEVER, now
from shardwise.traffic import retry

T = TypeVar("T")

MARKER = ".shardwise-unfinished.json"
MOST_REFUSALS = 20
RENEWALS = 4  # in each lease; GCS takes one write a second to an object
SEEN_BYTES = 1 << 20  # to remember about 2,000 markers
TURNS = {"appending", "resizing"}
"""The tasks that others wait for, however long they take."""
_HOLDER = ("run", "renewal", "process")

_running = set[str]()


class ClaimLostError(StoreError):
    """Another writer has taken over. It is no `ConflictError`, as those are retried."""


class BusyError(ConflictError):
    """Another writer is creating, replacing or deleting the node."""


def _lease() -> float:
    return runtime.current().tuning.lease


def _parse(data: bytes | None) -> Document:
    try:
        return {} if data is None else documents.parse(data)
    except MetadataError:  # torn by a power cut; like a conversion, it takes an overwrite to clear
        return {"source": None}


def _task_in(marker: Document) -> Document:
    return {name: value for name, value in marker.items() if name not in _HOLDER}


async def read_marker(store: Storage) -> Document:
    """A folder's task, with its holder if it has one. Empty without a marker."""
    return _parse((await read_bytes(store, MARKER)).data)


async def read_task(store: Storage) -> Document:
    """What is under way in a folder, or was left unfinished there. Empty if nothing is."""
    return _task_in(await read_marker(store))


class ClaimCheck(Check):
    """Passes while a run holds the claim. Other processes can use it too."""

    guards_reads, slack = False, 0.0

    def __init__(self, store: Storage, run: str | None, is_leased: bool = True) -> None:
        super().__init__(store, MARKER)
        self._run, self._is_leased = run, is_leased

    def recent(self) -> float:
        return _lease() / 5 if self._is_leased else 0

    def __reduce__(self) -> tuple[Any, ...]:
        return ClaimCheck, (self.store, self._run)

    def judge(self, data: bytes | None) -> None:
        if _parse(data).get("run") != self._run:
            raise ClaimLostError(f"{self.store.url}: another writer has taken over, so this stops")

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        yield  # nothing counts before the commit, which checks again

    async def watch(
        self, change: Coroutine[Any, Any, T], has_left: Callable[[], bool] = lambda: True
    ) -> T:
        async with self.asking(NEVER, _lease() / 10):
            return await super().watch(change, has_left)


class Claim:
    """One run's claim on a folder.

    Making one does no I/O. Whoever calls `take` also calls `release`, even if it raises.
    `options` are those under which values are rewritten, if a task has to be undone.
    """

    def __init__(self, store: Storage, options: Options | None = None) -> None:
        self.store, self.options = store, options or Options()
        self.run = runtime.current().token()
        self._lock = asyncio.Lock()
        self.check = ClaimCheck(store, self.run)
        self.task: Document = {}
        self.has_inherited = False
        """Whether its task is one that another writer left."""
        self.renews_until = math.inf
        """On the loop's clock. From then on it seems dead, so that no rival waits for ever."""
        self._file, self._renewed_at, self._renewals = File(), -math.inf, 0
        self._renewing: list[asyncio.Task[None]] = []
        self._may_hold = False
        self._is_real = store.features.takes_markers
        if not self._is_real:
            self.check = _NoCheck(store, self.run)

    async def take(self, task: Document, read_first: bool) -> bool:
        """Waits for the claim. If another's task was left, it holds that one and returns True.

        It must `read_first` if there may be a marker, and the store may ignore a condition.
        """
        clock, policy = asyncio.get_running_loop().time, retry.policy()
        self.task = task
        if not self._is_real:
            return False
        _running.add(self.run)
        file = await read_bytes(self.store, MARKER) if read_first else File()
        changed_at, held_since = self._first_seen(file), clock()
        pause, refusals = 0.002, 0
        while True:
            marker = _parse(file.data)
            is_silent = clock() - changed_at > _lease()
            if is_silent or self._is_free(marker):
                left = _task_in(marker)
                if is_silent and left.keys() & TURNS:
                    left["may_wake"] = True
                self.task, self._file, self._may_hold = left or task, file, True
                self.has_inherited = bool(left)
                try:
                    await self._write()
                except ConflictError:
                    self._may_hold, refusals = False, refusals + 1
                    if refusals > MOST_REFUSALS:  # with no rival in sight
                        raise
                else:
                    self._renewing = [asyncio.create_task(self._keep_renewing())]
                    return bool(left)
            else:
                shortest, pause = pause / 2, min(2 * pause, _lease() / 10)
                try:
                    await asyncio.sleep(policy.uniform(shortest, pause))
                except asyncio.CancelledError as error:  # a timeout passes this on
                    error.add_note(
                        "It was waiting for another writer. One that has died is taken over "
                        f"{_lease():g} s after this process first waited for it."
                    )
                    raise
            before, file = file, await read_bytes(self.store, MARKER)
            if file.data == before.data:
                continue
            changed_at, new, refusals = self._first_seen(file), _parse(file.data), 0
            if new.get("run") != marker.get("run"):
                held_since = clock()
                continue
            is_turn = bool(new.keys() & TURNS)
            if changed_at - held_since > (policy.conflicts_for if is_turn else _lease()):
                doing = "changing its shape" if is_turn else "writing or replacing it"
                raise BusyError(f"{self.store.url}: another writer is {doing}; wait, or stop that")

    def _first_seen(self, file: File) -> float:
        """When this process first read this very marker: a call may time out within one lease."""
        seen = runtime.current().shared(Claim, lambda: Cache[float](SEEN_BYTES))
        name = self.store.features.identity, self.store.prefix, hash(file.data)
        if (moment := seen.get(name)) is None:
            seen.put(name, moment := asyncio.get_running_loop().time(), len(name[1]))
        return moment

    def _is_free(self, marker: Document) -> bool:
        if not marker.get("run"):
            return True
        if "renewal" not in marker:  # a conversion of format 2, which never renewed its marker
            return True
        return not self.store.changes_outlive_writer and _has_ended(marker)

    async def _write(self, holder: bool = True) -> None:
        self._renewals, sent = self._renewals + 1, now().time
        process = None if self.store.changes_outlive_writer else [_machine(), os.getpid()]
        ours = dict(zip(_HOLDER, (self.run, self._renewals, process))) if holder else {}
        data = documents.serialize(self.task | ours)
        self._renewed_at = -math.inf
        version = await shield_steps(swap_if_possible(self.store, MARKER, self._file, data))
        self._file, self._renewed_at = File(None, version, data), sent

    async def _renew(self, holder: bool = True) -> None:
        while True:
            # After a failed write, or without versions, only the file tells whether it is ours.
            # So too after a long pause: a rival may have come and gone, and some stores let a
            # swap land on a key that was deleted.
            if now().time - self._renewed_at > _lease() / 2 or self._file.version is None:
                self._file = await read_bytes(self.store, MARKER)
                self.check.judge(self._file.data)
            with contextlib.suppress(ConflictError):
                return await self._write(holder)

    async def _keep_renewing(self) -> None:
        with contextlib.suppress(ClaimLostError):
            while True:
                await asyncio.sleep(_lease() / RENEWALS)
                async with self._lock:
                    try:
                        if asyncio.get_running_loop().time() < self.renews_until:
                            await self._renew()
                    except ClaimLostError:
                        raise
                    except StoreError:  # the holder's own requests will meet it too
                        pass

    async def go_on_to(self, task: Document) -> None:
        """Stores another task. Raises if the claim has been lost."""
        self.task = task
        if self._is_real and _task_in(_parse(self._file.data)) != task:
            async with self._lock:
                await self._renew()

    @property
    def guarded(self) -> Storage:
        """The node's folder, in which changes are made only while the claim is held."""
        return self.store if isinstance(self.check, _NoCheck) else self.store.guarded(self.check)

    @property
    def is_held(self) -> bool:
        """As far as we know."""
        return bool(self._renewing) or not self._is_real

    async def go_without(self) -> bool:
        """Carries on without a marker, if `take` failed only because it could not store one.

        Its check then passes until another writer takes the claim.
        """
        if is_free := self._may_hold:
            file = self._file
            await self.release(finished=False)
            left = _parse(file.data).get("run")
            if left and not self.task.keys() & TURNS:  # or a holder that only paused would go on
                await self._evict(left, file.version)
                left = None
            self._is_real, self.check = False, ClaimCheck(self.store, left, is_leased=False)
        return is_free

    async def _evict(self, run: str, version: str | None) -> None:
        """Deletes a run's marker. Each attempt looks first, as a rival's may have come."""
        failed = retry.Failures()
        while (marker := await read_marker(self.store)) and marker.get("run", run) == run:
            try:
                return await self.store.remove_once(MARKER, version)
            except TransientError as error:
                await asyncio.sleep(self.store.pause_after(error, failed))

    async def release(self, finished: bool) -> None:
        """Gives the claim up, and raises no store's error.

        Unless it is `finished`, the task stays for the next writer.
        """
        try:
            async with self._lock:  # so that no renewal is cut off
                await cancel_all(self._renewing)
            with contextlib.suppress(StoreError):
                if self._may_hold and not (finished and await self._delete()):
                    self.task = {} if finished else self.task
                    await self._renew(holder=False)
        finally:
            self._may_hold = False
            _running.discard(self.run)
            renewing, self._renewing = self._renewing, []
            await cancel_all(renewing)

    async def _delete(self) -> bool:
        """Deletes the marker while nobody can have taken over, as a bucket takes no condition."""
        store, failed = self.store, retry.Failures()
        while True:
            if now().time - self._renewed_at > _lease() / 2:
                try:
                    await self._renew()
                except ClaimLostError:
                    return True
            try:
                is_pinned = store.deletes_on_condition and await store.has_swaps(MARKER)
                await store.remove_once(MARKER, self._file.version if is_pinned else None)
                return True
            except TransientError as error:
                self._renewed_at = -math.inf
                await asyncio.sleep(store.pause_after(error, failed))
            except StoreError:
                return False


class _NoCheck(ClaimCheck):
    def judge(self, data: bytes | None) -> None:
        pass


@functools.cache
def _machine() -> str | None:
    """Names the space in which process numbers mean the same. None if that cannot be told."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return hashlib.sha256((boot + os.readlink("/proc/self/ns/pid")).encode()).hexdigest()[:16]
    return None


def _has_ended(marker: Document) -> bool:
    """Whether the holder is known to be gone, which saves waiting out its lease."""
    if not runtime.current().tuning.looks_for_holder:
        return False
    match marker.get("process"):
        case [str(machine), int(number)] if machine == _machine():
            if number == os.getpid():
                return str(marker["run"]) not in _running
            return number > 0 and _is_unused(number)
    return False


def _is_unused(number: int) -> bool:
    try:
        os.kill(number, 0)
    except ProcessLookupError:
        return True
    except (OSError, OverflowError):
        pass
    return False
