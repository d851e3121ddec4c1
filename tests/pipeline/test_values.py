"""Through the pipeline, a program gets what NumPy and zarr-python's own pipeline would give it."""

import json
import pickle
import subprocess
import sys

import numcodecs
import numpy as np
import pytest
import zarr
from numpy.dtypes import StringDType
from numpy.testing import assert_array_equal
from zarr.storage import MemoryStore

import shardwise.zarr
from shardwise.zarr.calls import Calls
from shardwise.zarr.fallback import Fallback
from tests.arrays import generate
from tests.pipeline.helpers import create, read_by_stock, stock, through_obstore
from tests.writing.helpers import counting, files, with_tensorstore

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


def random_selection(rng, shape):
    """The indexer's name, an index for it, the same for NumPy, and the shape of the result."""
    kind = generate.choose(
        rng, ["basic", "outer", "outer", "points", "mask"] if shape else ["basic"]
    )
    if kind == "points":
        index = tuple(rng.integers(0, n, (2, 3)) for n in shape)
        return "vindex", index, index, (2, 3)
    if kind == "mask":
        mask = rng.random(shape) < 0.3
        return "vindex", mask, mask, (mask.sum(),)
    items = []
    for n in shape:
        start, stop = sorted(rng.integers(0, n + 1, 2).tolist())
        options = [slice(None), slice(start, stop), slice(start, stop, 3), int(rng.integers(n))]
        options += [rng.permutation(n)[:4], rng.random(n) < 0.7] * (kind == "outer")
        items.append(generate.choose(rng, options))
    picks = [np.arange(n)[item] for n, item in zip(shape, items)]
    result = tuple(len(pick) for pick in picks if pick.ndim)
    name = "oindex" if kind == "outer" else None
    return name, tuple(items), np.ix_(*map(np.atleast_1d, picks)), result


@pytest.mark.parametrize("seed", range(90))
def test_any_selection_of_any_layout(seed, tmp_path, server):
    rng = np.random.default_rng(seed)
    fields = generate.metadata(rng) | {"zarr_format": 3, "node_type": "array"}
    while fields["codecs"][0]["name"] == "transpose" and "sharding" in str(fields):
        fields |= generate.metadata(rng)  # zarr refuses most of those
    store = [zarr.storage.LocalStore(tmp_path), MemoryStore(), through_obstore(server.s3())]
    store = store[seed % 3]
    document = zarr.core.buffer.cpu.Buffer.from_bytes(json.dumps(fields).encode())
    zarr.core.sync.sync(store.set("a/zarr.json", document))
    array = zarr.open_array(store, path="a", mode="r+")
    model = np.zeros(array.shape, array.dtype)
    for turn in range(12):
        name, index, in_numpy, shape = random_selection(rng, array.shape)
        indexer, found = getattr(array, name) if name else array, model[in_numpy]
        if turn % 2:
            assert_array_equal(indexer[index], np.reshape(found, shape), strict=True)
        elif isinstance(index, tuple) and name == "vindex":  # points may repeat
            indexer[index] = model[in_numpy] = model.dtype.type(turn)
        else:
            values = generate.values(rng, shape, fields["data_type"])
            indexer[index], model[in_numpy] = values, values.reshape(np.shape(found))
    assert_array_equal(array[...], model)
    if seed % 3 == 0:
        assert_array_equal(with_tensorstore(tmp_path / "a"), model)


@pytest.mark.parametrize(
    "arguments",
    [
        {"zarr_format": 2, "order": "F", "dtype": ">i2", "compressors": numcodecs.Blosc()},
        {"zarr_format": 2, "filters": [numcodecs.Delta("i4")], "fill_value": None},
        {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"zarr_format": 2, "dtype": str},
        {"dtype": ">f8", "fill_value": np.nan, "config": {"order": "F"}},
        {"dtype": "M8[s]"},
        {"dtype": "U3"},
        {"dtype": str, "shards": (4, 4)},
    ],
    ids=str,
)
def test_versions_orders_and_types(tmp_path, arguments):
    def program(folder):
        array = create(folder, **{"shards": None} | arguments)
        array[1:, 3:] = counting((7, 5)).astype(array.dtype)
        array[2, ::2] = array[3, 1::2]
        return array[...]

    found = program(tmp_path / "ours")
    with stock():
        expected = program(tmp_path / "theirs")
    assert_array_equal(found, expected, strict=True)
    assert found.flags.f_contiguous == expected.flags.f_contiguous
    assert_array_equal(read_by_stock(tmp_path / "ours"), expected)
    assert files(tmp_path / "ours").keys() == files(tmp_path / "theirs").keys()


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (str, np.array(["a", None, "c", "d"], StringDType(na_object=None))),
        (str, np.array(["a", "n/a", "c", "d"], StringDType(na_object="n/a"))),
        (zarr.dtype.VariableLengthBytes(), np.array([b"a", None, b"c", b"d"], object)),
    ],
    ids=["None", "text", "bytes"],
)
def test_a_missing_string_is_stored_as_zarr_stores_it(dtype, values, zarr_format):
    def program():
        array = zarr.create_array({}, shape=(4,), chunks=(2,), dtype=dtype, zarr_format=zarr_format)
        array[:] = values
        return array[:].tolist()

    with stock():
        expected = program()
    if zarr_format == 2 and expected[1] == "None":
        with pytest.raises(ValueError, match="missing"):
            program()
    else:  # zarr 3.1 spells it out in v3 too, and later ones do not
        assert program() == [it if it != "None" else "" for it in expected]


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_no_gap_is_stored_as_a_value(tmp_path, monkeypatch, zarr_format, is_native):
    if not is_native:
        monkeypatch.setattr(Calls, "_metadata", "it is unknown")
        monkeypatch.setattr(Fallback, "_refuse_if_strict", lambda *_: None)

    def new(dtype, fill):
        layout = {"shape": (3,), "chunks": (2,), "zarr_format": zarr_format}
        return zarr.create_array(tmp_path / dtype, dtype=dtype, fill_value=fill, **layout)

    floats, whole, text = new("f4", np.nan), new("i4", 0), new("str", "-")
    floats[:] = masked = np.ma.masked_equal([1, 7, 3], 7)
    with pytest.raises(ValueError, match="masked"):
        whole[:] = masked
    with pytest.raises(ValueError, match="missing"):
        text[1:] = np.array([np.nan, "a"], StringDType(na_object=np.nan))
    text[:1] = np.array(["b"], StringDType(na_object=np.nan))
    assert_array_equal(floats[:], [1, np.nan, 3])
    assert (whole[:].tolist(), text[:].tolist()) == ([0, 0, 0], ["b", "-", "-"])


