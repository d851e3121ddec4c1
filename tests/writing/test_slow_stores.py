"""A write keeps asking for its array's metadata. That must not bury a store that is slow."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal

import shardwise
from tests.writing.helpers import counting, create

pytestmark = pytest.mark.usefixtures("steady")
STALL = 2.5  # seconds, in which a write has twelve chances to ask


class Stall:
    """Holds the requests that `applies` to, from the first that `begins` the stall."""

    def __init__(self, begins, applies=lambda request: True):
        self.begins, self.applies, self.held = begins, applies, []
        self.begun, self.over = threading.Event(), threading.Event()

    async def __call__(self, request):
        if self.begins(request):
            self.begun.set()
        if self.begun.is_set() and self.applies(request) and not self.over.is_set():
            self.held.append(request)
            while not self.over.is_set():
                await asyncio.sleep(0.01)

    def questions(self):
        return sum(request.key.endswith("zarr.json") for request in self.held)


@pytest.mark.parametrize(("method", "most"), [("GET", 3), ("PUT", 7)])
def test_questions_do_not_pile_up_on_a_store_that_has_stalled(server, method, most):
    array, values = create(server.s3()), counting((2, 2))
    server.before_body = stall = Stall(lambda it: it.method == method and "/c/" in it.key)
    with ThreadPoolExecutor(1) as pool:
        try:
            write = pool.submit(array.write, (slice(2), slice(2)), values)
            assert stall.begun.wait(30)
            time.sleep(STALL)
        finally:
            stall.over.set()
        write.result()
    assert stall.questions() <= most
    assert_array_equal(array[:2, :2], values)


def test_an_upload_is_broken_off_though_earlier_questions_are_never_answered(server):
    array, is_deaf = create(server.s3()), True
    server.before_body = stall = Stall(
        lambda it: it.method == "PUT" and "/c/" in it.key, lambda it: is_deaf
    )
    with ThreadPoolExecutor(1) as pool:
        try:
            write = pool.submit(array.write, (slice(4), slice(4)), 1)
            assert stall.begun.wait(30)
            time.sleep(STALL / 2)
            del server.objects["data/zarr.json"]
            is_deaf = False
            with pytest.raises(shardwise.NotFoundError, match="no longer exists"):
                write.result(20)
        finally:
            stall.over.set()
