import pytest

from shardwise.engine.writing import object_writer
from shardwise.plan import edit
from shardwise.source import local


@pytest.fixture
def streamed(monkeypatch):
    """Even tiny shards are cut into batches and streamed, as large ones are."""
    monkeypatch.setattr(edit, "BATCH_BYTES", 64)
    monkeypatch.setattr(local, "BATCH_BYTES", 64)
    monkeypatch.setattr(object_writer, "BUFFERED", 64)


@pytest.fixture(params=["s3", "gcs"])
def bucket(request, server):
    return getattr(server, request.param)()
