"""Masks and index arrays that broadcast: they agree with NumPy, and cost about their own size."""

import contextlib

import numpy as np
import pytest

import shardwise
from shardwise.engine import decoding
from shardwise.plan import selection, slabs
from tests.arrays import generate
from tests.arrays.generate import assert_same, choose
from tests.support.memory import peak_so_far, traced
from tests.support.tuning import tune

MIB = 1 << 20


@pytest.fixture
def _small_counts_as_large(monkeypatch):
    monkeypatch.setattr(selection, "FEW_POINTS", 1)
    monkeypatch.setattr(slabs, "SLAB", 5)
    monkeypatch.setattr(decoding, "LARGE", 16)


def random_array(rng, folder):
    rank = int(rng.integers(1, 5))
    chunks = tuple(rng.integers(1, 5, rank).tolist())
    shards = tuple(int(n) * c for n, c in zip(rng.integers(1, 4, rank), chunks))
    shape = tuple(int(rng.integers(1, 2 * side + 2)) for side in shards)
    model = generate.values(rng, shape, choose(rng, ["uint8", "int32", "float64"]))
    options = {"shards": shards if rng.random() < 0.8 else None}
    options |= choose(rng, [{}, {"compressors": None}])
    shardwise.create_array(folder, data=model, chunks=chunks, **options)
    return shardwise.open_array(folder, "r+", cache_bytes=choose(rng, [0, 0, "1MB"])), model


def plain_item(rng, length):
    start = int(rng.integers(length))
    return choose(rng, [slice(None), start, slice(start, None), slice(start, None, -2)])


def mask_index(rng, shape):
    first = int(rng.integers(len(shape)))
    last = int(rng.integers(first, len(shape))) + 1
    items = [plain_item(rng, length) for length in shape]
    mask = rng.random(shape[first:last]) < choose(rng, [0.02, 0.3, 0.9, 1])
    items[first:last] = [np.asarray(mask, order=choose(rng, "CF"))]
    if rng.random() < 0.2:
        items.insert(rng.integers(len(items) + 1), choose(rng, [None, True]))
    return tuple(items)


def broadcast_index(rng, shape):
    """Each array varies along some axes of a common shape: one as with `np.ix_`, several, none."""
    common = rng.integers(1, 5, rng.integers(1, 5))

    def array(length):
        sides = np.where(rng.random(len(common)) < 0.35, common, 1)
        return rng.integers(-length, length, sides[rng.integers(2) if len(sides) > 1 else 0 :])

    return tuple(array(n) if rng.random() < 0.75 else plain_item(rng, n) for n in shape)


def random_index(rng, shape):
    return choose(rng, [mask_index, broadcast_index])(rng, shape)


def new_values(rng, shape):
    """In any order in memory, and to be broadcast along any axes."""
    sides = [length if rng.random() < 0.8 else 1 for length in shape]
    return np.array(rng.integers(0, 100, sides), order=choose(rng, "CF"))


@pytest.mark.usefixtures("_small_counts_as_large")
@pytest.mark.parametrize("seed", range(80))
def test_reads_agree_with_numpy(tmp_path, seed):
    rng = np.random.default_rng(seed)
    array, model = random_array(rng, tmp_path)
    indexes = [random_index(rng, model.shape) for _ in range(10)]
    for index, among_many in zip(indexes, array.read_many(indexes), strict=True):
        expected = model[index]
        assert_same(array[index], expected)
        assert_same(among_many, expected)
        out = np.zeros(expected.shape, "f8", order="F")
        assert array.read(index, out=out) is out
        assert np.array_equal(out, expected)
    for _ in range(4):
        index, same, shape = generate.outer_index(rng, model.shape)
        assert_same(np.asarray(array.oindex[index]), model[same].reshape(shape))


@pytest.mark.usefixtures("_small_counts_as_large")
@pytest.mark.parametrize("seed", range(40))
def test_vindex_puts_the_points_first(tmp_path, seed):
    rng = np.random.default_rng(seed)
    array, model = random_array(rng, tmp_path)
    for _ in range(8):
        index = random_index(rng, model.shape)
        if any(isinstance(item, np.ndarray) for item in index):
            same = (0, None, *index)  # NumPy does so where a new axis parts two indexes
            expected = model[None][same]
            points = np.broadcast_shapes(
                *((i.sum(),) if i.dtype == bool else i.shape for i in index if np.ndim(i))
            )
            assert_same(array.vindex[index], expected.squeeze(len(points)))


@pytest.mark.usefixtures("_small_counts_as_large")
@pytest.mark.parametrize("seed", range(80))
def test_writes_agree_with_numpy(tmp_path, seed):
    rng = np.random.default_rng(seed)
    array, model = random_array(rng, tmp_path)
    for in_batch in (False, False, True):
        with array.batch() if in_batch else contextlib.nullcontext():
            for _ in range(4 if in_batch else 1):
                index = random_index(rng, model.shape)
                array[index] = model[index] = new_values(rng, model[index].shape)
            index, same, shape = generate.outer_index(rng, model.shape)
            array.oindex[index] = new = generate.values(rng, shape, "uint8")
            model[same] = new.reshape(model[same].shape)
        assert_same(array[...], model)


