"""How many cores this process can keep busy."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """A container sees all of its host's cores, and is paused when it has used its quota."""
    seen = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([seen, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """In cores, of our control group and those above it. "max" and -1 stand for none."""
    groups, ours = root / "sys/fs/cgroup", Path()
    with contextlib.suppress(OSError):
        ours = Path((root / "proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
    settings = [[groups / group / "cpu.max"] for group in (ours, *ours.parents)]
    settings.append([groups / f"cpu/cpu.cfs_{name}_us" for name in ("quota", "period")])  # v1
    for files in settings:
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(map(Path.read_text, files)).split())
            if quota > 0:
                yield quota / period
