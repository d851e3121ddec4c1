"""What the caller and other writers hand us is taken as it was meant, or refused."""

import json
import warnings
import zlib

import dask.array as da
import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import shardwise
from tests.support.objects import error

VALUES = [
    *(70000, -1, 2**70, 1.5, np.nan, np.inf, 1j, "x", b"x", None, [np.int64(70000)]),
    *(np.int64(70000), np.uint64(2**63), np.float64("nan"), np.float32("inf"), np.float64(1e30)),
    *(np.datetime64("2020"), np.timedelta64(3, "s"), np.array(70000), np.array(["a"])),
]


@pytest.mark.parametrize("dtype", ["u1", "i2", "i8", "f4", "c8", "?", "M8[s]", "U2", "S2"])
def test_what_numpy_refuses_is_refused_and_all_else_is_stored_alike(tmp_path, dtype):
    array, refused = shardwise.create_array(tmp_path, shape=1, dtype=dtype), 0
    for value in VALUES:
        model, index = array[...], slice(None) if np.ndim(value) else 0
        with warnings.catch_warnings(action="ignore"):
            try:
                model[index] = value
            except Exception:
                refused += 1
                with pytest.raises(ValueError, match="cannot be stored"):
                    array[index] = value
            else:
                is_gap = dtype[0] in "US" and model[0] in ("na", b"na")
                if value is not None and not is_gap:
                    array[index] = value
                    assert_array_equal(array[...], model, repr(value))
    assert refused or dtype in "?U2S2"


@pytest.mark.parametrize("method", ["iter_many", "read_many"])
@pytest.mark.parametrize("rank", [1, 2])
def test_an_index_array_counts_as_it_was_when_it_was_taken(tmp_path, method, rank):
    values = np.arange(64**rank).reshape([64] * rank)
    array = shardwise.create_array(tmp_path, data=values, chunks=8)

    def sampler():
        dice, order = np.random.default_rng(0), np.arange(64)
        for _ in range(40):
            dice.shuffle(order)
            yield (order[:8], order[8:16])[:rank]

    expected = [values[index] for index in sampler()]
    assert_array_equal([*getattr(array, method)(sampler())], expected)


