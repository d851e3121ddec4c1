import pytest

from tests.support.tuning import tune


@pytest.fixture
def streamed(monkeypatch):
    """Even tiny shards are cut into batches and streamed, as large ones are."""
    tune(batch_bytes=64, buffered_shard=64)


@pytest.fixture(params=["s3", "gcs"])
def bucket(request, server):
    return getattr(server, request.param)()
