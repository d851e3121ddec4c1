"""A request that a store holds up must not land on the array that has replaced its own."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import zarr
from numpy.testing import assert_array_equal

import shardwise
from shardwise.storage.late_writes import NOTICE
from tests.pipeline import helpers as pipeline
from tests.service.running import until
from tests.support.tuning import tune
from tests.writing.helpers import counting, create, reopen

pytestmark = pytest.mark.usefixtures("steady")
GRACE, DELAY = 0.6, 3.0
VALUES = counting((8, 8), "float32")


@pytest.fixture(autouse=True)
def _grace(server):
    tune(grace=GRACE)


def has_given_notice(server):
    return any(it.method == "PUT" and it.key.endswith(NOTICE) for it in server.probes)


@contextlib.contextmanager
def held_up(server, array, value=7):
    """A write to the last shard, whose request the server takes whole and performs much later."""

    def delay(request):
        arrived.set()
        return DELAY

    arrived = threading.Event()
    server.inject(delay, method="PUT" if value else "DELETE", key="*/c/1/1")
    with ThreadPoolExecutor(1) as pool:
        write = pool.submit(array.__setitem__, (slice(4, 8), slice(4, 8)), value)
        assert arrived.wait(30)
        yield
    assert isinstance(write.exception(), shardwise.NotFoundError | shardwise.MetadataError)
    assert has_given_notice(server)
    until(lambda: not server.in_flight, 20)
    assert not [key for key in server.objects if key.endswith(NOTICE)]


@pytest.mark.parametrize("value", [7, 0], ids=["upload", "deletion"])
def test_a_replacement_waits_for_it(server, value):
    with held_up(server, create(server.s3(), data=counting((8, 8))), value):
        new = create(server.s3(), data=VALUES, dtype="float32", overwrite=True)
    assert_array_equal(new[...], VALUES)


@pytest.mark.slow
def test_a_notice_that_is_throttled_is_sent_again(server):
    server.probe_fault = lambda _: next(refusals, None)  # it has a scratch name
    refusals = iter(())
    with held_up(server, create(server.s3())):
        refusals = iter([503])
        new = create(server.s3(), data=VALUES, dtype="float32", overwrite=True)
    assert_array_equal(new[...], VALUES)


@pytest.mark.slow
@pytest.mark.parametrize("serializer", ["auto", pipeline.Mine()], ids=["native", "left to zarr"])
@pytest.mark.parametrize("shrinks", [True, False], ids=["shrinking", "replacing"])
def test_a_write_through_the_pipeline_is_waited_for(server, serializer, shrinks):
    with zarr.config.set(pipeline.OURS):
        store, layout = pipeline.through_obstore(server.s3()), {"chunks": (4, 4), "shards": None}
        array = pipeline.create(store, **layout, serializer=serializer)
    with held_up(server, array):
        if shrinks:
            reopen(server.s3()).resize((4, 8))
        else:
            create(server.s3(), dtype="float32", overwrite=True)
    assert [*server.objects] == ["data/zarr.json"]


@pytest.mark.parametrize("value", [None, 5], ids=["read", "write"])
def test_a_call_beyond_a_shrunken_array_breaks_off_no_write_within_it(server, value):
    with zarr.config.set(pipeline.OURS):
        array = pipeline.create(pipeline.through_obstore(server.s3()), chunks=(4, 4), shards=None)
    reopen(server.s3()).resize((4, 8))

    def reach_beyond(request):
        call = (
            (array.__setitem__, slice(4, 8), value) if value else (array.__getitem__, slice(4, 8))
        )
        calls.append(pool.submit(*call))
        return 0.1

    calls = []
    server.inject(reach_beyond, method="PUT", key="*/c/*")
    with ThreadPoolExecutor(1) as pool:
        array[:4, :4] = 3
    assert "has shrunk" in str(calls[0].exception())
    assert not has_given_notice(server)


def test_a_write_that_was_stored_does_not_fail_because_answers_have_become_slow(server):
    def slow_down(request):
        server.inject(2.6, method="GET", key="*/zarr.json", times=None)
        return 0.5

    array = create(server.s3())
    server.inject(slow_down, method="PUT", key="*/c/*")
    array[:4, :4] = 3
    server.clear_faults()
    assert array[0, 0] == 3


def test_a_write_raises_if_it_saw_its_array_go_though_one_like_it_has_come(server):
    def replace(request):
        replacing.append(pool.submit(create, server.s3(), overwrite=True))
        return DELAY

    array, replacing = create(server.s3(), data=counting((8, 8))), []
    server.inject(replace, method="GET", key="*/c/1/0")
    with ThreadPoolExecutor(1) as pool, pytest.raises(shardwise.NotFoundError):
        array[4, :4] = 7
    replacing[0].result()


@pytest.mark.slow
def test_a_deletion_that_is_taken_up_again_waits_for_it(server):
    url, options = server.s3()
    root = shardwise.open_group(url, "w", storage_options=options)
    with held_up(server, create(server.s3("data/outer/a"))):
        del server.objects["data/outer/a/zarr.json"]  # as by a call that then timed out
        del root["outer"]
    assert [*server.objects] == ["data/zarr.json"]


def test_the_deletion_of_a_group_waits_for_it(server):
    url, options = server.s3()
    root = shardwise.open_group(url, "w", storage_options=options)
    with held_up(server, create(server.s3("data/outer/inner/a"))):
        del root["outer"]
    assert [*server.objects] == ["data/zarr.json"]


def test_shrinking_waits_for_it(server):
    with held_up(server, create(server.s3())):
        reopen(server.s3()).resize((4, 8))
    assert [*server.objects] == ["data/zarr.json"]


@pytest.mark.slow
def test_a_writer_leaves_no_notice_in_a_folder_that_another_tool_has_emptied(server):
    with held_up(server, create(server.s3())):
        server.objects.clear()
        until(lambda: f"data/{NOTICE}" in server.objects, 20)


@pytest.mark.parametrize("side", [4, 2048], ids=["whole", "streamed"])
def test_a_write_without_a_request_under_way_stores_no_notice(server, side):
    array = create(server.s3(), shape=(side, side), chunks=(side // 2,) * 2, shards=(side, side))
    server.objects.clear()
    server.take_log()
    with pytest.raises(shardwise.NotFoundError):
        array[...] = 1
    assert {request.method for request in server.take_log()} == {"GET"}
    assert not has_given_notice(server)


@pytest.mark.slow
def test_the_notice_of_a_killed_writer_holds_up_one_shrink_only(server):
    array = create(server.s3())
    server.objects[f"data/{NOTICE}"] = server.objects["data/zarr.json"]
    array.resize((4, 8))
    assert [*server.objects] == ["data/zarr.json"]
