"""Forking and exiting, each in an interpreter of its own."""

import asyncio
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from shardwise import errors
from shardwise.store import environment
from shardwise.store.bucket.fork.forwarding import Forwarded
from tests.store.helpers import DATA, MIB, Stream, backend, fetch, until

PRELUDE = """
import asyncio, json, multiprocessing, os, sys
from shardwise.concurrency import runtime
from shardwise.store.registry import open_backend

places = json.loads(sys.argv[1])
opened = [open_backend(*place) for place in places]

async def read_all():
    async def read(store, prefix, n):
        return bytes(await (await store.read(prefix + "/k", n, n + 1)).read())
    for store, prefix in opened:
        letters = await asyncio.gather(*(read(store, prefix, n) for n in range(5)))
        assert b"".join(letters) == b"hello"

def check():
    runtime.current().block(read_all())

def fork(target):
    child = multiprocessing.get_context("fork").Process(target=target, daemon=True)
    child.start()
    child.join(40)
    assert child.exitcode == 0
"""


def run(server, script):
    """Returns only once every process that holds the script's stderr has ended, helpers too."""
    server.put("data/k", b"hello")
    places = json.dumps([server.s3(), server.gcs(), server.http()])
    warnings = ["-W", "error", "-W", "ignore:This process:DeprecationWarning"]  # on fork
    command = [sys.executable, *warnings, "-c", PRELUDE + textwrap.dedent(script), places]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def test_backends_work_in_a_daemonic_child_and_still_in_the_parent(server):
    script = """
    def child():
        check()
        runtime.current().block(opened[0][0].write("data/new", b"from the child"))
    check()
    fork(child)
    check()
    """
    run(server, script)
    assert server.get("data/new") == b"from the child"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_child_and_a_grandchild_after_other_code_used_obstore(server):
    script = """
    import obstore
    options = {**places[0][1], "client_options": {"allow_http": True}}
    obstore.head(obstore.store.from_url(places[0][0], **options), "k")
    for generation in range(2):
        if pid := os.fork():
            assert os.waitpid(pid, 0)[1] == 0
            break
        check()
    """
    run(server, script)


def test_a_script_exits_cleanly_with_requests_in_flight(server):
    server.inject(600.0, key="slow", times=None)
    script = """
    asyncio.run_coroutine_threadsafe(opened[0][0].read("slow"), runtime.current().loop)
    check()
    """
    run(server, script)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
async def test_the_helper_starts_without_numpy_or_aiohttp(server):
    store, key = backend(server.s3())
    server.put("data/k", DATA)
    store = Forwarded(store, {**environment.snapshot(), "AWS_UNUSED": "a helper of its own"})
    assert await fetch(store, key) == DATA
    loaded = Path(f"/proc/{store.helper.get().process.pid}/maps").read_text()
    assert "/obstore/" in loaded and "/numpy/" not in loaded and "/aiohttp/" not in loaded


async def test_a_provider_in_the_helper_may_use_the_public_names(server, tmp_path, monkeypatch):
    (tmp_path / "own_keys.py").write_text(
        "from shardwise import open_array\n"
        "def provide():\n"
        "    keys = {'access_key_id': 'dummy', 'secret_access_key': 'dummy', 'expires_at': None}\n"
        "    return {**keys, 'token': open_array.__name__}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("AWS_UNUSED", str(tmp_path))  # so that a new helper starts
    store, key = backend(server.s3(), credential_provider=__import__("own_keys").provide)
    server.put("data/k", DATA)
    assert await fetch(Forwarded(store), key) == DATA
    assert server.log[-1].headers["x-amz-security-token"] == "open_array"


async def test_a_dead_helper_fails_its_calls_and_is_replaced(server):
    store, key = backend(server.s3())
    server.put("data/k", DATA)
    server.inject(600.0)
    task = asyncio.create_task(Forwarded(store).read(key))
    await until(lambda: server.in_flight)
    assert await fetch(Forwarded(store), key) == DATA  # not behind the slow one
    Forwarded(store).helper.get().process.kill()
    with pytest.raises(errors.StoreError, match="has died"):
        await task
    assert await fetch(Forwarded(store), key) == DATA


async def test_forwarded_failures_and_cancellation(server):
    store, key = backend(server.s3())
    store, large = Forwarded(store), bytes(40 * MIB)
    server.put("data/k", DATA)
    server.inject("short")
    with pytest.raises(errors.TransientError):
        await fetch(store, key)
    server.inject(403)
    with pytest.raises(errors.AccessDeniedError):
        await store.write(key, Stream(large))
    task = asyncio.create_task(store.write(key, Stream(large, then="stall")))
    await until(lambda: server.uploads)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert server.uploads == {}
    unpicklable, _ = backend(server.s3(), credential_provider=lambda: None)
    with pytest.raises(errors.InvalidArgumentError, match="picklable"):
        await Forwarded(unpicklable).head(key)
