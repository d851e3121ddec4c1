"""A real folder, with the workers' system calls put in an order that the seed picks.

A worker pauses before each call that others can see the effect of, or that sees theirs. Files are
stamped by the virtual clock, in steps as coarse as a kernel's.
"""

import asyncio
import contextlib
import contextvars
import errno
import fcntl
import functools
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

from tests.trust.medium import Medium, is_hidden, process
from tests.trust.virtual_time import on_worker, pause, unseen

PAUSING = ("access", "lstat", "mkdir", "rmdir", "scandir", "stat")
CHANGING = ("link", "mkdir", "rename", "replace", "rmdir", "unlink")
TMPFILE = getattr(os, "O_TMPFILE", None)
IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # quicker than a real disk
EPOCH, STAMP_STEP = 1_000_000_000, 0.01

_has_tmpfile = contextvars.ContextVar("has_tmpfile", default=True)


def _stop_if_dead(call):
    if call.__name__ in CHANGING and (here := process.get(None)) and here.is_killed:
        raise OSError(errno.EIO, "refused, as the process is dead")


class Disk(Medium):
    """Its guards are "links" (which fail if the name is taken) and "locks"."""

    is_local = True

    def __init__(self, dice, without):
        super().__init__(dice)
        self._without, self._stack = without, contextlib.ExitStack()
        self._share_with_tmpfile = dice.choice([0, 0.5, 0.5, 1])
        self._stalls = dice.choice([0.02, 0.1, 0.3])
        self._replace = os.replace

    def __enter__(self):
        folder = tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", IN_MEMORY))
        self._root = Path(self._stack.enter_context(folder)).resolve()
        calls = dict.fromkeys(PAUSING, self._plain) | {"open": self._open, "link": self._link}
        calls |= {"rename": self._rename, "replace": self._rename, "unlink": self._unlink}
        calls |= {"write": self._write, "writev": self._write}
        self._intercept(os, **calls)
        self._intercept(fcntl, flock=self._flock)
        self._intercept(time, time=self._now, sleep=lambda _, seconds: pause(seconds))
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _intercept(self, module, **stand_ins):
        def call(real, stand_in, *args, **options):
            if not on_worker():
                _stop_if_dead(real)
            return stand_in(real, *args, **options) if on_worker() else real(*args, **options)

        new = {n: functools.partial(call, getattr(module, n), f) for n, f in stand_ins.items()}
        self._stack.enter_context(mock.patch.multiple(module, **new))

    def connect(self):
        _has_tmpfile.set(has := self.dice.random() < self._share_with_tmpfile)
        self.seen["with O_TMPFILE" if has else "without O_TMPFILE"] += 1
        return str(self._root)

    def put(self, key, data):
        (path := self._root / key).parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        os.utime(path, (EPOCH, EPOCH))
        self.record(key, data)

    def below(self, url, path):
        return f"{url}/{path}"

    def _keys(self):
        folders = os.walk(self._root)
        return [
            f"{top}/{name}"[len(str(self._root)) + 1 :]
            for top, _, names in folders
            for name in names
        ]

    def leftovers(self):
        return [*filter(is_hidden, self._keys())]

    def _unrecorded(self):
        found = {key: (self._root / key).read_bytes() for key in self._keys() if not is_hidden(key)}
        known = {key: states[-1][1] for key, states in self.history.items() if states}
        return {key: found.get(key) for key in found | known if found.get(key) != known.get(key)}

    def held(self):
        return {"changes that the history has missed": self._unrecorded()}

    def _give_way(self):
        self.seen["system calls"] += 1
        pause((0.05 if self.dice.random() < self._stalls else 0.001) * self.dice.random())
        if seconds := process.get().stalled_for:
            pause(seconds)

    def _changed(self, name, folder):
        path = os.path.join(os.readlink(f"/proc/self/fd/{folder}") if folder else "", name)
        try:
            data = Path(path).read_bytes()
        except FileNotFoundError:
            data = None
        except IsADirectoryError:  # all in it has moved at once
            with unseen():
                tick, changes = self.tick(), self._unrecorded()
            for key, data in changes.items():
                self.history[key].append((tick, data))
            return
        if not is_hidden(key := path.removeprefix(f"{self._root}/")):
            self.record(key, data)

    def _now(self, _=None):
        return EPOCH + asyncio.get_running_loop().time()

    def _plain(self, real, *args, **options):
        self._give_way()
        _stop_if_dead(real)
        return real(*args, **options)

    def _open(self, real, path, flags, *args, **options):
        if TMPFILE and flags & TMPFILE == TMPFILE and not _has_tmpfile.get():
            raise OSError(errno.EOPNOTSUPP, "not supported")  # as on NFS
        return self._plain(real, path, flags, *args, **options)

    def _write(self, real, descriptor, data):
        if self.refuses("disk full", 0.3):
            raise OSError(errno.ENOSPC, "refused")
        written = real(descriptor, data)
        stamp = self._now() // STAMP_STEP * STAMP_STEP
        os.utime(descriptor, (stamp, stamp))
        return written

    def _link(self, real, source, name, *, dst_dir_fd=None, **options):
        try:
            self._plain(real, source, name, dst_dir_fd=dst_dir_fd, **options)
        except FileExistsError:
            self.seen["found the name taken"] += 1
            if self._without != "links":
                raise
            real(source, other := f"{name}.other", dst_dir_fd=dst_dir_fd, **options)
            self._replace(other, name, src_dir_fd=dst_dir_fd, dst_dir_fd=dst_dir_fd)
        self._changed(name, dst_dir_fd)

    def _rename(self, real, source, name, **options):
        self._plain(real, source, name, **options)
        self._changed(name, options.get("dst_dir_fd"))

    def _unlink(self, real, name, *, dir_fd=None):
        self._plain(real, name, dir_fd=dir_fd)
        self._changed(name, dir_fd)

    def _flock(self, real, descriptor, operation):
        """The kernel's own lock, but polled: really waiting would stop its holder too."""
        self._give_way()
        while self._without != "locks":
            try:
                return real(descriptor, operation | fcntl.LOCK_NB)
            except BlockingIOError:
                if operation & fcntl.LOCK_NB:
                    raise
                self.seen["found the folder locked"] += 1
                pause(0.02 * self.dice.random())
