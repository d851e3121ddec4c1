"""Progress of a long read or write."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeAlias

Progress: TypeAlias = bool | Callable[[float], object]
"""True for a bar; or a function, called from any thread with the share done, from 0 to 1.

The function must not read or write through shardwise, which is waiting for it.
"""

Advance: TypeAlias = Callable[[float], None] | None
"""Takes the share that was just done."""


def tracking(progress: Progress, label: str) -> contextlib.AbstractContextManager[Advance]:
    return _tracking(progress, label) if progress else contextlib.nullcontext()


@contextlib.contextmanager
def _tracking(progress: Progress, label: str) -> Iterator[Advance]:
    if not callable(progress):
        from rich.console import Console
        from rich.progress import Progress as Bars

        with Bars(console=Console(stderr=True)) as bars:
            bar = bars.add_task(label, total=1)
            with tracking(lambda done: bars.update(bar, completed=done), label) as advance:
                yield advance
    else:
        done, lock = 0.0, threading.Lock()

        def add(share: float) -> None:
            nonlocal done
            with lock:
                done = min(done + share, 1.0)  # a shard that changed is read twice
                progress(done)

        yield add
        progress(1.0)
