import pytest

from shardwise.traffic.lean import tls
from tests.support.server import Server


@pytest.fixture
def other():
    """A second server."""
    yield (server := Server())
    server.close()


@pytest.fixture
def cheap_handshakes(monkeypatch):
    """Whatever OpenSSL this Python has, the first request may open a lean connection."""
    monkeypatch.setattr(tls, "_IS_SLOW", False)
