import pytest

from shardwise.aio import writer
from shardwise.plan import edit


@pytest.fixture
def streamed(monkeypatch):
    """Even tiny shards are cut into batches and streamed, as large ones are."""
    monkeypatch.setattr(edit, "BATCH_BYTES", 64)
    monkeypatch.setattr(writer, "BATCH_BYTES", 64)
    monkeypatch.setattr(writer, "BUFFERED", 64)


@pytest.fixture(params=["s3", "gcs"])
def bucket(request, server):
    return getattr(server, request.param)()
