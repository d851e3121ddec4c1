"""Rectilinear grids as zarr-python writes them, with NumPy as the oracle."""

import json
import pickle
import warnings

import numpy as np
import pytest
import xarray
import zarr

import shardwise
from shardwise.errors import InvalidArgumentError
from tests.service.running import Running

pytestmark = pytest.mark.skipif(
    "rectilinear_chunks" not in zarr.config.get("array"), reason="needs a newer zarr"
)

SHAPE = 23, 14, 9
LAYOUTS = {
    "chunks": {"chunks": [[3, 1, 7, 7, 5], [10, 2, 2], [4, 4, 4]]},
    "one axis": {"chunks": [[20, 1, 1, 1], 5, 9]},
    "shards": {"chunks": (2, 3, 3), "shards": [[4, 2, 10, 8], [3, 9, 3], [6, 3]]},
}


@pytest.fixture(autouse=True)
def allowed():
    with (
        zarr.config.set({"array.rectilinear_chunks": True}),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def written(path, layout, **more):
    values = np.arange(1, np.prod(SHAPE) + 1, dtype="i4").reshape(SHAPE)
    values[4:16, :12] = -1  # whole chunks and shards are absent
    given = LAYOUTS[layout]
    edges = given.get("shards", given["chunks"])
    whole = [sum(sides) if type(sides) is list else size for sides, size in zip(edges, SHAPE)]
    array = zarr.create_array(path, shape=whole, dtype="i4", fill_value=-1, **given, **more)
    array.resize(SHAPE)  # so that the last ones overhang
    array[...] = values
    assert json.loads((path / "zarr.json").read_text())["chunk_grid"]["name"] == "rectilinear"
    return values


def random_index(dice):
    def side(length):
        start, stop = dice.integers(-length, length + 1, 2).tolist()
        return [
            slice(None),
            slice(start, stop),
            slice(start, None, int(dice.choice([-5, -1, 2, 7]))),
            int(dice.integers(length)),
            dice.integers(-length, length, 6),
        ][dice.integers(5)]

    return tuple(map(side, SHAPE))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_remote", [False, True])
def test_every_kind_of_selection_gives_what_numpy_does(tmp_path, server, layout, is_remote):
    values, dice = written(tmp_path / "a", layout), np.random.default_rng(0)
    server.load(tmp_path / "a", "data")
    url, options = server.s3() if is_remote else (tmp_path / "a", None)
    array = pickle.loads(pickle.dumps(shardwise.open_array(url, storage_options=options)))
    indexes = [random_index(dice) for _ in range(60)]
    masks = [
        dice.random(SHAPE) < 0.01,
        dice.random(SHAPE) < 0.9,
        np.s_[2:, dice.random((14, 9)) < 0.5],
    ]
    for index in *indexes, *masks, ..., np.s_[:0], np.ix_([22, 0, 3], [13, 1]):
        np.testing.assert_array_equal(array[index], values[index], str(index))
    for found, index in zip(array.read_many(indexes), indexes, strict=True):
        np.testing.assert_array_equal(found, values[index])
    rows, columns = dice.random(23) < 0.5, [8, 0, 4]
    np.testing.assert_array_equal(array.oindex[rows, :, columns], values[rows][..., columns])
    np.testing.assert_array_equal(array.vindex[[0, 22], 3, [8, 1]], values[[0, 22], 3, [8, 1]])
    np.testing.assert_array_equal([*array], values)
    np.testing.assert_array_equal(array.to_dask().compute(), values)
    np.testing.assert_array_equal(
        np.concatenate([*shardwise.batches(array, 5, shuffle=False)]), values
    )


def test_a_read_fetches_only_its_chunks_and_a_loop_fetches_each_once(tmp_path, server, steady):
    written(tmp_path / "a", "one axis")
    server.load(tmp_path / "a", "data")
    array = shardwise.open_array(server.s3()[0], storage_options=server.s3()[1])
    told = array.explain(np.s_[19:22, 0])
    assert (told.shards, told.chunks, array.chunks) == (3, 3, (20, 5, 9))
    server.take_log()
    for row in range(17, 22):
        array[row, 0]
    fetched = [it.key for it in server.take_log() if it.is_for_chunks and it.sent]
    assert fetched == ["data/c/0/0/0", "data/c/1/0/0", "data/c/2/0/0"]


def test_shards_with_transposed_chunks(tmp_path):
    from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec

    values = written(tmp_path / "plain", "shards")
    serializer = ShardingCodec(chunk_shape=(1, 1, 3), codecs=[BytesCodec()], index_location="start")
    array = zarr.create_array(
        tmp_path / "a", shape=(24, 15, 9), dtype="i4", chunks=LAYOUTS["shards"]["shards"],
        filters=[TransposeCodec(order=(2, 0, 1))], serializer=serializer, compressors=None,
    )  # fmt: skip
    array.resize(SHAPE)
    array[...] = values
    np.testing.assert_array_equal(shardwise.open_array(tmp_path / "a")[1:, ::-2], values[1:, ::-2])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"chunk": (5, 5, 5)}, {"write_v2": True}], ids=str)
