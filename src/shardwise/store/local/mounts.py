"""File systems that several machines share, but whose locks on folders hold on one machine only."""

import contextlib
import functools
import os
from pathlib import Path

MOUNTS = Path("/proc/self/mountinfo")
_LOCKS_ARE_LOCAL = {"beegfs", "cifs", "gpfs", "nfs", "nfs4", "smb3"}


@functools.cache
def with_local_locks(device: int) -> str | None:
    """The kind of file system on a device, if it is such a one."""
    number = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError):
        for line in MOUNTS.read_text(errors="replace").splitlines():
            mount, _, system = line.partition(" - ")
            if mount.split()[2] == number:
                kind, *_, options = system.split()
                is_local = kind in _LOCKS_ARE_LOCAL or "localflock" in options.split(",")
                return kind if is_local else None
    return None
