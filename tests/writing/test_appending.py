"""Appends and resizes beside other writers, and when they fail."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import shardwise
from shardwise.errors import MetadataError, NotFoundError, StoreError
from tests.writing.helpers import create, reopen, with_tensorstore


def line(place, length=5, **arguments):
    layout = {"shape": length, "chunks": 2, "shards": 4, "data": 1} | arguments
    return create(place, **layout)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("kind", ["disk", "s3", "gcs"])
def test_every_append_lands_where_it_says(tmp_path, server, kind, shared):
    place = tmp_path if kind == "disk" else getattr(server, kind)()
    array = line(place, 0, data=None)

    def add(number):
        return (array if shared else reopen(place)).append([number, number])[0]

    with ThreadPoolExecutor(6) as pool:
        ends = [*pool.map(add, range(1, 19))]
    values = reopen(place)[...].tolist()
    assert len(values) == 36
    assert [values[end - 2 : end] for end in ends] == [[n, n] for n in range(1, 19)]


@pytest.mark.parametrize("fault", ["lost", "reset"])
def test_an_append_whose_reply_is_lost_lands_once_beside_another_of_its_length(server, fault):
    one, two = line(server.s3()), reopen(server.s3())
    other = threading.Thread(target=two.append, args=([3],))
    server.inject(fault, method="PUT", key="data/zarr.json")
    server.inject(lambda _: other.start() or 1.0, method="PUT", key="data/zarr.json")
    one.append([2])
    other.join()
    assert reopen(server.s3())[5:].tolist() == [2, 3]


def test_other_libraries_read_and_change_what_was_appended_to(tmp_path):
    array = line(tmp_path, dtype="u1")
    for number in range(20):
        array.append([number])
    assert (tmp_path / "zarr.json").stat().st_size < 2000
    assert with_tensorstore(tmp_path).tolist() == [1] * 5 + [*range(20)]
    zarr.open_array(tmp_path).attrs["by"] = "zarr"  # which spells the codecs in its own way
    array.append([7])
    assert zarr.open_array(tmp_path)[-2:].tolist() == [19, 7]


@pytest.mark.parametrize("value", [5, 0])
@pytest.mark.parametrize("old", [1, None])
@pytest.mark.parametrize("shards", [4, None])
@pytest.mark.usefixtures("steady")
def test_an_append_survives_a_write_to_the_edge_that_is_under_way(server, shards, old, value):
    stale = line(server.s3(), data=old, shards=shards)
    other = reopen(server.s3(), subchunk_write_order="unordered")  # as if in another process
    appending = threading.Thread(target=other.append, args=([9, 9],))
    edge = "data/c/1" if shards else "data/c/2"
    server.inject(lambda _: appending.start() or 0.5, key=edge)
    stale[...] = value
    appending.join()
    assert reopen(server.s3())[...].tolist() == [value] * 5 + [9, 9]


def test_an_append_survives_the_upload_of_a_large_edge(server, streamed):
    stale = line(server.s3(), 100, shards=64)
    other = reopen(server.s3(), subchunk_write_order="unordered")
    appending = threading.Thread(target=other.append, args=([9],))
    server.inject(lambda _: appending.start() or 0.5, method="PUT", key="data/c/1")
    stale[64:] = 5
    appending.join()
    assert reopen(server.s3())[63:].tolist() == [1, *[5] * 36, 9]


@pytest.mark.parametrize("refused", ["data/zarr.json", "data/a/c/2", "data/a/c/*"])
@pytest.mark.parametrize("change", ["append", "grow", "shrink", "attrs", "create", "overwrite"])
def test_a_change_that_cannot_be_finished_leaves_no_half(server, refused, change):
    url, options = server.s3()
    root = shardwise.create_group(url, storage_options=options)
    array = root.create_array("a", data=np.ones(5, "u1"), chunks=2, shards=4)
    shardwise.consolidate_metadata(url, storage_options=options)
    server.inject(403, method="PUT", key=refused, times=None)
    with pytest.raises(PermissionError):
        if change == "append" or "/c/" in refused:
            array.append([2] * 7)
        elif change == "attrs":
            array.attrs["x"] = 1
        elif change in ("create", "overwrite"):
            root.create_array("ab"[change == "create"], shape=1, dtype="u1", overwrite=True)
        else:
            array.resize(9 if change == "grow" else 1)
    server.clear_faults()
    for consolidated in (True, False):
        group = shardwise.open_group(url, storage_options=options, use_consolidated=consolidated)
        assert (group.keys(), group["a"].attrs, group["a"][...].tolist()) == (["a"], {}, [1] * 5)
    array.resize(12)
    assert array[5:].tolist() == [0] * 7


def test_a_resize_does_not_erase_what_its_handle_has_never_seen(writable):
    one, two = line(writable), reopen(writable)
    two.append([9] * 4)
    for length in 6, 2:
        with pytest.raises(MetadataError, match=r"has grown to \(9,\).*refresh"):
            one.resize(length)
    one.resize(10)
    assert one[5:].tolist() == [9, 9, 9, 9, 0]


CHANGES = {
    "append": lambda array: array.append([7]),
    "resize": lambda array: array.resize(3),
    "attrs": lambda array: array.attrs.update(a=1),
    "edge": lambda array: array.write(slice(4, 5), 7),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize(
    "new", [{"dtype": "f4"}, {"shards": 8}, {"compressors": "gzip"}, {"fill_value": 3}], ids=str
)
def test_an_old_handle_is_refused_wherever_it_reads_the_metadata(tmp_path, change, new):
    old = line(tmp_path)
    line(tmp_path, data=2, overwrite=True, **new)
    with pytest.raises(MetadataError, match=r"was replaced.*refresh"):
        change(old)
    old.refresh()
    assert (old[...].tolist(), old.attrs) == ([2] * 5, {})
    change(old)


def test_an_old_handle_does_not_write_its_edge_past_a_shrink(tmp_path):
    old = line(tmp_path)
    reopen(tmp_path).resize(2)
    with pytest.raises(MetadataError, match="has shrunk"):
        old[4:] = 7
    old.resize(5)
    assert old[...].tolist() == [1, 1, 0, 0, 0]


def test_refresh_sees_what_others_did(writable):
    array = line(writable)
    (other := reopen(writable)).append([2])
    other.attrs["a"] = 1
    assert array.shape == (5,)
    array.refresh()
    assert (array[4:].tolist(), array.attrs) == ([1, 2], {"a": 1})
    shardwise.create_group(writable[0], storage_options=writable[1], overwrite=True)
    with pytest.raises(NotFoundError):
        array.refresh()


def test_nothing_is_erased_where_nothing_can_be_written(server):
    line(server.s3())
    server.inject(403, method="PUT", times=None)
    for erase in (lambda: line(server.s3(), overwrite=True), lambda: reopen(server.s3()).resize(0)):
        with pytest.raises(StoreError):
            erase()
        assert reopen(server.s3())[...].tolist() == [1] * 5


@pytest.mark.parametrize("status", [400, 412, 501])
def test_overwriting_works_however_a_store_refuses_conditions(server, status):
    line(server.gcs())  # the same objects, of which the S3 client has learned nothing
    server.probe_fault = refuse = lambda request: request.if_absent and status
    server.inject(refuse, method="PUT", times=None)
    assert line(server.s3(), 4, data=2, overwrite=True)[...].tolist() == [2] * 4


@pytest.mark.parametrize("single_writer", [False, True])
def test_an_edge_is_written_where_every_condition_is_answered_412(server, single_writer):
    server.probe_fault = refuse = lambda request: (request.if_absent or request.if_version) and 412
    server.inject(refuse, method="PUT", times=None)
    assert line(server.s3(), 5, data=2, single_writer=single_writer)[...].tolist() == [2] * 5


def test_a_single_writer_still_uses_the_conditions_that_the_store_has(server):
    line(server.s3())
    array = reopen(server.s3(), single_writer=True)
    appending = threading.Thread(target=array.append, args=([9, 9],))
    server.inject(lambda _: appending.start() or 0.5, method="PUT", key="data/c/1")
    array[...] = 2
    appending.join()
    assert array[...].tolist() == [2] * 5 + [9, 9]
