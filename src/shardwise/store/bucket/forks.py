"""Whether obstore or icechunk had threads when this process was forked. See `extension`."""

import contextlib
import glob
import os
import sys
import threading
from pathlib import Path
from types import ModuleType

no_fork = threading.RLock()
"""A fork waits for whoever holds this, so that no child inherits their work half done."""

has_threads = False  # in this process, or in one that it was forked from
needs_copy = inherits_icechunk = False
icechunk: ModuleType | None = None  # the one that this process uses


def _before_fork() -> None:
    global has_threads
    no_fork.acquire()
    # Other code in this process may have used obstore too.
    for file in [] if has_threads else glob.glob("/proc/self/task/*/comm"):
        with contextlib.suppress(OSError):
            has_threads |= Path(file).read_bytes().startswith(b"tokio-")


def _in_child() -> None:
    global needs_copy, inherits_icechunk, icechunk
    needs_copy, inherits_icechunk, icechunk = has_threads, "icechunk" in sys.modules, None
    no_fork.release()


os.register_at_fork(before=_before_fork, after_in_parent=no_fork.release, after_in_child=_in_child)
