import numpy as np
import pytest

import shardwise
from shardwise.concurrency import runtime
from tests.support.tuning import tune
from tests.writing.helpers import counting, create, reopen

VALUES = counting((64, 32, 32))
CHUNK = 8 * 16 * 16 * 4


@pytest.fixture(autouse=True)
def no_needless_bytes(server):
    """A thin link, so that every byte that is fetched is of an index or of a wanted chunk."""
    tune(latency=1e-4, rate=1e4)


class Bucket:
    """`VALUES` in four shards, whose chunks are eight planes deep."""

    def __init__(self, server, **layout):
        self.server, self.place = server, server.s3()
        layout = {"chunks": (8, 16, 16), "shards": (16, 32, 32), "compressors": "crc32c"} | layout
        create(self.place, shape=VALUES.shape, data=layout.pop("data", VALUES), **layout)

    def open(self, mode="r", **options):
        array = reopen(self.place, mode, **options)
        self.server.take_log()
        return array

    def stranger(self):
        """A handle that shares nothing with the others, as that of another process would."""
        url, options = self.server.gcs()
        return shardwise.open_array(url, "r+", storage_options=options)

    def methods(self):
        settle()
        return [request.method for request in self.server.take_log() if request.is_for_chunks]

    def chunks_sent(self):
        settle()
        return sum(request.sent // CHUNK for request in self.server.take_log())


def settle():
    """Wait for what is being fetched ahead."""
    runtime.current().block(runtime.current().idle())


def same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.fixture
def bucket(server):
    return Bucket(server)
