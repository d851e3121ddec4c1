"""Layout, codecs and types."""

import tracemalloc

import numcodecs
import numpy as np
import pytest
import xarray
import zarr

import shardwise
from shardwise.conversion import partition
from shardwise.nodes.claim import MARKER
from tests.conversion.helpers import (
    assert_holds,
    by_zarr,
    counting,
    document,
    files,
    inner_codecs,
    v2_array,
    v2_group,
)


def test_big_endian(src, dst):
    values = v2_array(src, counting((5, 7), ">u2"), (2, 3))
    assert shardwise.convert(src, dst)[0].repacked
    assert inner_codecs(dst)[0] == {"name": "bytes", "configuration": {"endian": "big"}}
    assert_holds(dst, values)


def test_null_fill_with_an_absent_chunk(src, dst):
    values = v2_array(src, counting((5, 7), "int16"), (2, 3), fill_value=None)
    (src / "1.1").unlink()
    values[2:4, 3:6] = 0
    shardwise.convert(src, dst)
    assert document(dst)["fill_value"] == 0
    assert (1, 1) not in shardwise.open_array(dst).stored_chunks()
    assert_holds(dst, values)


@pytest.mark.parametrize(("dtype", "mode"), [("uint8", "bitshuffle"), ("int32", "shuffle")])
def test_blosc_with_automatic_shuffle(src, dst, dtype, mode):
    blosc = numcodecs.Blosc(shuffle=-1)
    values = v2_array(src, counting((5, 7), dtype), (2, 3), compressors=blosc)
    shardwise.convert(src, dst)
    settings = inner_codecs(dst)[1]["configuration"]
    assert (settings["shuffle"], settings["typesize"]) == (mode, values.itemsize)
    assert_holds(dst, values)


@pytest.mark.parametrize(
    ("shard", "shards"),
    [
        ("SINGLE", (1, 48, 64)),
        (" Chunk ", (1, 16, 16)),
        ("superchunk", (1, 32, 32)),
        ("NONE", None),
        (None, None),
        ("auto", (1, 48, 64)),
        ("1, 32 ,16", (1, 32, 16)),
        ("(4, 20, 4096)", (1, 32, 64)),
        ("1X1x1", (1, 16, 16)),
        ("1 32 32", (1, 32, 32)),
        ([1, 16, 32], (1, 16, 32)),
    ],
)
def test_shards(src, dst, shard, shards):
    values = v2_array(src, counting((1, 33, 50)), (1, 16, 16))
    (made,) = shardwise.convert(src, dst, shard=shard, max_memory=" 64 mib")
    assert (zarr.open_array(dst).chunks, zarr.open_array(dst).shards) == ((1, 16, 16), shards)
    assert made.objects == len(files(dst)) - 1
    assert_holds(dst, values)


def test_shapes_of_another_rank_warn(src, dst, caplog):
    v2_array(src, counting((40, 40)), (8, 8))
    (made,) = shardwise.convert(src, dst, shard="1,16,16", chunk="1,4,4")
    assert (made.chunks, made.shards) == ((8, 8), (40, 40))
    assert "automatic shards" in caplog.text and "keeps its chunks" in caplog.text


def test_sides_with_large_prime_factors(src, dst):
    values = v2_array(src, counting((214, 505)), (107, 101))
    (made,) = shardwise.convert(src, dst, chunk="16,16", shard="64,64")
    assert (made.chunks, made.shards) == ((16, 16), (64, 64))
    assert_holds(dst, values)


