import itertools
import os
import warnings

import numpy as np
import pytest

import shardwise
from shardwise.plan import shuffling
from tests.support.memory import peak_so_far, traced
from tests.writing.helpers import create, reopen

ROWS = 1003
IMAGES = np.arange(ROWS * 64, dtype="u4").reshape(ROWS, 8, 8)
LABELS = np.arange(ROWS)


def make(place, max_memory=200_000, **layout):
    layout = {"chunks": (10, 8, 4), "shards": (100, 8, 8), "compressors": "crc32c"} | layout
    create(place, shape=IMAGES.shape, dtype="u4", data=IMAGES, **layout)
    return reopen(place, "r", max_memory=max_memory)


@pytest.fixture
def arrays(tmp_path):
    labels = shardwise.create_array(tmp_path / "y", data=LABELS, chunks=333)
    return [make(tmp_path / "x"), labels]


def order(arrays, size=32, **arguments):
    found = [*shardwise.batches(arrays, size, **arguments)]
    for images, labels in found:
        np.testing.assert_array_equal(images, IMAGES[labels], strict=True)
    assert {len(labels) for _, labels in found[:-1]} <= {size}
    return [row for _, labels in found for row in labels.tolist()]


@pytest.mark.parametrize("size", [1, 32, 500, 5000])
def test_an_epoch_has_each_row_once_and_aligned(arrays, size):
    assert sorted(order(arrays, size)) == order(arrays, size, shuffle=False) == [*range(ROWS)]


def test_one_array_gives_plain_batches_and_an_empty_one_gives_none(arrays, tmp_path):
    assert next(shardwise.batches(arrays[0], 7)).shape == (7, 8, 8)
    assert [*shardwise.batches(create(tmp_path / "e", shape=(0, 8)), 4)] == []


def test_strings(tmp_path):
    words = [str(number) for number in range(50)]
    array = shardwise.create_array(tmp_path, data=words, dtype=str, chunks=4)
    assert sorted(np.concatenate([*shardwise.batches(array, 8)]), key=int) == words


