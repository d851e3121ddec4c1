"""What a command prints: its lines, its log and its progress bar."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

import click

LOG_LEVELS = {
    "OFF": logging.CRITICAL + 1,
    "ERROR": logging.ERROR,
    "WARN": logging.WARNING,
    "INFO": logging.INFO,
    **dict.fromkeys(("DEBUG", "TRACE", "ALL"), logging.DEBUG),
}


def printable(line: str) -> str:
    """Stored names must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        # A progress bar swaps sys.stderr.
        click.echo(label + printable(record.getMessage()), sys.stderr)


@contextlib.contextmanager
def logging_at(level: str) -> Iterator[logging.Logger]:
    log, handler = logging.getLogger("shardwise"), _Lines()
    before = log.level
    log.setLevel(LOG_LEVELS[level])
    log.addHandler(handler)
    try:
        yield log
    finally:
        log.removeHandler(handler)
        log.setLevel(before)


@contextlib.contextmanager
def byte_bar(wanted: bool = True) -> Iterator[Callable[[float, float], object]]:
    """A bar on a terminal. It takes the bytes that were just done, and the total."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
    ) as bars:
        bar = bars.add_task("", total=None)
        yield lambda done, total: bars.update(bar, advance=done, total=total)
