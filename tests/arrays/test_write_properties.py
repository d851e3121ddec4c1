"""Random sequences of writes, resizes and reopenings agree with NumPy, and the peers read them."""

import contextlib
import uuid

import numpy as np
import pytest
import tensorstore
import zarr

import shardwise
from tests.arrays import generate
from tests.arrays.generate import assert_same
from tests.support.tuning import tune

ORDERS = ["morton", "lexicographic", "colexicographic", "unordered"]


@pytest.fixture(autouse=True)
def _small_batches(request, monkeypatch):
    """On odd seeds even tiny shards are cut into batches and streamed."""
    if request.node.callspec.params["seed"] % 2:
        tune(batch_bytes=64, buffered_shard=64)


def assign(rng, array, model):
    if rng.random() < 0.25:
        index, same, shape = generate.outer_index(rng, model.shape)
        array.oindex[index] = new = generate.values(rng, shape, model.dtype.name)
        model[same] = new.reshape(model[same].shape)
        return
    index = ... if rng.random() < 0.15 else generate.index(rng, model.shape)
    shape = np.shape(model[index])
    shape = shape[rng.integers(len(shape) + 1) :] if rng.random() < 0.4 else shape
    dtype = generate.choose(rng, [model.dtype.name, model.dtype.name, "uint8"])
    new = generate.values(rng, shape, dtype) * (rng.random() < 0.8)
    array[index] = model[index] = np.array(new, order=generate.choose(rng, "CF"))


def reshape(rng, array, model):
    if rng.random() < 0.5:
        axis = int(rng.integers(model.ndim))
        shape = [3 if at == axis else n for at, n in enumerate(model.shape)]
        extra = generate.values(rng, shape, model.dtype.name)
        array.append(extra, axis)
        return np.concatenate([model, extra], axis)
    resized = np.full([rng.integers(0, n + 4) for n in model.shape], array.fill_value)
    common = tuple(slice(min(a, b)) for a, b in zip(model.shape, resized.shape))
    resized[common] = model[common]
    array.resize(resized.shape)
    return resized


def exercise(rng, array, reopen):
    model = np.full(array.shape, array.fill_value)
    for _ in range(8):
        step = rng.random()
        if step < 0.2 and model.ndim:
            model = reshape(rng, array, model)
        elif step < 0.35:
            array = reopen(subchunk_write_order=generate.choose(rng, ORDERS))
        else:
            with array.batch() if step < 0.55 else contextlib.nullcontext():
                for _ in range(2):
                    assign(rng, array, model)
        assert_same(array[...], model)
    return model


def read_with_tensorstore(folder):
    spec = {"driver": "zarr3", "kvstore": f"file://{folder}"}
    return tensorstore.open(spec).result().read().result()


@pytest.mark.parametrize("seed", range(120))
def test_arrays_of_our_own(seed, tmp_path, server):
    rng = np.random.default_rng(seed)
    places = [(tmp_path, None)] * 3 + [
        server.s3(),
        server.gcs(),
        (f"memory://{uuid.uuid4()}", None),
    ]
    url, options = generate.choose(rng, places)
    shape, chunks, shards = generate.layout(rng)
    array = shardwise.create_array(
        url,
        shape=shape,
        dtype=generate.choose(rng, generate.DTYPES),
        chunks=chunks,
        shards=generate.choose(rng, [shards, shards, None]),
        compressors=generate.choose(rng, [None, "zstd", "gzip", ["blosc", "crc32c"]]),
        fill_value=generate.choose(rng, [0, 0, 1]),
        index_location=generate.choose(rng, ["start", "end"]),
        subchunk_write_order=ORDERS[seed // 2 % 4],
        write_empty_chunks=rng.random() < 0.2,
        storage_options=options,
    )
    model = exercise(
        rng, array, lambda **more: shardwise.open_array(url, "r+", storage_options=options, **more)
    )
    if url is tmp_path:
        assert_same(read_with_tensorstore(tmp_path), model)
        assert_same(np.asarray(zarr.open_array(tmp_path)[...]), model)


@pytest.mark.parametrize("seed", range(60))
def test_layouts_that_only_others_create(seed, tmp_path):
    rng = np.random.default_rng(seed)
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}", "metadata": generate.metadata(rng)}
    tensorstore.open(spec, create=True).result()

    def reopen(**more):
        return shardwise.open_array(tmp_path, "r+", **more)

    model = exercise(rng, reopen(), reopen)
    assert_same(read_with_tensorstore(tmp_path), model)
