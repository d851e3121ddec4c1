"""Assignment, batches and resizing, where the property tests do not reach."""

import errno
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shardwise import ShardwiseError
from shardwise.handles import batch
from tests.support.memory import peak_so_far, traced
from tests.writing.helpers import counting, create, files, reopen, traffic, with_tensorstore

BAD_INDEXES = [
    8,
    -9,
    (0, 8),
    (0, 0, 0),
    (..., ...),
    1.0,
    "a",
    [0.5],
    [0, 8],
    [-9],
    2**70,
    [2**70],
    np.array([2**63], "u8"),
    [[0], [1, 2]],
    ([0, 1], [0, 1, 2]),
    np.ones(7, bool),
    np.ones((8, 7), bool),
    np.ones((8, 8, 1), bool),
    np.array([], float),
    np.s_[::0],
    np.s_[1.5:],
    np.s_["a":],
    {0},
    [slice(None)],
    ([], 8),
]


@pytest.mark.parametrize("index", BAD_INDEXES, ids=lambda index: " ".join(repr(index).split())[:30])
def test_a_bad_index_raises_what_numpy_raises(tmp_path, index):
    array = create(tmp_path)
    with pytest.raises((IndexError, ValueError, TypeError)) as theirs:
        np.zeros((8, 8))[index] = 1
    for attempt in lambda: array[index], lambda: array.write(index, 1):
        with pytest.raises(theirs.type) as ours:
            attempt()
        assert ours.type is theirs.type
    assert [*files(tmp_path)] == ["zarr.json"]


@pytest.mark.parametrize(
    "values", [np.ones(7), np.ones((2, 8, 8)), [], "a", None, 2**40, [1] * 7 + ["a"], float("nan")]
)
def test_a_bad_value_is_refused_before_anything_is_written(tmp_path, values):
    array = create(tmp_path)
    with pytest.raises(ValueError, match=str(tmp_path)) as refusal:
        array[...] = values
    assert isinstance(refusal.value, ShardwiseError)
    with array.batch(), pytest.raises(ValueError):
        array[...] = values
    assert [*files(tmp_path)] == ["zarr.json"]


@pytest.mark.parametrize(
    "values",
    [
        True,
        2.9,
        "12",
        range(8),
        [[n] for n in range(8)],
        counting((1, 1, 8)),
        counting((8, 8), ">i4"),
        counting((8, 8), "f8") / -3,
        counting((8, 8), "i8") << 28,
        counting((16, 16))[::-2, ::2].T,
        counting((8, 8)).astype(object),
        np.ma.masked_equal(counting((8, 8)), -3),
    ],
    ids=range(12),
)
def test_values_convert_and_broadcast_as_in_numpy(tmp_path, values):
    array, model = create(tmp_path), np.zeros((8, 8), "int32")
    array[...] = model[...] = values
    assert_array_equal(array[...], model)
    with array.batch():
        array[::-1] = model[::-1] = values
    assert_array_equal(array[...], model)


def test_points_and_another_stored_array(tmp_path):
    array, model = create(tmp_path / "a"), counting((8, 8))
    array[...] = create(tmp_path / "b", data=model)
    array.vindex[[7, 0, 7], [1, 5, 1]] = model[[7, 0, 7], [1, 5, 1]] = [-1, -2, -3]
    array.vindex[model % 5 == 0] = model[model % 5 == 0] = 0
    array[1:3] += 100
    model[1:3] += 100
    assert_array_equal(array[...], model)


def test_progress_rises_to_one(writable):
    shares = []
    create(writable).write(np.s_[1:], 1, progress=shares.append)
    assert shares == [0.25, 0.5, 0.75, 1, 1]


def test_a_batch_copies_values_and_indexes(tmp_path):
    array, row, columns = create(tmp_path), np.zeros(3, "int32"), np.array([0, 1, 3])
    with array.batch():
        for n in range(3):
            row[:] = n + 1
            array[n, columns] = row
            columns += 1
    assert array[:3, :6].tolist() == [[1, 1, 0, 1, 0, 0], [0, 2, 2, 0, 2, 0], [0, 0, 3, 3, 0, 3]]


def test_a_batch_is_stored_before_a_read_and_when_its_block_raises(tmp_path):
    array, other = create(tmp_path), reopen(tmp_path)
    with pytest.raises(KeyError), array.batch():
        array[0, 0] = 1
        assert other[0, 0] == 0
        array[0, 0] += 1
        assert other[0, 0] == 1
        raise KeyError
    assert other[0, 0] == 2


def test_a_batch_that_failed_does_not_land_later(server):
    array = create(server.s3())
    server.inject(403, method="PUT")
    with pytest.raises(PermissionError), array.batch():
        array[0, 0] = 1
    with array.batch():
        array[0, 1] = 2
    assert array[0, :2].tolist() == [0, 2]


