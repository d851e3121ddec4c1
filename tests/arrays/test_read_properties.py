"""Arrays that the peers wrote, read through every kind of selection, agree with NumPy."""

import numpy as np
import pytest
import tensorstore
import zarr

import shardwise
from tests.arrays import generate
from tests.arrays.generate import assert_same


def check_reads(rng, array, truth):
    assert_same(array[...], truth[...])
    indexes = [generate.index(rng, truth.shape) for _ in range(8)]
    for index in indexes:
        assert_same(array[index], truth[index])
    for results in (array.read_many(indexes), [*array.iter_many(iter(indexes))]):
        for got, index in zip(results, indexes, strict=True):
            assert_same(got, truth[index])
    for index in indexes[:3]:
        out = np.zeros(np.shape(truth[index]), truth.dtype, order="F")
        assert array.read(index, out=out) is out
        assert_same(out, np.asarray(truth[index]))
    for _ in range(3):
        index, same, shape = generate.outer_index(rng, truth.shape)
        assert_same(np.asarray(array.oindex[index]), np.asarray(truth[same]).reshape(shape))
    points = tuple(rng.integers(0, n, (2, 5)) for n in truth.shape)
    assert_same(array.vindex[points], truth[points])


def check_here_and_over_a_link(rng, folder, truth, server):
    options = {"cache_bytes": generate.choose(rng, [0, 0, 5000, "1MB"])}
    if rng.random() < 0.6:
        check_reads(rng, shardwise.open_array(folder, **options), truth)
    else:
        server.load(folder, "data")
        url, storage = generate.choose(rng, [server.s3, server.gcs, server.http])()
        check_reads(rng, shardwise.open_array(url, storage_options=storage, **options), truth)


@pytest.mark.parametrize("seed", range(150))
def test_what_tensorstore_wrote(seed, tmp_path, server):
    rng = np.random.default_rng(seed)
    metadata = generate.metadata(rng)
    truth = generate.values(rng, metadata["shape"], metadata["data_type"])
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}", "metadata": metadata}
    context = tensorstore.Context({"file_io_sync": False})
    tensorstore.open(spec, create=True, context=context).result().write(truth).result()
    check_here_and_over_a_link(rng, tmp_path, truth, server)


@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`")
@pytest.mark.parametrize("seed", range(24))
def test_what_zarr_python_wrote(seed, tmp_path, server):
    rng = np.random.default_rng(seed)
    shape, chunks, shards = generate.layout(rng, least_rank=1)
    truth = generate.values(rng, shape, generate.choose(rng, generate.DTYPES))
    around = {
        "chunks": shards,
        "serializer": zarr.codecs.ShardingCodec(chunk_shape=chunks),
        "compressors": [zarr.codecs.ZstdCodec(), zarr.codecs.Crc32cCodec()],
    }
    options = [{"chunks": chunks, "shards": shards}, around][seed % 2]
    zarr.create_array(tmp_path, data=truth, **options)
    check_here_and_over_a_link(rng, tmp_path, truth, server)


@pytest.mark.parametrize("seed", range(24))
def test_zarr_v2(seed, tmp_path, server):
    import numcodecs

    rng = np.random.default_rng(seed)
    shape, _, chunks = generate.layout(rng, least_rank=1)
    truth = generate.values(rng, shape, generate.choose(rng, ["int16", "uint32", "float64"]))
    stored = truth.dtype.newbyteorder(generate.choose(rng, "<>"))
    name = ["blosc", "zlib", "gzip", "zstd", "lz4", "bz2", "lzma", None][seed % 8]
    zarr.create_array(
        tmp_path,
        data=truth.astype(stored),
        zarr_format=2,
        chunks=chunks,
        order=generate.choose(rng, "CF"),
        compressors=name and numcodecs.get_codec({"id": name}),
        filters=[None, [numcodecs.Delta(stored)], [numcodecs.Shuffle(2)]][seed % 3],
        chunk_key_encoding={"name": "v2", "separator": generate.choose(rng, "/.")},
    )
    check_here_and_over_a_link(rng, tmp_path, truth, server)
