"""Runs the Python examples of the README and the docs: a page at a time, in an empty folder.

Every S3 bucket is a folder of the loopback server. A block that names any other host must have
an HTML comment, such as `<!-- not run: needs a host -->`, before it, and is then only compiled.
"""

import ast
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.objects import S3
from tests.support.server import ACCESS_KEY, SECRET_KEY

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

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
