"""How many cores this process can keep busy."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """A container sees all of its host's cores, and is paused when it has used its quota."""
    seen = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([seen, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """In cores, of our control group and those above it. "max" and -1 stand for none."""
    groups, listed = root / "sys/fs/cgroup", ""
    with contextlib.suppress(OSError):
        listed = (root / "proc/self/cgroup").read_text()

    def ours_and_above(controllers: str) -> list[Path]:
        found = re.search(rf"^\d+:{controllers}:/(?P<path>.*)", listed, re.MULTILINE)
        return [ours := Path(found["path"] if found else ""), *ours.parents]

    settings = [[groups / group / "cpu.max"] for group in ours_and_above("")]
    settings += [  # version 1
        [groups / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for group in ours_and_above(r"(\w+,)*cpu(,\w+)*")
    ]
    for files in settings:
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(map(Path.read_text, files)).split())
            if quota > 0:
                yield quota / period
