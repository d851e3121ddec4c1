"""zarr-python writes with the shape that it opened, while shardwise appends to the same array."""

import json

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import shardwise
from tests.pipeline.helpers import Mine, create, lenient, read_by_stock, through_obstore
from tests.writing.helpers import counting


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"shards": None},
        {"shards": None, "zarr_format": 2},
        {"serializer": Mine()},
        {"shards": None, "serializer": Mine()},
    ],
)
@pytest.mark.parametrize("where", ["disk", "bucket"])
def test_a_write_up_to_the_old_edge_keeps_what_was_appended(tmp_path, server, where, layout):
    url, options = place = (tmp_path, None) if where == "disk" else server.s3()
    with lenient():
        theirs = create(through_obstore(place) if options else url, shape=(5, 7), **layout)
    values = counting((8, 7))
    with shardwise.open_array(url, mode="r+", storage_options=options).appender() as appender:
        appender.append(values[5:6])
        appender.flush()
        appender.append(values[6:])
        with lenient(strict="serializer" not in layout):
            theirs[...] = values[:5]
    assert_array_equal(read_by_stock(theirs.store), values)


@pytest.mark.parametrize("single_writer", [False, True])
@pytest.mark.parametrize("layout", [{}, {"serializer": Mine()}])
@pytest.mark.parametrize("where", ["disk", "memory"])
def test_so_it_does_after_zarrs_own_append(tmp_path, where, layout, single_writer):
    store = tmp_path if where == "disk" else zarr.storage.MemoryStore()
    with lenient(single_writer=single_writer):
        array = create(store, shape=(5,), chunks=(4,), shards=None, **layout)
        array[...] = 1
        zarr.open_array(store).append(np.array([7, 8]))
        array[...] = 2
    assert read_by_stock(store).tolist() == [2, 2, 2, 2, 2, 7, 8]


def test_but_what_a_shrink_left_beyond_the_edge_goes(tmp_path):
    with lenient():
        array = create(tmp_path, shape=(4,), chunks=(4,), shards=None, serializer=Mine())
        array[...] = 1
        array.resize(3)
        array[...] = 2
        array.resize(4)
    assert read_by_stock(tmp_path).tolist() == [2, 2, 2, 0]


@pytest.mark.parametrize(
    ("dtype", "values", "fields"),
    [
        ("f4", [1, 2, 3, 4], {"compressor": {"id": "pcodec"}}),
        (str, ["a", "b", "c", "d"], {"fill_value": 0}),  # as zarr-python 2 leaves it
    ],
)
def test_also_where_zarr_reads_the_metadata_in_its_own_way(tmp_path, dtype, values, fields):
    zarr.create_array(tmp_path, shape=3, dtype=dtype, chunks=(2,), zarr_format=2)
    file = tmp_path / ".zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    theirs = zarr.open_array(tmp_path)
    shardwise.open_array(tmp_path, mode="r+").append(values[3:])
    theirs[...] = values[:3]
    assert read_by_stock(tmp_path).tolist() == values
