"""What an array has stored, and what must not pass for nothing."""

import shutil

import pytest

import shardwise
from shardwise.concurrency import runtime
from shardwise.engine.inventory import inventory
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes.finding import find
from shardwise.storage.opening import resolve
from tests.conversion.helpers import counting, v2_array


def taking(url, options=None):
    """Reads the metadata now, and takes the inventory when called."""
    store, block = resolve(url, options), runtime.current().block
    metadata = ArrayMetadata(block(find(store)).document)
    return lambda: block(inventory(store, metadata))


def test_objects_sizes_and_other_keys(src, server):
    shardwise.create_array(src, shape=(4, 4), dtype="u1", chunks=2, shards=None)[2:, :2] = 1
    for key in ("c/1/7", "notes.txt", "c/1/1.shardwise-partial"):
        (src / key).write_bytes(b"x")
    server.load(src, "data")
    for found in (taking(src)(), taking(*server.s3())()):
        assert found.certain and found.positions.tolist() == [[1, 0]]
        assert found.sizes.tolist() == [(src / "c/1/0").stat().st_size]
        assert sorted(found.other_keys) == ["c/1/7", "notes.txt"]


@pytest.mark.parametrize("key", ["", "c", "c/1", "c/1/1"])
@pytest.mark.parametrize("fault", ["broken link", "wrong kind"])
def test_it_raises_where_a_read_does(src, key, fault):
    array = shardwise.create_array(src, data=counting((4, 4)), chunks=1, shards=2)
    take, path = taking(src), src / key
    was_file = path.is_file()
    path.unlink() if was_file else shutil.rmtree(path)
    if fault == "broken link":
        path.symlink_to(src.with_name("unmounted"))
    else:
        path.mkdir() if was_file else path.write_bytes(b"x")
    for call in (lambda: array[...], take):
        with pytest.raises(shardwise.StoreError):
            call()


def test_a_folder_that_has_gone(src):
    shardwise.create_array(src, data=counting((4,)))
    take = taking(src)
    shutil.rmtree(src)
    with pytest.raises(shardwise.StoreError, match="gone"):
        take()


@pytest.mark.parametrize("separator", "./")
def test_an_undeclared_separator_is_found_from_a_lone_chunk(src, server, separator):
    values = counting((8, 8))
    values[:6] = values[:, :6] = 0
    v2_array(src, values, (2, 2), chunk_key_encoding={"name": "v2", "separator": separator})
    header = src / ".zarray"
    header.write_text(header.read_text().replace("dimension_separator", "unknown"))
    server.load(src, "data")
    for place in ([src], server.s3(), server.http()):
        found = taking(*place)()
        assert found.metadata.key((3, 3)) == f"3{separator}3"
        assert [3, 3] in found.positions.tolist()
