"""Measuring what Python and NumPy allocate."""

import contextlib
import tracemalloc


@contextlib.contextmanager
def traced():
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def peak_so_far():
    return tracemalloc.get_traced_memory()[1]