@pytest.mark.usefixtures("_small_counts_as_large")
@pytest.mark.parametrize("seed", range(20))
def test_the_count_of_touched_boxes(seed):
    rng = np.random.default_rng(seed)
    shape, box = (7, 9, 5), tuple(rng.integers(1, 5, 3).tolist())
    numbers = np.ravel_multi_index([i // n for i, n in zip(np.indices(shape), box)], shape)
    for index in (random_index(rng, shape) for _ in range(10)):
        assert selection.select(index, shape).touched(box) == len(np.unique(numbers[index]))


def test_a_mask_counts_as_it_was_when_it_was_taken(tmp_path):
    model = np.arange(100 * 100).reshape(100, 100)
    array = shardwise.create_array(tmp_path, data=model, chunks=30)
    mask = model % 3 == 0
    with array.batch():
        array[mask] = model[mask] = -1
        mask[...] = ~mask
    assert_same(array[...], model)


def test_a_mask_that_covers_a_shard_writes_it_without_reading_it(tmp_path):
    model = np.ones((100, 150), "u1")
    array = shardwise.create_array(tmp_path, data=model, chunks=20, shards=(60, 80))
    for covered in ("c/0/0", "c/1/1"):
        (tmp_path / covered).write_bytes(b"a read of this would fail")
    mask = np.random.default_rng(0).random(model.shape) < 0.5
    mask[:60, :80] = mask[60:, 80:] = True
    array[mask] = model[mask] = np.arange(mask.sum()) % 200
    assert_same(array[...], model)


def peak(function):
    with traced():
        function()
        return peak_so_far()


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    """Each thread has chunks in hand, which are not what these tests are about."""
    tune(cores=2)


LARGE_INDEXES = {
    "dense mask": lambda x: x > 25,
    "sparse mask": lambda x: x == 0,
    "mask beside an integer": lambda x: (x[..., 0] > 25, 0),
    "mask beside a slice": lambda x: (x[..., 0] > 25, slice(1, None)),
    "two crossed lists": lambda x: np.ix_(*[np.random.default_rng(0).permutation(1024)] * 2),
    "three crossed lists": lambda x: np.ix_(*map(np.random.default_rng(0).permutation, x.shape)),
}


@pytest.mark.parametrize("name", LARGE_INDEXES)
@pytest.mark.parametrize("write", [False, True])
def test_an_index_costs_about_its_own_size(tmp_path, name, write):
    model = np.random.default_rng(0).integers(0, 255, (1024, 1024, 4), "u1")
    array = shardwise.create_array(tmp_path, data=model, chunks=(256, 256, 4), shards=(512, 512, 4))
    index = LARGE_INDEXES[name](model)
    if write:
        assert peak(lambda: array.write(index, 7)) < 24 * MIB
        model[index] = 7
    else:
        assert peak(lambda: array.read(index)) < 24 * MIB
    assert_same(array[index], model[index])


def test_points_cost_little_more_than_their_coordinates(tmp_path):
    model = np.random.default_rng(0).integers(0, 255, (2048, 2048), "u1")
    array = shardwise.create_array(tmp_path, data=model, chunks=256)
    points = np.random.default_rng(1).integers(0, 2048, (2, 1 << 20))
    assert peak(lambda: array.vindex[tuple(points)]) < 3 * points.nbytes


def test_values_and_out_are_not_copied_to_fit_an_index_of_two_axes(tmp_path):
    array = shardwise.create_array(
        tmp_path, shape=(4096, 8192), dtype="u1", chunks=(64, 8192), shards=None
    )
    rows = np.random.default_rng(0).permutation(4096).reshape(64, 64)
    values = np.arange(64, dtype="u1")[:, None] + np.ones(8192, "u1")
    out = np.empty((64, 64, 8192), "u1", order="F")
    assert peak(lambda: array.write(rows, values)) < out.nbytes // 2
    assert peak(lambda: array.read(rows, out=out)) < out.nbytes // 2
    assert (out == values).all()


CONVERSIONS = [
    *(("M8[D]", "M8[s]"), ("i8", "m8[s]"), ("c8", "c16"), ("U2", "U4"), ("S2", "S16")),
    *(("S2", "U4"), ("c8", "f8")),
]


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize(("given", "stored"), CONVERSIONS)
def test_values_of_another_type_are_converted_in_parts(tmp_path, given, stored):
    row = (np.arange(1024) % 100).astype(given)
    shape = ((32 * MIB) // np.dtype(stored).itemsize // 1024, 1024)
    array = shardwise.create_array(tmp_path, shape=shape, dtype=stored, chunks=(32, 1024))
    assert peak(lambda: array.write(..., np.broadcast_to(row, shape))) < array.nbytes * 3 // 4
    assert (array[...] == row.astype(stored)).all()


@pytest.mark.parametrize("stored", [str, bytes])
def test_many_fixed_strings_become_variable_ones(tmp_path, stored):
    values = np.arange(70000).astype("S5")
    array = shardwise.create_array(tmp_path, data=values, dtype=stored, chunks=30000)
    assert array[...].tolist() == values.astype(stored).tolist()


def test_a_late_value_that_does_not_convert_stops_the_write_before_it_begins(tmp_path):
    array = shardwise.create_array(tmp_path, shape=1 << 18, dtype="S1", chunks=1 << 12, shards=None)
    values = np.full(array.shape, "a")
    values[-1] = "\N{GREEK SMALL LETTER ALPHA}"
    with pytest.raises(ValueError, match="cannot be stored"):
        array[...] = values
    assert array.stored_chunks() == []