def test_no_flipped_bit_of_a_default_array_reads_as_another_value(tmp_path):
    values = np.random.default_rng(0).integers(0, 200, (4, 1 << 15), "u1")
    shardwise.create_array(tmp_path, data=values, chunks=(1, 1 << 15))
    sound, noticed = (file := tmp_path / "c/0/0").read_bytes(), 0
    for bit in np.random.default_rng(1).integers(0, 8 * len(sound), 50).tolist():
        damaged = bytearray(sound)
        damaged[bit // 8] ^= 1 << bit % 8
        file.write_bytes(damaged)
        try:
            assert_array_equal(shardwise.open_array(tmp_path)[...], values)
        except shardwise.CorruptDataError:
            noticed += 1
    assert noticed >= 49


def write_v2(folder, **fields):
    folder.mkdir(exist_ok=True)
    plain = {"zarr_format": 2, "shape": [4, 4], "chunks": [4, 4], "dtype": "<f4", "order": "C"}
    plain |= {"filters": None, "compressor": None, "fill_value": 0}
    (folder / ".zarray").write_text(json.dumps(plain | fields))


@pytest.mark.parametrize(("size", "level"), [(0, 4), ("0", "4"), ("4", "-1")])
def test_settings_as_netcdf_writes_them(tmp_path, size, level):
    values = np.arange(16, dtype="<f4").reshape(4, 4)
    shuffle, compressor = {"id": "shuffle", "elementsize": size}, {"id": "zlib", "level": level}
    write_v2(tmp_path, filters=[shuffle], compressor=compressor)
    (tmp_path / "0.0").write_bytes(zlib.compress(values.view("u1").reshape(-1, 4).T.tobytes()))
    assert_array_equal(shardwise.open_array(tmp_path)[...], values)


@pytest.mark.parametrize("dtype", ["<M8[s]", "<m8[s]"])
def test_times_without_a_fill_value_are_not_invented(tmp_path, dtype):
    write_v2(tmp_path, dtype=dtype, fill_value=None)
    assert_array_equal(shardwise.open_array(tmp_path)[...], zarr.open_array(tmp_path)[...])


@pytest.mark.parametrize("kind", ["disk", "s3", "http"])
@pytest.mark.parametrize("separator", "/.")
def test_chunks_are_found_under_a_separator_that_is_not_declared(tmp_path, server, kind, separator):
    keys = {"name": "v2", "separator": separator}
    layout = {"chunks": (2, 2), "chunk_key_encoding": keys, "compressors": None, "zarr_format": 2}
    theirs = zarr.create_array(tmp_path, shape=(4, 4), dtype="f4", **layout)
    theirs[2:] = 1
    write_v2(tmp_path, chunks=[2, 2])
    server.load(tmp_path, "data")
    url, options = (tmp_path, None) if kind == "disk" else getattr(server, kind)()

    def opened(mode="r"):
        return shardwise.open_array(url, mode, storage_options=options)

    array = opened()
    assert (array[0, 0], array[3, 3], opened()[...].sum()) == (0, 1, 8)
    if kind != "http":
        assert opened().stored_chunks() == [(1, 0), (1, 1)]
        opened("r+")[1:3, 0] = 2
        assert opened()[:, :2].tolist() == [[0, 0], [2, 0], [2, 1], [1, 1]]
    if kind == "disk":
        assert theirs[:, 0].tolist() == [0, 2, 2, 1]


def test_walking_the_groups_does_not_open_an_array_that_we_cannot_read(tmp_path):
    zarr.open_group(tmp_path, mode="w", zarr_format=2).create_group("g")
    write_v2(tmp_path / "objects", dtype="|O", filters=[{"id": "json2"}])
    assert [name for name, _ in shardwise.open_group(tmp_path).groups()] == ["g"]


@pytest.mark.usefixtures("steady")
def test_a_bucket_that_has_gone_from_behind_a_web_host_is_not_fill(server):
    url, options = server.s3()
    shardwise.create_array(url, data=[1], storage_options=options)
    server.inject(error(404, "NoSuchBucket"), key="data/c/*")
    with pytest.raises(shardwise.StoreError, match="does not exist"):
        shardwise.open_array(server.http()[0])[0]


def ways_to_store(folder, values, dtype):
    """Every call that takes values. Each gives the array that it stored them in."""

    def existing(name, length):
        return shardwise.create_array(folder / name, shape=length, dtype=dtype)

    def assign():
        (array := existing("assigned", 2))[:] = values
        return array

    def append():
        (array := existing("appended", 0)).append(values)
        return array

    def stream():
        with (array := existing("streamed", 0)).appender() as appender:
            appender.append(values)
        return array

    def batch():
        with (array := existing("batched", 2)).batch():
            array[:] = values
        return array

    return [
        *(assign, append, stream, batch),
        lambda: shardwise.create_array(folder / "typed", data=values, dtype=dtype),
        lambda: shardwise.create_group(folder / "group").create_array("a", data=values),
    ]


@pytest.mark.parametrize("dtype", [str, "U4"])
@pytest.mark.parametrize(
    "values",
    [
        ["a", None],
        ["a", np.nan],
        np.array(["a", None], np.dtypes.StringDType(na_object=None)),
        np.array(["a", np.nan], np.dtypes.StringDType(na_object=np.nan)),
        pd.Series(["a", None]),
        pd.Series(["a", None], dtype="string"),
        xr.DataArray(np.array(["a", np.nan], object)),
    ],
    ids=range(7),
)
def test_a_missing_string_is_never_spelled_out(tmp_path, values, dtype):
    for store in ways_to_store(tmp_path, values, dtype):
        with pytest.raises(ValueError, match="one is missing"):
            store()


@pytest.mark.parametrize("dtype", [str, "U4", "S4"])
def test_a_missing_number_is_not_spelled_out_either(tmp_path, dtype):
    array = shardwise.create_array(tmp_path, shape=2, dtype=dtype)
    dates = np.array([1, "NaT"], "M8[Y]")
    for values in np.nan, np.float32("nan"), np.array([1, np.nan]), dates, dates[1]:
        with pytest.raises(ValueError, match="one is missing"):
            array[:] = values
    array[:] = np.array([1.5, 2])
    assert array[:].astype("U4").tolist() == ["1.5", "2.0"]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (pd.Series(["a", "nan"]), str),
        (pd.Categorical(["a", "None"]), str),
        (np.array(["a", "b"], np.dtypes.StringDType(na_object=None)), str),
        (np.array([b"a", b"bc\0"], object), bytes),
        (pd.array([1, 2], "Int64"), "i8"),
        (np.ma.masked_equal([1, 2], -9), "i8"),
        (da.arange(2), "i8"),
    ],
    ids=range(7),
)
def test_what_one_call_takes_all_take(tmp_path, values, dtype):
    for store in ways_to_store(tmp_path, values, dtype):
        assert store()[...].tolist() == np.asarray(values).tolist()


