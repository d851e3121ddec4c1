import sys
from typing import NamedTuple

import pytest

from shardwise.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def refused(self, words):
        """As every mistake must be: in one line, and with nothing else printed."""
        assert self.status and not self.out
        assert self.err.startswith("shardwise: ") and self.err.count("\n") == 1
        assert words in self.err


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["shardwise", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        return Outcome(exited.value.code or 0, *capsys.readouterr())

    return run
