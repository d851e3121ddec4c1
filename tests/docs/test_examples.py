"""Runs the Python examples of the README and the docs: a page at a time, in an empty folder.

Every S3 bucket is a folder of the loopback server. A block that names any other host must have
an HTML comment, such as `<!-- not run: needs a host -->`, before it, and is then only compiled.

A walk-through runs with its shell blocks too, and must print the lines of its `text` blocks.
"""

import ast
import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.service.conftest import tool
from tests.support.objects import S3
from tests.support.server import ACCESS_KEY, SECRET_KEY

ROOT = Path(__file__).parents[2]
WALKTHROUGHS = ROOT / "docs/walkthroughs.md"
PAGES = [ROOT / "README.md", *sorted({*ROOT.glob("docs/*.md")} - {WALKTHROUGHS})]
_, *SECTIONS = WALKTHROUGHS.read_text("utf-8").split("\n## ")

BLOCK = re.compile(r"(<!--[^\n]*-->\s*)?^ *```(?:python|py)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
ELSEWHERE = re.compile(r"\b(?!s3:|file:|memory:)\w+://|endpoint|profile|localhost|127\.0\.0\.1")

RUNNER = """
import ast, asyncio, json, sys

for source in json.load(sys.stdin):
    code = compile(source, sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if awaitable := eval(code, globals()):
        asyncio.run(awaitable)
"""


def examples(text, name):
    """The blocks to run, each padded to keep the page's line numbers."""
    found = []
    for block in BLOCK.finditer(text):
        source = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        compile(source, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if not block[1]:
            code = ast.unparse(ast.parse(source))  # without comments
            assert not ELSEWHERE.search(code), f"{name}: mark this block as not run:\n{block[2]}"
            found.append(source.replace("s3://", f"s3://{S3}/"))
    return found


def run(sources, name, folder, server):
    account = {
        "AWS_ENDPOINT_URL": server.address,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    }
    return subprocess.run(
        [sys.executable, "-c", RUNNER, name],
        input=json.dumps(sources),
        cwd=folder,
        env=os.environ | account,
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, server):
    if not (sources := examples(page.read_text("utf-8"), str(page))):
        pytest.skip("has no example to run")
    done = run(sources, str(page), tmp_path, server)
    assert done.returncode == 0, done.stderr


def test_a_wrong_example_is_caught(tmp_path, server):
    page = "```python\nn = 1\n```\n\n```python\nassert n == 2\n```\n"
    assert '"page", line 6' in run(examples(page, "page"), "page", tmp_path, server).stderr
    with pytest.raises(SyntaxError):
        examples("<!-- not run -->\n```python\n(\n```\n", "page")
    remote = f"```python\nprint('{server.address}')\n```\n"
    assert examples(f"<!-- not run -->\n{remote}", "page") == []
    with pytest.raises(AssertionError, match="mark this block"):
        examples(remote, "page")


def walk_through(text, folder):
    """Runs the blocks as one shell script, with a free port in place of 8000."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    script, expected = [], []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        assert "://" not in block.replace("http://127.0.0.1:8000", ""), "it must need no other host"
        if language == "text":
            expected += block.splitlines()
        elif language == "python":
            script.append(f"python -c {shlex.quote(block)}")
        else:
            script.append(block.replace("127.0.0.1:8000", f"127.0.0.1:{port}"))
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    settings = {"PATH": path, "SHARDWISE_HOST": "127.0.0.1", "SHARDWISE_PORT": port}
    # A file, since a server that a failed script leaves behind would hold a pipe open.
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        shell = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", "\n".join(script)],
            cwd=folder,
            env=os.environ | settings,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            shell.wait(120)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        output.seek(0)
        printed = output.read()
    assert shell.returncode == 0, printed
    assert [line for line in printed.splitlines() if line in expected] == expected, printed


@pytest.mark.parametrize("text", SECTIONS, ids=lambda text: text.partition("\n")[0])
def test_walkthroughs_run(text, tmp_path):
    if "curl" in text:
        tool("curl")
    walk_through(text, tmp_path)


@pytest.mark.parametrize("commands", ["echo 2", "false; echo 1"])
def test_a_wrong_walkthrough_is_caught(commands, tmp_path):
    with pytest.raises(AssertionError):
        walk_through(f"```sh\n{commands}\n```\n\n```text\n1\n```\n", tmp_path)
