import os
import re
import subprocess
import sys

import pytest

import shardwise
from shardwise.tools import demo


def test_the_demo_runs_anywhere_even_behind_a_proxy_and_leaves_nothing(tmp_path, server):
    settings = os.environ | {"TMPDIR": str(tmp_path), "http_proxy": server.address}
    command = [sys.executable, "-m", "shardwise", "demo"]
    done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    plane, one_by_one, together = map(int, re.findall(r"(\d+) +[\d.]+ .iB +\d+ ms", done.stdout))
    # How far requests are merged depends on how fast the link seemed.
    assert plane >= 4 and one_by_one >= demo.PATCHES and together >= 8
    assert not [*tmp_path.iterdir()] and not server.log


async def test_the_demo_notices_wrong_values(monkeypatch):
    read_many = shardwise.aio.Array.read_many

    async def off_by_one(array, selections):
        return [values + 1 for values in await read_many(array, selections)]

    monkeypatch.setattr(shardwise.aio.Array, "read_many", off_by_one)
    with pytest.raises(shardwise.CorruptDataError, match="differs"):
        await demo.run()