def test_resizing_inside_a_batch(tmp_path):
    array = create(tmp_path, shape=(2, 2))
    with array.batch():
        array[...] = 1
        array.append([[2, 2]])
        array.resize((3, 1))
        array.append([[3], [3], [3]], axis=-1)
    assert with_tensorstore(tmp_path).tolist() == [[1, 3], [1, 3], [2, 3]]


@pytest.mark.usefixtures("steady")
def test_threads_may_write_into_a_batch(server):
    array = create(server.s3(), shards=(8, 8))
    server.take_log()
    with array.batch(), ThreadPoolExecutor(8) as pool:
        [*pool.map(array.write, np.ndindex(8, 8), range(1, 65))]
    assert traffic(server) == ["GET c/0/0", "PUT c/0/0 if absent"]
    assert_array_equal(array[...], counting((8, 8)))


def test_no_write_is_lost_or_reordered_while_batches_of_other_threads_end(tmp_path):
    array = create(tmp_path, shape=(8, 40), shards=(8, 40))

    def fill(row):
        for column in range(40):
            array[row, column] = -1
            if row % 2:
                array[row, column] = 1
            else:
                with array.batch():
                    array[row, column] = 1

    with ThreadPoolExecutor(8) as pool:
        [*pool.map(fill, range(8))]
    assert_array_equal(reopen(tmp_path)[...], 1)


def test_a_large_batch_waits_in_temporary_files(tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "SPOOL_BYTES", 3 << 20)
    shape = (32, 1 << 17)
    array = create(tmp_path, shape=shape, chunks=(1, shape[1]), shards=shape, max_memory="2MiB")
    with traced(), array.batch():
        for row in range(32):
            array[row, 1:] = np.full(shape[1] - 1, row + 1, "int32")
        assert peak_so_far() < 4 << 20
        assert [*files(tmp_path)] == ["zarr.json"]
    assert (array[:, 1:] == counting((32, 1))).all()


def test_a_full_temporary_folder_is_an_error_that_names_it(tmp_path, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    array = create(tmp_path, max_memory=100)
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(ShardwiseError, match=tempfile.gettempdir()), array.batch():
        array[0, 0] = 1
        array[...] = counting((8, 8))
    assert array[0, :2].tolist() == [1, 0]


def test_a_batch_of_very_many_writes_is_stored_in_instalments(server, monkeypatch):
    monkeypatch.setattr(batch, "LEAST_BOOKKEEPING", 20 * batch.WRITE_OVERHEAD)
    array = create(server.s3(), shards=(8, 8), max_memory=4096)
    server.take_log()
    with array.batch():
        for n in range(64):
            array[divmod(n, 8)] = n + 1
    assert sum(request.method == "PUT" for request in server.log) == 4
    assert_array_equal(array[...], counting((8, 8)))


def test_growing_touches_no_shard_and_shrinking_only_those_it_must(server):
    array = create(server.s3(), data=1)
    server.take_log()
    array.resize((10**12, 8))
    assert [line for line in traffic(server) if "c/" in line] == []
    array.resize((3, 4))
    assert [line for line in traffic(server) if "c/" in line and "GET" not in line] == [
        *("DELETE c/0/1", "DELETE c/1/0", "DELETE c/1/1"),
        "PUT c/0/0 if unchanged",
    ]


def test_resize_and_append_go_by_the_stored_shape(writable):
    one = create(writable, shape=2, chunks=2, shards=4, data=1)
    two = reopen(writable)
    assert one.append([2]) == (3,)
    assert two.append([3, 3]) == (5,)
    assert two[...].tolist() == [1, 1, 2, 3, 3]
    one.refresh()
    one.resize(4)
    one.resize([6])
    assert one[...].tolist() == [1, 1, 2, 3, 0, 0]


@pytest.mark.parametrize(
    "change",
    [
        lambda array: array.resize(8),
        lambda array: array.resize((4, -1)),
        lambda array: array.resize((4, 4, 4)),
        lambda array: array.resize((4, 2.5)),
        lambda array: array.resize(None),
        lambda array: array.append(np.ones(8)),
        lambda array: array.append(np.ones((1, 7))),
        lambda array: array.append(np.ones((1, 8)), axis=1),
        lambda array: array.append(np.ones((1, 8)), axis=2),
        lambda array: array.append([["a"] * 8]),
    ],
)
def test_a_bad_resize_or_append_changes_nothing(tmp_path, change):
    array = create(tmp_path, data=1)
    before = files(tmp_path)
    with pytest.raises(ValueError):
        change(array)
    assert (array.shape, files(tmp_path)) == ((8, 8), before)
