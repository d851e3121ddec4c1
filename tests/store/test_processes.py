"""Forking and exiting, each in an interpreter of its own."""

import asyncio
import json
import os
import subprocess
import sys
import textwrap

import pytest

from shardwise import errors
from shardwise.store.bucket import extension
from tests.store.helpers import DATA, MIB, Stream, backend, fetch, until
from tests.support.objects import Answer, error

PRELUDE = """
import asyncio, json, multiprocessing, os, signal, sys, threading
from shardwise.concurrency import runtime
from shardwise.store.bucket import extension
from shardwise.store.registry import open_backend

os.register_at_fork(after_in_child=lambda: signal.alarm(30))  # ends a child that hangs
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

def begin(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, runtime.current().loop)
"""

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def run(server, script):
    """Returns only once every process that holds the script's stderr has ended."""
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


@linux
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
    begin(opened[0][0].read("slow"))
    check()
    """
    run(server, script)


@linux
@pytest.mark.parametrize("in_a_handler", [False, True])
def test_a_timer_that_is_due_after_python_has_ended_does_no_harm(in_a_handler):
    script = f"""if True:
    import asyncio, atexit, ctypes

    async def set_timer():
        asyncio.get_running_loop().call_later(0.4, int)

    def wait():
        runtime.current().block(set_timer())

    if {in_a_handler}:
        atexit.register(wait)  # before the import, so that it runs after our handler
    from shardwise.concurrency import runtime
    wait()
    libc = ctypes.CDLL(None)  # as a large library, which is slow to unload
    libc["__cxa_atexit"](libc.usleep, ctypes.c_void_p(600_000), None)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@linux
@pytest.mark.parametrize("memfd", [True, False])
def test_each_generation_loads_one_copy_and_leaves_no_trace(server, tmp_path, monkeypatch, memfd):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = f"""
    import ctypes, obstore, psutil
    if not {memfd}:
        ctypes.CDLL = lambda *_, **__: None

    def modules():
        return [item for item in sorted(sys.modules.items()) if "obstore" in item[0]]

    check()
    before = modules(), dict(vars(obstore))
    for generation in range(1, 4):
        if pid := os.fork():
            assert os.waitpid(pid, 0)[1] == 0
            break
        check()
        assert (modules(), vars(obstore)) == before
        assert not psutil.Process().children()
        held = [os.path.realpath(f"/proc/self/fd/{{n}}") for n in os.listdir("/proc/self/fd")]
        assert not [path for path in held if "obstore" in path]
        with open("/proc/self/maps") as maps:
            lines = [line for line in maps if "obstore" in line and "deleted" in line]
        assert len({{line.split()[4] for line in lines}}) == generation
        assert {{"memfd" in line for line in lines}} == {{{memfd}}}
    check()
    """
    run(server, script)
    assert not [*tmp_path.iterdir()]


def test_a_copy_is_not_mistaken_for_an_earlier_one():
    """Two that are loaded in a row come from a descriptor of the same number."""
    first, second = (extension._load_copy("tests") for _ in range(2))
    assert first.store.S3Store is not second.store.S3Store


def test_a_child_needs_no_copy_unless_the_parent_has_made_a_request(server):
    script = """
    import obstore
    def child():
        check()
        assert extension.obstore is obstore
    fork(child)
    """
    run(server, script)


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))", "File too large"),
        ("extension._FILE = json.__file__", "(?i)ELF|mach-o"),  # refused by dlopen, as with noexec
    ],
    ids=["unwritable", "unloadable"],
)
def test_a_copy_that_cannot_be_loaded_is_explained(server, tmp_path, monkeypatch, obstacle, cause):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = f"""
    import re, resource
    from shardwise import StoreError
    limits, file = resource.getrlimit(resource.RLIMIT_FSIZE), extension._FILE
    def child():
        {obstacle}
        for attempt in range(2):
            try:
                check()
                assert False
            except StoreError as error:
                assert type(error) is StoreError  # so it is not retried
                assert re.search({cause!r}, str(error)) and "spawn or forkserver" in str(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        extension._FILE = file
        check()
    check()
    fork(child)
    """
    run(server, script)
    assert not [*tmp_path.iterdir()]