def test_it_converts_verifies_and_updates(tmp_path, layout, options):
    source, copy = tmp_path / "a", tmp_path / "b"
    values = written(source, layout)
    shardwise.convert(source, copy, verify=True, **options)
    np.testing.assert_array_equal(zarr.open_array(copy)[...], values)
    assert shardwise.verify(source).ok and shardwise.verify(copy, against=source).ok
    opened = shardwise.open_array(source)
    theirs = zarr.open_array(source, mode="r+")
    theirs.append(values[:5])
    theirs[0, 13, 0] = 7
    np.testing.assert_array_equal(opened[...], theirs[:23])  # it has only grown
    assert not shardwise.verify(copy, against=source).ok
    shardwise.convert(source, copy, update=True)
    np.testing.assert_array_equal(zarr.open_array(copy)[...], theirs[...])


@pytest.mark.parametrize("layout", ["chunks", "shards"])
def test_damage_and_absence_are_named(tmp_path, layout):
    written(tmp_path / "a", layout)
    count = len(shardwise.open_array(tmp_path / "a").stored_chunks())
    assert shardwise.verify(tmp_path / "a").chunks == count
    with pytest.raises(shardwise.NotFoundError, match=r"c/[12]/0/0: chunk \(2, 0, 0\) is not"):
        shardwise.open_array(tmp_path / "a", missing="raise")[4, 0, 0]
    (tmp_path / "a/c/3/0/1").write_bytes(b"damaged")
    with pytest.raises(shardwise.CorruptDataError, match="c/3/0/1"):
        shardwise.open_array(tmp_path / "a")[...]
    assert ["c/3/0/1" in it for it in shardwise.verify(tmp_path / "a").problems] == [True]


def test_it_cannot_be_written_but_can_be_copied(tmp_path):
    values = written(tmp_path / "a", "chunks")
    array = shardwise.open_array(tmp_path / "a", "r+")
    for change in (
        lambda: array.write(0, 1),
        lambda: array.append(values),
        lambda: array.resize((1, 1, 1)),
        array.appender,
    ):
        with pytest.raises(InvalidArgumentError, match="rectilinear grid can only be read"):
            change()
    array.attrs["note"] = 1
    for name, data in {"ours": array, "theirs": zarr.open_array(tmp_path / "a")}.items():
        np.testing.assert_array_equal(
            shardwise.create_array(tmp_path / name, data=data)[...], values
        )


def test_xarray_gets_its_chunks(tmp_path):
    zarr.create_group(tmp_path)
    values = written(tmp_path / "v", "chunks", dimension_names=["t", "y", "x"])
    found = xarray.open_dataset(tmp_path, engine="shardwise", chunks={})["v"]
    assert found.chunks == ((3, 1, 7, 7, 5), (10, 2, 2), (4, 4, 1))
    np.testing.assert_array_equal(found, values)


def test_the_service_serves_it(tmp_path):
    values = {layout: written(tmp_path / layout, layout) for layout in ("chunks", "shards")}
    with Running(f"d={tmp_path}") as service:
        for layout, expected in values.items():
            flat = zarr.open_array(f"{service.url}/flat/d/{layout}", mode="r")
            np.testing.assert_array_equal(flat[...], expected)
            found = service.get(f"/slice/d/{layout}?select=::-1,13&format=json").json()
            assert found == expected[::-1, 13].tolist()


@pytest.mark.parametrize(
    ("sides", "cause"),
    [
        ([[3, 3]], "add up to 6, not to 10"),
        ([[0, 10]], "whole numbers from 1"),
        ([[[5, 0], 10]], "whole numbers from 1"),
        ([[]], "add up to 0"),
        ([5, 5], "must have 1 axes"),
        (["5"], "whole numbers"),
    ],
)
def test_a_wrong_grid_is_refused(tmp_path, sides, cause):
    zarr.create_array(tmp_path, shape=(10,), dtype="u1", chunks=[[4, 6]])
    document = json.loads((tmp_path / "zarr.json").read_text())
    document["chunk_grid"]["configuration"]["chunk_shapes"] = sides
    (tmp_path / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(shardwise.MetadataError, match=cause):
        shardwise.open_array(tmp_path)


def test_a_huge_count_of_chunks_costs_nothing(tmp_path):
    zarr.create_array(tmp_path, shape=(10,), dtype="u1", chunks=[[4, 6]])[:4] = 1
    document = json.loads((tmp_path / "zarr.json").read_text()) | {"shape": [2**50]}
    document["chunk_grid"]["configuration"]["chunk_shapes"] = [[4, [6, 2**55]]]
    (tmp_path / "zarr.json").write_text(json.dumps(document))
    assert shardwise.open_array(tmp_path)[[3, 4, -1]].tolist() == [1, 0, 0]