@pytest.mark.parametrize(
    ("compressor", "compression", "names", "repacked"),
    [
        (numcodecs.Blosc("zstd", 2), None, ["blosc"], True),
        (numcodecs.Blosc("zstd", 2), "BLOSC", ["blosc"], True),
        (numcodecs.GZip(3), None, ["gzip"], True),
        (numcodecs.Zstd(3), None, ["zstd"], True),
        (None, None, [], True),
        (numcodecs.Zlib(), None, ["zstd"], False),
        (numcodecs.BZ2(), None, ["zstd"], False),
        (numcodecs.Blosc(), " Zstd , CRC32", ["zstd", "crc32c"], False),
        (numcodecs.Blosc(), ["gzip", "blosc,crc32"], ["gzip", "blosc", "crc32c"], False),
        (numcodecs.Blosc(), "None", [], False),
    ],
)
def test_compression(src, dst, compressor, compression, names, repacked):
    values = v2_array(src, counting((9, 9)), (4, 4), compressors=compressor)
    assert shardwise.convert(src, dst, compression=compression)[0].repacked == repacked
    assert [codec["name"] for codec in inner_codecs(dst)] == ["bytes", *names]
    assert not repacked or files(src)["1.1"] in files(dst)["c/0/0"]
    assert_holds(dst, values)


@pytest.mark.parametrize(
    "options",
    [
        {"shard": "big"},
        {"shard": "0,4"},
        {"chunk": "4,,4"},
        {"chunk": "-4,4"},
        {"chunk": "4.5,4"},
        {"chunk": "1000000,1000000"},
        {"compression": "none,zstd"},
        {"compression": "pickle"},
        {"max_memory": "lots"},
        {"max_memory": "512"},
        {"resume": True, "overwrite": True},
    ],
)
def test_bad_options_write_nothing(src, dst, options):
    v2_array(src, counting((8, 8)), (4, 4))
    with pytest.raises(shardwise.ShardwiseError) as raised:
        shardwise.convert(src, dst, **options)
    assert isinstance(raised.value, ValueError) and not dst.exists()


@pytest.mark.parametrize("seed", range(60))
def test_any_layout_to_any_other(src, dst, seed, monkeypatch):
    dice = np.random.default_rng(seed)
    if seed % 2:  # many blocks to a shard, as with large arrays
        monkeypatch.setattr(partition, "LOCAL_PORTION", 100)
        monkeypatch.setattr(partition, "REMOTE_PORTION", 100)

    def sides(least, most):
        return tuple(dice.integers(least, most + 1, rank).tolist())

    rank = int(dice.integers(1, 4))
    shape, chunks = sides(seed % 9 > 0, 13), sides(2, 7)
    values = counting(shape, dice.choice(["uint8", "float32", "complex64"]))
    values[tuple(slice(n) for n in sides(3, 9))] = 7
    if dice.random() < 0.5:
        v2_array(src, values, chunks, fill_value=7, order=str(dice.choice(["C", "F"])))
    else:
        shards = tuple(np.multiply(chunks, sides(1, 3)).tolist())
        shardwise.create_array(src, data=values, chunks=chunks, shards=shards, fill_value=7)
    shardwise.convert(
        src,
        dst,
        chunk=sides(2, 6) if dice.random() < 0.7 else None,
        shard=["none", "single", "chunk", sides(1, 12), sides(1, 12)][dice.integers(5)],
        compression=[None, "gzip"][dice.integers(2)],
        write_v2=dice.random() < 0.2,
        verify=True,
    )
    assert_holds(dst, values)


@pytest.mark.parametrize("chunk", [None, (3, 3)])
@pytest.mark.usefixtures("steady")
def test_a_sparse_array_costs_what_it_stores(server, dst, chunk):
    url, options = server.s3()
    array = shardwise.create_array(
        url, shape=(2**40, 2**40), dtype="u1", chunks=(4, 4), shards=None, storage_options=options
    )
    array[5, 6], array[2**39, 2**38] = 1, 2
    server.take_log()
    shardwise.convert(url, dst, chunk=chunk, storage_options=options)
    assert len([request for request in server.take_log() if "/c/" in request.key]) <= 4
    new = shardwise.open_array(dst)
    assert (new[5, 6], new[2**39, 2**38], len(new.stored_chunks())) == (1, 2, 2)


