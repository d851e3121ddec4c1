"""Situations that broke other Zarr tools, each with others of its kind."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorstore
import zarr
from numpy.testing import assert_array_equal

import shardwise
from tests.support.memory import peak_so_far, traced
from tests.support.tuning import tune
from tests.writing.helpers import counting, create, files, index_of, reopen, with_tensorstore

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


def by_hand(folder, shape, dtype, chunks, codecs, index_codecs, **more):
    """The metadata of an array of one shard, as another tool might write it."""
    sharding = {"chunk_shape": chunks, "codecs": codecs, "index_codecs": index_codecs}
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "fill_value": 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
        "chunk_key_encoding": {"name": "default"},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    (folder / "zarr.json").write_text(json.dumps(document | more))


@pytest.mark.parametrize("step", [5, 7], ids=["chunks", "across chunks and shards"])
def test_parallel_tasks_write_without_a_lock(writable, step):
    """With processes: tests/writing/test_processes.py."""
    values = counting((20, 20, 20), "float64")
    array = create(writable, shape=values.shape, dtype="float64", chunks=5, shards=10)
    corners = np.ndindex(*[-(-20 // step)] * 3)
    boxes = [tuple(slice(step * n, step * (n + 1)) for n in corner) for corner in corners]
    with ThreadPoolExecutor(64) as pool:
        [*pool.map(lambda box: reopen(writable).write(box, values[box]), boxes)]
    assert_array_equal(array[...], values)


@pytest.mark.parametrize("shape", [(20, 20), (19, 11)])
def test_data_given_at_creation_writes_each_shard_once(server, shape):
    values = counting(shape, "float64")
    layout = {"shape": None, "dtype": None, "chunks": (10, 10), "shards": (20, 10)}
    array = create(server.s3(), data=values, fill_value=np.nan, **layout)
    shards = sorted((r.method, r.key) for r in server.take_log() if "/c/" in r.key)
    assert shards == [("PUT", "data/c/0/0"), ("PUT", "data/c/0/1")]
    assert_array_equal(array[...], values)


@pytest.mark.parametrize(
    "index",
    [np.s_[:10, 0, [0, 1]], np.s_[0, :10, [0, 1]], np.s_[[0, 9], 0, :2], np.s_[:10, 0, [3, 0, 3]]],
)
def test_a_slice_an_integer_and_a_list_together(tmp_path, index):
    values = np.random.default_rng(0).integers(0, 256, (200, 100, 10), "uint8")
    array = shardwise.create_array(tmp_path, data=values, chunks=(200, 100, 1), shards=values.shape)
    assert_array_equal(array[index], values[index], strict=True)
    assert_array_equal(array.oindex[:10, 0, [0, 1]], values[:10, 0, :2], strict=True)
    array[index] = values[index] = 7
    assert_array_equal(array[...], values)


@pytest.mark.parametrize("shards", [(1, 2, 1), None])
@pytest.mark.parametrize("old", [0, 5])
def test_a_repeated_index_does_not_pass_for_a_whole_chunk(writable, shards, old):
    array = create(writable, shape=(1, 2, 1), chunks=(1, 2, 1), shards=shards, data=old)
    array.oindex[[0], [0, 0], [0]] = np.ones((1, 2, 1))
    assert array[...].ravel().tolist() == [1, old]
    array.vindex[[0, 0], [0, -2], [0, 0]] = [2, 3]
    assert array[...].ravel().tolist() == [3, old]


def test_repeated_writes_in_a_batch_do_not_pass_for_a_whole_shard(writable):
    array = create(writable, shape=4, chunks=2, shards=4, data=5)
    with array.batch():
        array[:2] = 1
        array[:2] = 2
    assert array[...].tolist() == [2, 2, 5, 5]


@pytest.mark.parametrize("rows", ["in order", "shuffled", "mask"])
def test_a_list_of_rows_takes_little_more_memory_than_a_slice(tmp_path, rows):
    values = counting((1000, 2000), "float64")
    array = shardwise.create_array(tmp_path, data=values, chunks=(500, 100), shards=(500, 500))
    index = {
        "in order": [*range(500)],
        "shuffled": np.random.default_rng(0).permutation(500),
        "mask": np.arange(1000) < 500,
    }[rows]
    peaks = []
    for selection in slice(500), index:
        with traced():
            found = array[selection]
            peaks.append(peak_so_far())
        assert_array_equal(found, values[selection])
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("length", [11, 12, 19, 21])
def test_the_last_element_in_an_overhanging_shard(writable, length):
    values = np.linspace(35, 70, length)
    create(writable, data=values, shape=length, dtype="f8", chunks=2, shards=10, fill_value=-1)
    for index in -1, length - 1, slice(-1, None), [-1], slice(None, -2, -1):
        assert np.ravel(reopen(writable, "r")[index]).tolist() == [70.0]


@pytest.mark.parametrize("old", [0, 9])
@pytest.mark.parametrize("keep", [False, True])
def test_zeros_written_tile_by_tile_read_as_zeros_at_the_edge(tmp_path, old, keep):
    layout = {"shape": (17, 17), "dtype": "uint8", "chunks": 8, "shards": 8}
    array = create(tmp_path, data=old, write_empty_chunks=keep, **layout)
    for y, x in np.ndindex(3, 3):
        array[8 * y : 8 * y + 8, 8 * x : 8 * x + 8] = 0
    assert array[16, 16] == 0
    assert not with_tensorstore(tmp_path).any()
    assert len(files(tmp_path)) == 1 + 9 * keep


@pytest.mark.parametrize("index_location", ["end", "start"])
def test_appending_frame_by_frame(tmp_path, index_location):
    values = counting((17, 8, 8), "uint16")
    layout = {"shape": (0, 8, 8), "dtype": "uint16", "chunks": (1, 4, 4), "shards": (16, 8, 8)}
    array = create(tmp_path, index_location=index_location, **layout)
    for frame in values:
        array.append(frame[None])
    for found in array[...], with_tensorstore(tmp_path), zarr.open_array(tmp_path)[...]:
        assert_array_equal(found, values)
    last = (tmp_path / "c/1/0/0").read_bytes()
    index = index_of(last, 64, index_location == "start")
    assert [*index] == [0, 1, 2, 3]
    assert len(last) == sum(size for _, size in index.values()) + 64 * 16 + 4


@pytest.mark.parametrize("order", [[2, 1, 0], [1, 2, 0]])
@pytest.mark.parametrize("short", [{"name": "bytes"}, "bytes", BYTES | {"configuration": {}}])
def test_a_transpose_inside_a_shard_and_short_forms_of_metadata(tmp_path, order, short):
    values = np.random.default_rng(0).integers(0, 256, (8, 8, 8), "uint8")
    transpose = {"name": "transpose", "configuration": {"order": order}}
    zstd = {"name": "zstd", "configuration": {"level": 1}}

    def describe(serializer):
        by_hand(tmp_path, [8, 8, 8], "uint8", [2, 2, 2], [transpose, serializer, zstd], [BYTES])

    describe(BYTES)
    tensorstore.open({"driver": "zarr3", "kvstore": f"file://{tmp_path}"}).result()[...] = values
    describe(short)
    array = reopen(tmp_path)
    for plane in np.s_[3], np.s_[:, 3], np.s_[:, :, 3]:
        assert_array_equal(array[plane], values[plane])
    array[3] = values[3] = values[5].T
    describe(BYTES)
    assert_array_equal(with_tensorstore(tmp_path), values)


@pytest.mark.parametrize("endian", ["little", "big"])
def test_an_index_without_a_checksum(tmp_path, endian):
    index_codecs = [{"name": "bytes", "configuration": {"endian": endian}}]
    by_hand(tmp_path, [4, 4], "uint16", [2, 2], [BYTES], index_codecs)
    reopen(tmp_path)[...] = values = counting((4, 4), "uint16")
    assert (tmp_path / "c/0/0").stat().st_size == values.nbytes + 64
    assert_array_equal(reopen(tmp_path)[...], values)
    assert_array_equal(with_tensorstore(tmp_path), values)


@pytest.mark.parametrize("compressor", ["gzip", "zstd", "blosc"])
def test_a_compressed_index_is_refused(tmp_path, compressor):
    sharding = {"chunk_shape": [2, 2], "codecs": [BYTES], "index_codecs": [BYTES, compressor]}
    with pytest.raises(ValueError, match="sharding_indexed"):
        create(tmp_path, compressors={"name": "sharding_indexed", "configuration": sharding})
    assert files(tmp_path) == {}
    by_hand(tmp_path, [4, 4], "uint16", [2, 2], [BYTES], [BYTES, {"name": compressor}])
    with pytest.raises(shardwise.MetadataError, match="index_codecs"):
        reopen(tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize(("fill", "value"), [(0.0, -0.0), (-0.0, 0.0)])
@pytest.mark.parametrize("shards", [2, None])
def test_the_sign_of_zero_survives(tmp_path, dtype, fill, value, shards):
    array = create(tmp_path, shape=2, dtype=dtype, chunks=1, shards=shards, fill_value=fill)
    array[0] = value
    for found in reopen(tmp_path)[...], with_tensorstore(tmp_path):
        assert found.tobytes() == np.array([value, fill], dtype).tobytes()


@pytest.mark.parametrize(
    ("dtype", "fill", "stored", "bits"),
    [
        ("float32", np.nan, "NaN", [0x7FC00000]),
        ("float32", "NaN", "NaN", [0x7FC00000]),
        ("float32", np.inf, "Infinity", [0x7F800000]),
        ("float32", "0x7fc00001", "0x7fc00001", [0x7FC00001]),
        ("float32", "0x7f800001", "0x7f800001", [0x7F800001]),  # signalling
        ("float32", np.uint32(0xFFC00002).view("f4"), "0xffc00002", [0xFFC00002]),
        ("complex64", ["-Infinity", "NaN"], ["-Infinity", "NaN"], [0xFF800000, 0x7FC00000]),
        ("complex64", complex(-np.inf, np.nan), ["-Infinity", "NaN"], [0xFF800000, 0x7FC00000]),
    ],
)
def test_odd_fill_values_are_strict_json_and_keep_their_bits(tmp_path, dtype, fill, stored, bits):
    array = create(tmp_path, shape=(2, 3), dtype=dtype, fill_value=fill)
    array.attrs["rewritten"] = True
    document = json.loads((tmp_path / "zarr.json").read_text(), parse_constant=pytest.fail)
    assert document["fill_value"] == stored
    assert reopen(tmp_path)[...].view("u4").ravel().tolist() == bits * 6
    array[0, 0] = 1
    for found in reopen(tmp_path)[...], with_tensorstore(tmp_path):
        assert found.ravel()[1:].view("u4").tolist() == bits * 5


@pytest.mark.parametrize("shards", [(4, 6), (2, 3), None])
@pytest.mark.parametrize("small", [(1, 1), (2, 3), (3, 6), (0, 6)])
def test_shrinking_then_growing_shows_the_fill_value(writable, shards, small):
    array = create(writable, shape=(4, 6), chunks=(2, 3), shards=shards, data=1)
    array.resize(small)
    array.resize((4, 6))
    expected = np.zeros((4, 6))
    expected[: small[0], : small[1]] = 1
    assert_array_equal(reopen(writable)[...], expected)


@pytest.mark.parametrize(
    "layout",
    [
        {"chunks": (), "shards": ()},
        {"chunks": (), "shards": None},
        {"chunks": (), "shards": "auto", "chunks_per_shard": 10},
        {"chunks": "auto", "shards": "auto", "chunk_bytes": 1024},
    ],
)
def test_an_array_without_axes(tmp_path, server, layout):
    for place in tmp_path, server.s3():
        array = create(place, shape=(), dtype="float32", **layout)
        assert array[()] == 0
        for index, value in ((), 1.0), (..., 0.0), ((), 42.0):
            array[index] = value
            assert reopen(place)[index] == value
    assert with_tensorstore(tmp_path) == 42.0


@pytest.fixture(params=["http", "s3", "gcs"])
def host(request, server, tmp_path):
    """Opens an array of ones in two shards, with short pauses between retries."""
    create(tmp_path, data=1, shape=8, dtype="float32", chunks=2, shards=4, fill_value=np.nan)
    server.load(tmp_path, "data")
    url, options = getattr(server, request.param)()

    def open_array(**more):
        return shardwise.open_array(url, storage_options=(options or {}) | more)

    tune(first_pause=1e-5)
    return open_array


@pytest.mark.parametrize("fault", [500, "reset", "short", 403, 401, 400])
def test_a_failing_shard_raises(server, host, fault):
    array = host()
    server.inject(fault, key="data/c/1", times=None)
    with pytest.raises(shardwise.StoreError, match="c/1"):
        array[...]
    assert (array.stats.retries > 0) == (fault in (500, "reset", "short"))
    assert array[:4].tolist() == [1] * 4


@pytest.mark.parametrize("fault", [500, 503, "reset", "short"])
@pytest.mark.usefixtures("steady")
def test_a_passing_fault_does_not_show(server, host, fault):
    server.inject(fault, key="data/c/1", times=2)
    assert host()[...].tolist() == [1] * 8


@pytest.mark.parametrize(("status", "options"), [(404, {}), (403, {"forbidden_as_missing": True})])
def test_only_an_absent_shard_reads_as_fill(server, host, status, options):
    server.inject(status, key="data/c/1", times=None)
    assert_array_equal(host(**options)[...], [1] * 4 + [np.nan] * 4)


@pytest.fixture
def hosted(server, tmp_path):
    create(tmp_path, data=counting((8, 8)), dtype="uint8", shards=(8, 8))
    server.load(tmp_path, "data")
    return server.http()[0]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.usefixtures("steady")
def test_a_host_that_gives_no_length_on_head(server, hosted, chunked):
    server.length_on_head, server.chunked = False, chunked
    assert shardwise.open_array(hosted)[7, 7] == 64
    first = next(request for request in server.log if request.key == "data/c/0/0")
    assert first.method == "GET"
    assert first.range is None or first.range[0] < 0  # a shard this small may be fetched whole
    assert "HEAD" not in {request.method for request in server.log}


@pytest.mark.usefixtures("steady")
def test_a_large_shards_index_is_found_by_a_suffix_range(server, tmp_path):
    values = counting((4096, 4096), "uint8")
    shardwise.create_array(tmp_path, data=values, chunks=256, compressors=None)
    server.load(tmp_path, "data")
    server.length_on_head = False
    assert shardwise.open_array(server.http()[0])[7, 7] == values[7, 7]
    assert server.log[1].range[0] < 0
    assert {request.method for request in server.log} == {"GET"}


async def test_blocking_and_awaited_calls_share_a_store(hosted):
    store = shardwise.open_store(hosted)
    blocking = shardwise.open_array(store)
    awaited = await shardwise.aio.open_array(store)
    for _ in range(2):
        assert blocking[7, 7] == await awaited.read((7, 7)) == 64
        assert await store.read_ranges("zarr.json", [(0, 1)]) == [b"{"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_consolidation_reads_the_real_nodes(tmp_path):
    shardwise.create_group(tmp_path).create_array("child/gone", data=[1])
    shardwise.consolidate_metadata(tmp_path / "child")
    # By another tool, which leaves the child's listing as it was.
    zarr.create_group(tmp_path / "child/one")
    zarr.create_array(tmp_path / "child/one/two", shape=3, dtype="u1")
    (tmp_path / "child/gone/zarr.json").unlink()
    shardwise.consolidate_metadata(tmp_path)
    listed = json.loads((tmp_path / "zarr.json").read_text())["consolidated_metadata"]["metadata"]
    assert [*listed] == ["child", "child/one", "child/one/two"]
    assert shardwise.open_group(tmp_path)["child"].keys() == ["one"]
    assert zarr.open_group(tmp_path, use_consolidated=True)["child/one/two"].shape == (3,)


def test_a_resize_shows_under_a_consolidated_root(writable):
    url, options = writable
    shardwise.create_group(url, storage_options=options).create_array("g/a", data=[1, 2])
    shardwise.consolidate_metadata(url, storage_options=options)["g/a"].resize(5)
    assert shardwise.open_group(url, storage_options=options)["g/a"].shape == (5,)
    reopen((f"{url}/g/a", options)).append([6])
    assert shardwise.open_group(url, storage_options=options)["g/a"][-1] == 6


@pytest.mark.parametrize("shape", [(120, 120), (60, 60), (30, 30), (15, 15), (214, 505)])
@pytest.mark.parametrize("shards", [(64, 64), "auto"])
def test_requested_chunks_are_kept_whatever_the_shape(tmp_path, shape, shards):
    array = shardwise.create_array(tmp_path, data=counting(shape), chunks=(16, 16), shards=shards)
    assert array.chunks == (16, 16)
    assert array.shards == (tuple(n + -n % 16 for n in shape) if shards == "auto" else shards)
    assert_array_equal(with_tensorstore(tmp_path), counting(shape))