@pytest.mark.filterwarnings("ignore:.*converting a masked element")
@pytest.mark.parametrize(
    "wrap", [lambda it: it, list, da.from_array], ids=["array", "list", "dask"]
)
@pytest.mark.parametrize("dtype", ["f4", "c8", "m8[s]", "i2", "?", "U2", "i2,f4"])
def test_a_masked_cell_is_no_value_or_is_refused(tmp_path, wrap, dtype):
    values = np.ma.array(np.array([1, 7]).astype(dtype), mask=[False, True])
    ways = ways_to_store(tmp_path, wrap(values), dtype)
    if wrap is list:
        ways.pop()  # NumPy takes np.ma.masked for a float
    elif wrap is da.from_array:
        ways.append(lambda: shardwise.from_dask(wrap(values, 1), tmp_path / "computed"))
    for store in ways:
        if dtype in ("f4", "c8", "m8[s]"):
            found = store()[...]
            assert found[0] == values[0] and np.isnan(found[1])
        else:
            with pytest.raises(ValueError, match=r"masked.*\.filled\(value\)"):
                store()


def test_masked_rows_in_a_list_and_a_filter_without_nan(tmp_path):
    rows = [np.ma.masked_equal([1.0, 7.0], 7), np.ma.array([2.0, 3.0])]
    assert_array_equal(shardwise.create_array(tmp_path / "a", data=rows), [[1, np.nan], [2, 3]])
    packed = {"id": "fixedscaleoffset", "offset": 0, "scale": 1, "dtype": "<f4", "astype": "u1"}
    write_v2(tmp_path / "b", filters=[packed])
    with pytest.raises(ValueError, match="masked"):
        shardwise.open_array(tmp_path / "b", "r+")[:2, :2] = rows


def test_a_large_masked_dask_array_is_stored_whole_or_not_at_all(tmp_path):
    values = da.ma.masked_equal(da.arange(40_000, chunks=10_000), 39_999)
    layout = {"shape": (2, 40_000), "chunks": (2, 10_000), "shards": None, "max_memory": "1MiB"}
    floats, whole = (shardwise.create_array(tmp_path / it, dtype=it, **layout) for it in "fi")
    floats[:] = values
    assert_array_equal(floats[:, -2:], [[39_998, np.nan]] * 2)
    with pytest.raises(ValueError, match="masked"):
        whole[:] = values
    assert not whole.stored_chunks()


