"""Timing a command.

Its caller should import nothing large, since a child's peak memory starts from its parent's.
"""

import os
import subprocess
import sys
import time

from benchmarks.conversion import programs

PROGRAM = [sys.executable, programs.__file__]


def measure(command: list) -> tuple[float, float]:
    """Seconds, and peak resident MiB."""
    began = time.perf_counter()
    process = subprocess.Popen(command)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"failed: {command}")
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
