import functools
import inspect

import pytest

from shardwise.concurrency import runtime
from shardwise.store.bucket import extension
from tests.support.server import Server


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector, name, obj):
    """Async tests here run on the runtime's loop, where backends are always called."""
    if not (name.startswith("test_") and inspect.iscoroutinefunction(obj)):
        return None

    @functools.wraps(obj)
    def blocking(**fixtures):
        runtime.current().block(obj(**fixtures))

    setattr(collector.obj, name, blocking)
    return collector.ihook.pytest_pycollect_makeitem(collector=collector, name=name, obj=blocking)


@pytest.fixture(scope="session")
def copy_of_obstore():
    return extension._load_copy("tests")


@pytest.fixture(params=["original", "copy"])
def either_obstore(request, monkeypatch):
    """Runs a test again on a copy of obstore, as a forked child has."""
    if request.param == "copy":
        monkeypatch.setattr(extension, "obstore", request.getfixturevalue("copy_of_obstore"))


@pytest.fixture
def other():
    """A second server."""
    server = Server()
    yield server
    server.close()