@pytest.mark.parametrize("chunk", ["2,2", "8,4"])
def test_new_chunks_of_a_null_fill_value_are_absent(src, dst, chunk):
    values = counting((8, 8))
    values[:, 4:] = 0
    v2_array(src, values, (4, 8), fill_value=None)
    shardwise.convert(src, dst, chunk=chunk, write_v2=True, verify=True)
    assert document(dst, ".zarray")["fill_value"] is None
    assert len(files(dst)) - 1 == {"2,2": 8, "8,4": 1}[chunk]
    assert_holds(dst, values)


@pytest.mark.usefixtures("steady")
def test_a_source_chunk_is_fetched_once_for_all_the_objects_cut_from_it(server, src, dst):
    values = v2_array(src, counting((64, 64)), (32, 32))
    server.load(src, "data")
    shardwise.convert(server.http()[0], dst, chunk="8,8", shard="none")
    fetched = [request.key for request in server.take_log() if request.key[-1].isdigit()]
    assert 4 <= len(fetched) < 8  # for 64 objects; a late request is sent twice
    assert_holds(dst, values)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["T", "U3", ">U3", "S3", "M8[s]", ">m8[ms]", "bool"])
def test_other_types_rechunk_there_and_back(src, dst, tmp_path, dtype):
    values = v2_array(src, counting((5, 7), "int64").astype(dtype), (2, 3), fill_value=None)
    shardwise.convert(src, dst, chunk="3,2", verify=True)
    shardwise.convert(src, tmp_path / "copied", verify=True)
    shardwise.convert(dst, tmp_path / "back", write_v2=True, verify=True)
    for path in (dst, tmp_path / "copied", tmp_path / "back"):
        assert by_zarr(path).tolist() == values.tolist()


def test_no_axes(src, dst):
    v2_array(src, np.array(42.0), ())
    shardwise.convert(src, dst, verify=True)
    assert_holds(dst, 42.0)


@pytest.mark.filterwarnings("ignore")
def test_xarray_sees_the_same_data_set(src, dst, tmp_path):
    data = xarray.Dataset(
        {
            "packed": (("t", "x"), [[0.5, np.nan], [1.5, 0.0]]),
            "masked": ("x", [np.nan, 0.0]),
            "plain": ("x", [np.nan, 0.0]),
            "count": ("x", [0, 3]),
        },
        {"t": np.array(["2020-01-01", "2020-01-02"], "M8[ns]"), "x": ["a", "bc"]},
        {"title": "é"},
    )
    packing = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}
    data.to_zarr(src, zarr_format=2, encoding={"packed": packing, "masked": {"_FillValue": -9.0}})
    shardwise.convert(src, dst)
    shardwise.convert(dst, tmp_path / "back", write_v2=True)
    assert document(dst / "packed")["dimension_names"] == ["t", "x"]
    assert "_ARRAY_DIMENSIONS" not in document(dst / "packed")["attributes"]
    for path in (dst, tmp_path / "back"):
        xarray.testing.assert_identical(xarray.open_zarr(path, consolidated=True), data)


def test_what_cannot_be_converted_is_named_and_the_rest_is_done(src, dst):
    v2_group(src)
    values = v2_array(src / "good", counting((4,)), (2,))
    v2_array(src / "pickled", values, (2,))
    header = src / "pickled" / ".zarray"
    header.write_text(header.read_text().replace('"blosc"', '"pickle"'))
    v2_array(src / "torn", values, (2,))
    (src / "torn" / ".zarray").write_text("{")
    v2_array(src / "lost", values, (2,))
    (src / "lost" / ".zarray").unlink()
    with pytest.raises(
        shardwise.MetadataError, match=r"(?=.*pickled/.zarray)(?=.*torn/.zarray)(?=.*lost: holds)"
    ):
        shardwise.convert(src, dst)
    assert_holds(dst / "good", values)