def test_the_order_follows_from_the_seed_and_the_epoch(arrays):
    orders = [order(arrays, seed=seed, epoch=epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert len({*map(tuple, orders)}) == 4
    assert order(arrays, 7) == orders[0]
    # Users resume runs with it, so it must not change from release to release.
    assert orders[0][:6] == [39, 232, 852, 37, 798, 629]


def test_a_batch_mixes_rows_from_all_over(arrays):
    rows = np.array(order(arrays))
    assert abs(np.corrcoef(rows, LABELS)[0, 1]) < 0.3
    assert np.mean(abs(np.diff(rows)) == 1) < 0.03
    assert np.mean([len({*batch // 10}) for batch in rows[:992].reshape(-1, 32)]) > 12


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("world_size", [2, 7, 17, 1010])
def test_ranks_get_equally_many_rows_and_cover_all(arrays, world_size, shuffle):
    options = {"world_size": world_size, "shuffle": shuffle}
    shares = [order(arrays, rank=rank, **options) for rank in range(world_size)]
    assert {*map(len, shares)} == {len({*shares[0]})} == {-(-ROWS // world_size)}
    assert {*itertools.chain(*shares)} == {*range(ROWS)}


@pytest.mark.parametrize("start", [1, 6, 15, 16, 99])
def test_start_resumes(arrays, start):
    options = {"seed": 3, "rank": 1, "world_size": 2}
    assert order(arrays, start=start, **options) == order(arrays, **options)[32 * start :]


@pytest.mark.usefixtures("steady")
def test_an_epoch_fetches_each_chunk_once_and_start_skips_the_fetching(server):
    make(server.s3())
    create(server.s3("y"), shape=ROWS, dtype="i8", data=LABELS, chunks=ROWS, shards=None)
    for start, least, most in (0, 1, 1.1), (28, 0.1, 0.25):
        options = {"max_memory": 200_000, "max_overfetch": 1}
        arrays = [reopen(server.s3(path), **options) for path in ("data", "y")]
        order(arrays, start=start)
        assert least <= arrays[0].stats.bytes / IMAGES.nbytes <= most
        assert arrays[1].stats.bytes < LABELS.nbytes


@pytest.mark.parametrize("max_memory", [1, 3000])
@pytest.mark.filterwarnings("ignore:.*hardly shuffled")
def test_a_budget_smaller_than_a_chunk(arrays, tmp_path, max_memory):
    arrays[0] = reopen(tmp_path / "x", max_memory=max_memory)
    assert sorted(order(arrays)) == [*range(ROWS)]


def test_leaving_early_or_failing_gives_the_memory_back(arrays, tmp_path):
    budget, rest = arrays[0]._handle.stored.budget, shardwise.batches(arrays, 8)
    next(rest)
    assert budget.used
    del rest
    (tmp_path / "x/c/5/0/0").write_bytes(b"broken")
    with pytest.raises(shardwise.CorruptDataError, match="c/5/0/0"):
        order(arrays)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_iterator_that_crosses_a_fork_raises(arrays):
    next(rest := shardwise.batches(arrays, 8))
    if not (child := os.fork()):
        try:
            list(rest)
        except shardwise.ShardwiseError:
            os._exit(0 if len(order(arrays)) == ROWS else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_bad_arguments_are_refused_at_once(arrays, tmp_path):
    short, scalar = create(tmp_path / "s"), shardwise.create_array(tmp_path / "0", data=1)
    for given, words in [
        ({"arrays": [arrays[0], short]}, "equally many rows, but .* has 1003, .* has 8"),
        ({"arrays": []}, "at least one"),
        ({"arrays": scalar}, "no rows"),
        ({"arrays": [arrays[0], "labels"]}, "not str"),
        ({"batch_size": 0}, "batch_size"),
        ({"seed": -1}, "seed"),
        ({"start": 1.5}, "start"),
        ({"rank": 2, "world_size": 2}, "less than world_size"),
    ]:
        with pytest.raises(ValueError, match=words):
            shardwise.batches(**{"arrays": arrays, "batch_size": 4} | given)


def test_a_poor_shuffle_is_warned_of_with_the_memory_that_would_do(tmp_path):
    create(tmp_path, shape=(10_000, 512, 512), dtype="u2", chunks=(80, 80, 80), shards=None)
    with pytest.warns(UserWarning, match='hardly shuffled.*max_memory="641MiB"'):
        shardwise.batches(reopen(tmp_path), 16)
    with warnings.catch_warnings(action="error"):
        shardwise.batches(reopen(tmp_path), 16, shuffle=False)
        shardwise.batches(reopen(tmp_path, max_memory="641MiB"), 16)


@pytest.mark.parametrize("shuffle", [False, True])
def test_more_rows_than_memory_could_number(tmp_path, shuffle):
    array = create(tmp_path, shape=2**40, dtype="u1", chunks=64, shards=None, fill_value=7)
    options = {"shuffle": shuffle, "rank": 1, "world_size": 2, "start": 2**37 - 1}
    assert [batch.tolist() for batch in shardwise.batches(array, 4, **options)] == [[7] * 4]


def test_an_order_that_is_computed_has_each_row_once_and_mixes(arrays, monkeypatch):
    monkeypatch.setattr(shuffling, "LONGEST_TABLE", 0)
    rows = order(arrays)
    assert sorted(rows) == [*range(ROWS)] and order(arrays, start=9) == rows[9 * 32 :]
    assert abs(np.corrcoef(rows, LABELS)[0, 1]) < 0.3 and order(arrays, epoch=1) != rows


def test_a_window_of_long_strings_fits_in_the_budget(tmp_path):
    array = shardwise.create_array(tmp_path, shape=256, dtype=str, chunks=8, max_memory="8MiB")
    array[...] = "x" * (1 << 17)
    with traced():
        assert sum(map(len, shardwise.batches(array, 1, shuffle=False))) == 256
        assert peak_so_far() < 12 << 20


def test_a_dict_gives_dicts_and_labels_in_memory_stay_aligned(arrays):
    weights = np.ma.masked_less(LABELS / 2, 100)
    found = [*shardwise.batches({"w": weights, "x": arrays[0], "y": LABELS}, 32)]
    for batch in found:
        assert [*batch] == ["w", "x", "y"]
        np.testing.assert_array_equal(batch["x"], IMAGES[batch["y"]], strict=True)
        assert batch["w"].tolist() == weights[batch["y"]].tolist()
    alone = np.concatenate([*shardwise.batches(arrays[0], 32)])
    np.testing.assert_array_equal(np.concatenate([batch["x"] for batch in found]), alone)


SPLITS = {
    "slice": slice(900, 100, -3),
    "range": range(5, 500),
    "mask": LABELS % 7 > 1,
    "list": np.random.default_rng(0).permutation(ROWS)[:400].tolist(),
    "negative": [-1, 0, -ROWS + 1],
    "repeated": np.repeat([3, 1002, 4], 700),
    "empty": [],
}


@pytest.mark.parametrize("rows", SPLITS.values(), ids=SPLITS)
@pytest.mark.parametrize("in_memory", [False, True])
def test_rows_chooses_as_numpy_does(arrays, rows, in_memory):
    arrays, wanted = [arrays[0], LABELS if in_memory else arrays[1]], LABELS[rows].tolist()
    assert order(arrays, rows=rows, shuffle=False) == wanted
    assert sorted(shuffled := order(arrays, rows=rows)) == sorted(wanted)
    assert len(wanted) < 9 or shuffled not in (wanted, order(arrays, rows=rows, epoch=1))
    assert order(arrays, rows=rows, start=3) == shuffled[96:]
    shares = [order(arrays, rows=rows, rank=rank, world_size=3) for rank in range(3)]
    assert {*map(len, shares)} == {-(-len(wanted) // 3)}
    assert {*itertools.chain(*shares)} == {*wanted}


@pytest.mark.usefixtures("steady")
def test_rows_fetches_each_chunk_that_it_needs_once_and_no_other(server):
    make(server.s3(), shards=None, chunks=(10, 8, 8))
    array = reopen(server.s3(), max_memory=200_000, cache_bytes=0)
    server.take_log()
    rows = np.random.default_rng(0).permutation(ROWS)[:60]
    assert sum(map(len, shardwise.batches(array, 8, rows=rows))) == 60
    fetched = [request.key for request in server.take_log() if request.is_for_chunks]
    assert sorted(fetched) == sorted({f"data/c/{row // 10}/0/0" for row in rows})


@pytest.mark.parametrize(
    ("size", "given", "count"),
    [
        (32, {}, 32),
        (32, {"drop_last": True}, 31),
        (17, {"drop_last": True}, 59),
        (5000, {"drop_last": True}, 0),
        (32, {"start": 30}, 2),
        (32, {"start": 99}, 0),
        (32, {"rank": 1, "world_size": 2, "drop_last": True, "start": 5}, 10),
        (32, {"rows": range(65)}, 3),
    ],
)
def test_the_length_is_the_number_of_batches(arrays, size, given, count):
    epoch = shardwise.batches(arrays, size, **given)
    found = [labels for _, labels in epoch]
    assert len(epoch) == len(found) == count
    if given.get("drop_last"):
        everything = order(arrays, size, **given | {"drop_last": False})
        assert [*itertools.chain(*found)] == everything[: count * size]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"rows": [ROWS]}, "has 1003, but"),
        ({"rows": np.array([2**63 + 1], "u8")}, "has 9223372036854775809"),
        ({"rows": [True, False]}, "mask of 2, for 1003"),
        ({"rows": [0.5]}, "not float64"),
        ({"rows": 7}, "must be a slice"),
        ({"arrays": {"y": LABELS}}, "at least one"),
        ({"arrays": {"y": [1, 2]}}, "not list"),
    ],
)
def test_bad_rows_and_columns_are_refused_at_once(arrays, given, words):
    with pytest.raises(ValueError, match=words):
        shardwise.batches(**{"arrays": arrays, "batch_size": 4} | given)
    with pytest.raises(ValueError, match="NumPy array 'y' has 5"):
        shardwise.batches({"x": arrays[0], "y": LABELS[:5]}, 4)