def test_a_mask_survives_in_a_list_of_dask_arrays_and_in_blocks_that_are_broadcast(tmp_path):
    values = da.ma.masked_equal(da.arange(40_000.0, chunks=10_000), 39_999)
    layout = {"shape": (2, 40_000), "chunks": (2, 10_000), "shards": None, "max_memory": "1MiB"}
    array = shardwise.create_array(tmp_path, dtype="f4", **layout)
    for given in [values, values], values.map_blocks(np.ma.copy, meta=np.empty(0)):
        array[:] = 0
        array[:] = given
        assert_array_equal(array[:, -2:], [[39_998, np.nan]] * 2)


@pytest.mark.parametrize("library", [zarr, shardwise])
def test_a_stored_array_as_data_gives_its_description(tmp_path, library):
    about = {"fill_value": -1, "attributes": {"units": "K"}, "dimension_names": ("y", "x")}
    layout = {"chunks": (2, 2), "shards": (2, 4)}
    source = library.create_array(tmp_path / "a", shape=(4, 4), dtype="i2", **about, **layout)

    def copy(name, **arguments):
        shardwise.create_array(tmp_path / name, data=source, **arguments)
        made = zarr.open_array(tmp_path / name)
        names = getattr(made.metadata, "dimension_names", None)
        return made.fill_value, made.attrs.asdict(), names, made.chunks, made.shards

    assert copy("same") == (*about.values(), *layout.values())
    given = {"fill_value": 7, "attributes": {}, "dimension_names": None, "chunks": 4}
    assert copy("given", **given) == (7, {}, None, (4, 4), (4, 4))
    assert copy("unsigned", dtype=zarr.dtype.UInt8())[0] == 0
    in_v2 = {"units": "K", "_ARRAY_DIMENSIONS": ["y", "x"]}
    assert copy("v2", zarr_format=2) == (None, in_v2, None, (2, 2), None)  # -1 would mask


@pytest.mark.parametrize("library", [zarr, shardwise])
@pytest.mark.parametrize("version", [2, 3])
def test_a_copy_in_v2_does_not_make_zero_a_mask(tmp_path, library, version):
    data = xr.Dataset({"v": ("x", [0, 1])})
    data.to_zarr(tmp_path / "a", zarr_format=version, consolidated=False)
    zarr.create_group(tmp_path / "b", zarr_format=2)
    shardwise.create_array(tmp_path / "b/v", data=library.open_array(tmp_path / "a/v"))
    assert xr.open_zarr(tmp_path / "b", consolidated=False).identical(data)


@pytest.mark.filterwarnings("ignore:Numcodecs codecs")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("given", "name", "setting"),
    [
        (numcodecs.Zstd(7), "zstd", ("level", 7)),
        (numcodecs.GZip(7), "gzip", ("level", 7)),
        (numcodecs.Blosc("lz4", 7, numcodecs.Blosc.BITSHUFFLE), "blosc", ("clevel", 7)),
        (numcodecs.LZMA(preset=1), "lzma", ("preset", 1)),
        ({"id": "zlib", "level": 7}, "zlib", ("level", 7)),
        ("zstd:7", "zstd", ("level", 7)),
    ],
)
def test_compressors_as_numcodecs_and_convert_spell_them(tmp_path, given, name, setting, version):
    shardwise.create_array(
        tmp_path, data=[1, 2], compressors=given, zarr_format=version, shards=None
    )
    (codec,) = (theirs := zarr.open_array(tmp_path)).compressors
    found = codec.get_config() if version == 2 else codec.to_dict()["configuration"]
    assert name in type(codec).__name__.lower() and setting in found.items()
    assert theirs[...].tolist() == [1, 2]


def test_a_filter_given_as_a_compressor_is_named_as_one(tmp_path):
    with pytest.raises(ValueError, match="'delta' works on values"):
        shardwise.create_array(tmp_path, data=[1], compressors=numcodecs.Delta("i8"))


def test_an_empty_metadata_file_is_called_empty(tmp_path):
    (tmp_path / "zarr.json").touch()
    with pytest.raises(shardwise.MetadataError, match=r"zarr\.json: .*the file is empty"):
        shardwise.open(tmp_path)