def test_loose_files_bare_folders_and_undeclared_nesting(src, dst, caplog):
    v2_group(src)
    nested = {"name": "v2", "separator": "/"}
    values = v2_array(src / "a b" / "é", counting((4, 4)), (2, 2), chunk_key_encoding=nested)
    header = src / "a b" / "é" / ".zarray"
    header.write_text(header.read_text().replace("dimension_separator", "unknown"))
    loose = {"notes.txt": b"", "a b/é/notes.txt": b"x", "docs/0/1.bin": b"y" * 3_000_000}
    for key, data in (loose | {"a b/é/9/9": b"stale"}).items():
        (src / key).parent.mkdir(parents=True, exist_ok=True)
        (src / key).write_bytes(data)
    shardwise.convert(src / ".zgroup", f"{dst}/")
    np.testing.assert_array_equal(zarr.open_group(dst)["a b"]["é"][...], values)
    assert files(dst).items() >= loose.items()
    assert all(text in caplog.text for text in ("no group metadata", "in folders", "9/9"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "codec",
    [
        {"name": "zstd", "configuration": {"level": 9, "checksum": False}},
        zarr.codecs.GzipCodec(level=9),
        [{"name": "blosc", "configuration": {"cname": "lz4"}}, "crc32c"],
        {"name": "numcodecs.zlib", "configuration": {"level": 3}},
    ],
)
def test_codecs_and_sides_are_taken_as_create_array_takes_them(src, dst, tmp_path, codec):
    values = v2_array(src, counting((9, 9)), (3, 3))
    options = {"data": values, "chunks": 4, "shards": np.array([8, 8]), "compressors": codec}
    shardwise.create_array(tmp_path / "like", **options)
    shardwise.convert(src, dst, chunk=4, shard=np.array([8, 8]), compression=codec)
    assert document(dst) == document(tmp_path / "like")
    np.testing.assert_array_equal(zarr.open_array(dst)[...], values)


def test_a_level_after_a_codecs_name(src, dst):
    v2_array(src, counting((9, 9)), (3, 3))
    (made,) = shardwise.convert(src, dst, chunk="auto", compression="Zstd: 9,crc32")
    assert inner_codecs(dst)[1]["configuration"] == {"level": 9, "checksum": True}
    assert made.chunks == (9, 9)
    for wrong in "zstd:99", "zstd:", "crc32:1", {"name": "zstd", "configuration": {"levle": 1}}, 5:
        with pytest.raises(shardwise.errors.InvalidArgumentError):
            shardwise.convert(src, dst, compression=wrong, overwrite=True)


def test_a_level_is_stored_in_full_in_the_marker_and_fits_the_type(src, dst):
    v2_array(src, counting((9, 9), "uint32"), (3, 3))
    with pytest.raises(ZeroDivisionError):
        shardwise.convert(src, dst, compression="blosc : 9,crc32", progress=lambda _: 1 / 0)
    settings = {"cname": "zstd", "clevel": 9, "shuffle": "shuffle", "blocksize": 0}
    recorded = {"name": "blosc", "configuration": settings | {"typesize": 1}}
    assert document(dst, MARKER)["compression"] == [recorded, "crc32c"]
    shardwise.convert(src, dst, compression=["blosc:9", "crc32c"], resume=True)
    assert inner_codecs(dst)[1]["configuration"] == settings | {"typesize": 4}


@pytest.mark.parametrize("options", [{"chunk": "4"}, {"compression": "zstd,crc32"}])
def test_long_strings_are_taken_a_few_at_a_time(src, dst, options):
    texts = np.array(["short"] * 100 + ["x" * 40_000] * 700, "T")
    zarr.create_array(src, data=texts, chunks=(10,))
    tracemalloc.start()
    try:
        shardwise.convert(src, dst, max_memory="8MiB", verify=True, **options)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert (zarr.open_array(dst)[...] == texts).all()