def test_a_missing_string_is_empty_in_any_selection_and_nan_is_refused(tmp_path):
    array = zarr.create_array(tmp_path, shape=(4,), chunks=(2,), dtype=str, fill_value="-")
    array.oindex[[3, 0]] = np.array([None, "a"], StringDType(na_object=None))
    array[1:2] = np.array(["b"], StringDType(na_object=np.nan))
    with pytest.raises(ValueError, match="missing"):
        array[:2] = np.array(["c", np.nan], StringDType(na_object=np.nan))
    assert array[:].tolist() == ["a", "b", "-", ""]


@pytest.mark.parametrize("shards", [None, (4, 4)])
def test_resizing_and_appending_need_no_new_pipeline(tmp_path, shards):
    def program(folder):
        array = create(folder, shape=(3, 5), shards=shards)
        array[...] = counting((3, 5))
        array.append(counting((6, 5)))
        array.resize((7, 3))
        array[5:] = -1
        array.resize((11, 9))
        array[9:, 7:] = 5
        return array[...]

    with stock():
        expected = program(tmp_path / "theirs")
    assert_array_equal(program(tmp_path / "ours"), expected)


@pytest.mark.parametrize("keep", [False, True])
def test_write_empty_chunks(tmp_path, keep):
    array = create(tmp_path, config={"write_empty_chunks": keep})
    array[:4, :4] = 0
    array[4, 4] = 1
    array[4, 4] = 0
    assert files(tmp_path).keys() == {"zarr.json", *["c/0/0", "c/1/1"] * keep}


@pytest.mark.skipif(not hasattr(zarr.errors, "ChunkNotFoundError"), reason="needs a newer zarr")
def test_read_missing_chunks(tmp_path, server):
    for store in tmp_path, MemoryStore(), through_obstore(server.s3()):
        array = create(store, config={"read_missing_chunks": False})
        array[:4] = 1
        assert array[:4].all()
        with pytest.raises(zarr.errors.ChunkNotFoundError, match="c/1/0"):
            array[3:5, :2]


def test_an_array_that_is_replaced_is_not_read_from_a_cache(s3):
    store = through_obstore(s3)
    old = create(store)
    old[...] = 1
    assert old[0, 0] == old[1, 1] == 1
    new = create(store, overwrite=True)
    assert old[0, 0] == new[0, 0] == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_it_adds_no_warning_to_a_program(tmp_path, zarr_format):
    array = create(tmp_path, shards=None, zarr_format=zarr_format)
    array[0, 0] = 1
    assert array[0, 0] == 1


def test_a_pickle_keeps_the_pipeline(tmp_path):
    create(tmp_path)[...] = 3
    pickled, before = pickle.dumps(zarr.open_array(tmp_path)), shardwise.zarr.stats()
    with stock():
        assert pickle.loads(pickled)[0, 0] == 3
    assert shardwise.zarr.stats().native == before.native + 1


def test_a_read_only_store_is_not_written(tmp_path):
    create(tmp_path)
    with pytest.raises(ValueError, match="read-only"):
        zarr.open_array(tmp_path, mode="r")[0, 0] = 1
    assert [*files(tmp_path)] == ["zarr.json"]


def test_damage_is_an_error(tmp_path):
    array = create(tmp_path)
    array[...] = 1
    (tmp_path / "c/0/0").write_bytes(b"short")
    with pytest.raises(shardwise.CorruptDataError, match="c/0/0"):
        array[0, 0]


@pytest.mark.parametrize("chosen", [False, True])
def test_the_variable_chooses_it_and_else_the_engine_is_not_imported(monkeypatch, chosen):
    if chosen:
        monkeypatch.setenv("ZARR_CODEC_PIPELINE__PATH", "shardwise.zarr.CodecPipeline")
    program = """import sys, zarr
zarr.create_array({}, shape=(2,), dtype="u1")[0] = 1
loaded = [name in sys.modules for name in ("shardwise.zarr_plugin", "shardwise.engine", "obstore")]
import shardwise.zarr
print(*loaded, shardwise.zarr.stats().native)"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["True", str(chosen), str(chosen), str(int(chosen))]
