"""JSON lines on standard output. A thread writes them, so a full pipe never stops the service."""

import collections
import contextlib
import json
import os
import select
import threading
import time
from datetime import UTC, datetime

MOST_WAITING = 20_000  # lines; past it the oldest are dropped


class Log:
    def __init__(self) -> None:
        self._waiting = collections.deque[tuple[float, dict[str, object]]](maxlen=MOST_WAITING)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shardwise-log", daemon=True)
        self._thread.start()

    def write(self, **fields: object) -> None:
        self._waiting.append((time.time(), fields))

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1)

    def _run(self) -> None:
        while not self._closed.wait(0.1):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        lines = b""
        while self._waiting:
            line = _line(*self._waiting.popleft())
            if len(lines) + len(line) > select.PIPE_BUF:  # up to here, workers cannot interleave
                _emit(lines)
                lines = b""
            lines += line
        _emit(lines)


def write_now(**fields: object) -> None:
    """Writes a line without a thread, for a process that will fork."""
    _emit(_line(time.time(), fields))


def _line(moment: float, fields: dict[str, object]) -> bytes:
    stamp = datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": stamp} | fields).encode() + b"\n"


def _emit(lines: bytes) -> None:
    with contextlib.suppress(OSError):
        while lines:
            lines = lines[os.write(1, lines) :]
