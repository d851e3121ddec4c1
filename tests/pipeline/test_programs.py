"""The libraries that call zarr-python for their users."""

import functools
import multiprocessing

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import shardwise.zarr
from tests.pipeline.helpers import (
    create,
    lenient,
    read_by_stock,
    stock,
    through_obstore,
    through_s3fs,
)
from tests.support.s3_servers import minio_binary
from tests.writing.helpers import counting

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*fork:DeprecationWarning")
# Skipping inside a test would fail the check below.
needs_minio = pytest.mark.skipif(not minio_binary(), reason="needs MinIO")
DAYS = counting((60, 4, 6), "f4")


@pytest.fixture(autouse=True)
def some_calls_are_native():
    before = shardwise.zarr.stats().native
    yield
    assert shardwise.zarr.stats().native > before


def run_forked(work, count=4):
    """Call `work(number, barrier)` in each of `count` forked processes."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(count)
    workers = [context.Process(target=work, args=(n, barrier)) for n in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(100)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0] * count


def fill_days(make_store, worker, barrier):
    barrier.wait(60)
    for day in range(worker, len(DAYS), 4):
        region = {"time": slice(day, day + 1)}
        part = xr.Dataset({"heat": (("time", "y", "x"), DAYS[region["time"]])})
        part.to_zarr(make_store(), region=region, safe_chunks=False, consolidated=False)


@pytest.mark.parametrize("where", ["disk", pytest.param("minio", marks=needs_minio)])
@pytest.mark.slow
def test_forked_processes_that_fill_regions_of_one_shard_lose_nothing(where, request, tmp_path):
    place = where == "minio" and request.getfixturevalue("minio")

    def make_store():
        return through_s3fs(place) if place else tmp_path

    empty = xr.Dataset({"heat": (("time", "y", "x"), -np.ones_like(DAYS))})
    encoding = {"heat": {"chunks": (1, 4, 6), "shards": (64, 4, 6)}}
    empty.to_zarr(make_store(), encoding=encoding, consolidated=False)
    run_forked(functools.partial(fill_days, make_store))
    assert_array_equal(read_by_stock(make_store(), path="heat"), DAYS)


@pytest.mark.parametrize("max_age", [0, "inf"])
def test_forked_processes_share_an_open_array_and_a_disk_cache(server, tmp_path, max_age):
    values = counting((8, 8))
    with lenient(strict=True, cache_dir=tmp_path, cache_bytes=0, max_age=max_age):
        array = create(through_obstore(server.s3()))
    array[...] = values
    assert_array_equal(array[...], values)
    assert [*tmp_path.iterdir()]

    def negate_row(row, barrier):  # all four rows lie in the same two shards
        assert_array_equal(array[row], values[row])
        barrier.wait(20)
        array[row] = -values[row]
        assert_array_equal(array[row], -values[row])
        barrier.wait(20)
        if not max_age:
            assert_array_equal(array[:4], -values[:4])

    run_forked(negate_row)
    values[:4] *= -1
    assert_array_equal(read_by_stock(array.store), values)
    if not max_age:
        assert_array_equal(array[...], values)


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
def test_misaligned_dask_blocks_lose_nothing(server, scheduler):
    array, values = create(through_obstore(server.s3())), counting((8, 8))
    da.store(da.from_array(values, 3), array, lock=False, scheduler=scheduler, num_workers=2)
    assert_array_equal(read_by_stock(array.store), values)
    assert_array_equal(da.from_zarr(array).compute(), values)


def test_anndata(tmp_path):
    import anndata
    from scipy import sparse

    counts = sparse.random(40, 30, 0.2, "csr", "f4", 0)
    cells = anndata.AnnData(counts, {"kind": ["a", "bc"] * 20}, obsm={"pca": np.ones((40, 2))})
    cells.uns["note"] = "text"
    cells.write_zarr(tmp_path)
    ours = anndata.read_zarr(tmp_path)
    with stock():
        theirs = anndata.io.read_elem(zarr.open_group(tmp_path))
    for found in ours, theirs:
        assert_array_equal(found.X.toarray(), counts.toarray())
        assert_array_equal(found.obsm["pca"], cells.obsm["pca"])
        assert [*found.obs["kind"]] == ["a", "bc"] * 20 and found.uns["note"] == "text"


def test_ome_zarr_py(tmp_path):
    from ome_zarr.io import parse_url
    from ome_zarr.reader import Reader
    from ome_zarr.writer import write_image

    image = counting((4, 64, 64), "u2")
    options = {"chunks": (1, 16, 16), "shards": (2, 32, 32)}
    write_image(image, zarr.create_group(tmp_path), axes="zyx", storage_options=options)
    levels = next(Reader(parse_url(tmp_path))()).data
    assert_array_equal(levels[0].compute(), image)
    ours = levels[1].compute()
    with stock():
        assert_array_equal(next(Reader(parse_url(tmp_path))()).data[1].compute(), ours)