def test_a_fork_while_a_copy_is_being_loaded(server):
    script = """
    import obstore
    from importlib.machinery import ExtensionFileLoader
    loading, forking = threading.Event(), threading.Event()
    execute = ExtensionFileLoader.exec_module
    os.register_at_fork(before=forking.set)

    def pausing(loader, module):
        execute(loader, module)
        if "obstore" in loader.name:
            loading.set()
            forking.wait()

    def grandchild():
        assert sys.modules["obstore.exceptions"] is obstore.exceptions
        check()

    check()
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
    else:
        forking.clear()
        ExtensionFileLoader.exec_module = pausing
        reading = begin(read_all())
        loading.wait()
        fork(grandchild)
        reading.result()
    """
    run(server, script)


def test_a_child_that_drops_what_it_inherited_leaves_the_parents_requests_alone(server):
    server.put("data/large", bytes(40 * MIB))
    server.inject(600.0, key="slow", times=None)
    script = """
    import gc, psutil
    def connections():
        return {each.laddr for each in psutil.Process().net_connections()}

    check()
    held = [runtime.current().block(store.read("data/large")) for store, _ in opened[:2]]
    held.append(begin(opened[0][0].read("slow")))
    check()
    before = connections()
    if not (pid := os.fork()):
        check()
        begin(opened[0][0].read("slow"))
        held.clear()
        opened.clear()
        gc.collect()
        sys.exit()  # with finalization, which multiprocessing skips
    assert os.waitpid(pid, 0)[1] == 0
    for reply in held[:2]:
        assert len(runtime.current().block(reply.read())) == 40 << 20
    check()
    assert before <= connections() and not held[2].done()
    """
    run(server, script)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_provider_that_does_not_pickle_is_called_in_the_child(server, kind):
    script = f"""
    def provider():
        {kind} provide():
            keys = dict(access_key_id="dummy", secret_access_key="dummy", expires_at=None)
            return dict(keys, token=multiprocessing.current_process().name)
        return provide
    url, options = places[0]
    options = dict(endpoint=options["endpoint"], credential_provider=provider())
    opened[:] = [open_backend(url, options)]
    check()
    fork(check)
    """
    run(server, script)
    tokens = [request.headers["x-amz-security-token"] for request in server.log]
    assert tokens == 5 * ["MainProcess"] + 5 * ["ForkProcess-1"]


@pytest.mark.parametrize("library", ["boto3", "google.auth"])
def test_a_child_logs_in_although_the_parent_was_just_doing_so(
    server, tmp_path, monkeypatch, library
):
    pytest.importorskip(library)
    (tmp_path / "keys").write_text("[default]\naws_access_key_id=found\naws_secret_access_key=s")
    login = {"type": "external_account", "audience": "tests", "subject_token_type": "jwt"}
    login["token_url"] = f"{server.address}/web/exchange"
    login["credential_source"] = {"file": str(tmp_path / "keys")}
    (tmp_path / "login.json").write_text(json.dumps(login))
    token = json.dumps({"access_token": "found", "expires_in": 3600}).encode()
    server.inject(Answer(200, {}, token), key="exchange", times=None)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login.json"))
    monkeypatch.setenv("https_proxy", os.environ["AWS_METADATA_ENDPOINT"])  # a closed port
    script = f"""
    importing, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)

    def pause(event, arguments):
        if event == "import" and arguments[0].startswith("{library}."):
            if "{library}" in sys.modules:
                importing.set()
                forking.wait()

    sys.addaudithook(pause)
    url = places[{int(library != "boto3")}][0]
    opened[:] = [open_backend(url, dict(endpoint="{server.address}"))]
    reading = begin(read_all())
    importing.wait()
    fork(check)
    reading.result()
    """
    run(server, script)
    reads = [request for request in server.log if request.key == "data/k"]
    assert ["found" in request.signature for request in reads] == 10 * [True]


async def test_failures_and_cancellation(server, either_obstore):
    store, key = backend(server.s3())
    large = bytes(40 * MIB)
    server.put("data/k", DATA)
    server.inject("short", times=2)
    with pytest.raises(errors.TransientError):
        await fetch(store, key)
    with pytest.raises(errors.TransientError):
        [piece async for piece in (await store.read(key)).stream()]
    server.inject(error(403, "InvalidAccessKeyId"), times=2)
    with pytest.raises(errors.AccessDeniedError, match="credentials were refused"):
        await store.head(key)
    server.inject(403)
    with pytest.raises(errors.AccessDeniedError):
        await store.write(key, Stream(large))
    task = asyncio.create_task(store.write(key, Stream(large, then="stall")))
    await until(lambda: server.uploads)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert server.uploads == {}
