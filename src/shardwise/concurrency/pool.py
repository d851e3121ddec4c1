"""The worker threads, which decode, encode and wait for the disk."""

import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from shardwise.concurrency.waiting import despite_ctrl_c

T = TypeVar("T")


class Pool:
    """Unlike with `ThreadPoolExecutor`, Ctrl-C in `submit` leaves no lock held."""

    def __init__(self, size: int) -> None:
        self._size, self._threads = size, list[threading.Thread]()
        self.on_start: Callable[[], object] = bool
        """Called first on each thread."""
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._unfinished = set[object]()

    def submit(self, task: Callable[[], None]) -> None:
        """The task must not raise."""
        self._unfinished.add(task)
        # No more threads than are needed: the allocator keeps freed memory for each of them.
        if len(self._threads) < min(self._size, len(self._unfinished)):
            try:
                self._threads.append(start_thread("shardwise-worker", self._serve))
            except RuntimeError:  # Python 3.12 starts none at exit
                if not self._threads:
                    raise
        self._tasks.put(task)

    def _serve(self) -> None:
        self.on_start()
        while task := self._tasks.get():
            task()
            self._unfinished.discard(task)
            del task  # or an idle worker would keep its last buffers
        self._tasks.put(None)

    def shutdown(self) -> None:
        self._tasks.put(None)


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


def spread(pool: Pool, function: Callable[[T], object], items: Iterable[T], most: int) -> None:
    """Call a function for each item, on up to `most` threads: this one, and workers that are idle.

    The caller never waits for a worker that has not begun, so calls may nest.
    """
    rest = iter(items)
    first = [*itertools.islice(rest, most)]
    rest = itertools.chain(first, rest)
    if len(first) < 2:
        for item in rest:
            function(item)
        return
    taking, errors = threading.Lock(), list[BaseException]()
    helping = [threading.Lock() for _ in first[1:]]

    def drain() -> None:
        while not errors:
            with taking:
                taken = [*itertools.islice(rest, 1)]
            if not taken:
                return
            function(taken[0])

    def assist(busy: threading.Lock) -> None:
        with busy:
            try:
                drain()
            except BaseException as error:
                errors.append(error)

    def join() -> None:
        for busy in helping:
            with busy:
                pass

    try:
        for busy in helping:
            pool.submit(functools.partial(assist, busy))
        drain()
        join()
    except BaseException as error:
        errors.append(error)
        despite_ctrl_c(join)
        raise
    if errors:
        raise errors[0]
