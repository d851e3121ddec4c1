"""An event loop and a worker pool on a clock that jumps, so that waiting costs nothing."""

import asyncio
import contextlib
import contextvars

import greenlet

LONGEST_RUN = 3600  # virtual seconds


class HangError(AssertionError):
    pass


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now, self._selector = 0.0, self

    def time(self):
        return self._now

    def select(self, timeout):
        if timeout is None or self._now > LONGEST_RUN:
            raise HangError(f"still waiting at {self._now:.1f} s: {asyncio.all_tasks(self)}")
        self._now += timeout

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


class _Worker(greenlet.greenlet):
    """Stands in for a thread, but gives way only in `pause`, so that a seed fixes the order."""

    is_seen = True


def on_worker():
    return type(current := greenlet.getcurrent()) is _Worker and current.is_seen


@contextlib.contextmanager
def unseen():
    """On a worker: the simulation's own system calls, which do not pause."""
    greenlet.getcurrent().is_seen = False
    yield
    greenlet.getcurrent().is_seen = True


def pause(seconds):
    """On a worker: let the loop and the other workers go on meanwhile."""
    worker = greenlet.getcurrent()
    asyncio.get_running_loop().call_later(seconds, worker.switch)
    worker.parent.switch()


class VirtualPool:
    """Work begins a little later, and has its effect later still, as on another thread."""

    def __init__(self, dice):
        self._dice = dice

    def submit(self, task):
        def run():
            pause(self._dice.uniform(0, 0.01))
            task()

        def begin():
            worker = _Worker(run)
            worker.gr_context = contextvars.copy_context()
            worker.switch()

        asyncio.get_running_loop().call_later(self._dice.uniform(0, 0.002), begin)
