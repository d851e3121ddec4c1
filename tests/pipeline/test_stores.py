"""zarr-python's stores: which become our own, and the adapter for the rest."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import gcsfs
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, WrapperStore, ZipStore

import shardwise
from shardwise.errors import ReadOnlyError, StoreError
from shardwise.store.zarr.adapter import ZarrAdapter
from shardwise.store.zarr.translation import open_zarr_store
from shardwise.zarr.bound_array import BoundArray
from shardwise.zarr.location import Location
from tests.pipeline.helpers import create, lenient, read_by_stock, through_obstore, through_s3fs
from tests.writing import helpers
from tests.writing.helpers import counting, traffic

VALUES = counting((8, 8))


def is_adapted(store):
    return isinstance(open_zarr_store(store)[0], ZarrAdapter)


@pytest.mark.parametrize("make", [through_obstore, through_s3fs])
@pytest.mark.usefixtures("steady")
def test_a_bucket_is_changed_by_compare_and_swap(server, make):
    helpers.create(server.s3(), data=VALUES)[0, 0] = 5  # which tries the conditions out
    array = zarr.open_array(make(server.s3()), mode="r+")
    server.take_log()
    array[0, 0] = -1
    assert all("testkey" in request.signature for request in server.log)
    assert traffic(server) == ["GET c/0/0", "PUT c/0/0 if unchanged"]
    assert helpers.reopen(server.s3())[0, :2].tolist() == [-1, 2]


def test_google_and_web_hosts_are_reached_at_the_same_address(server, monkeypatch):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    helpers.create(server.s3(), data=VALUES)
    (google, _), (web, _) = server.gcs(), server.http()
    stores = [
        through_obstore(server.gcs()),
        through_obstore(server.http()),
        FsspecStore.from_url(google, {"token": "anon", "endpoint_url": server.address}),
        FsspecStore.from_url(web, {"headers": {"X-Mine": "yes"}}),
    ]
    for store in stores:
        assert not is_adapted(store)
        assert_array_equal(shardwise.open_array(store, cache_bytes=0)[...], VALUES)
    assert server.log[-1].headers["x-mine"] == "yes"
    assert_array_equal(zarr.open_array(web, mode="r")[...], VALUES)


@pytest.mark.parametrize(
    "more",
    [
        {"s3_additional_kwargs": {"Tagging": "a=b"}},
        {"config_kwargs": {"signature_version": "s3"}},
        {"client_kwargs": {"api_version": "2006-03-01"}},
    ],
    ids=str,
)
def test_an_option_without_a_translation_is_named_when_a_partial_write_is_refused(s3, more):
    helpers.create(s3, data=VALUES)
    store = through_s3fs(s3, **more)
    (name,), array = next(iter(more.values())), zarr.open_array(store, zarr_format=3)
    with pytest.raises(shardwise.StoreError, match=f"{name}.*single_writer"):
        array[0, 0] = -1
    assert_array_equal(array[...], VALUES)
    array[:4, :4] = -1
    with zarr.config.set({"codec_pipeline.single_writer": True}):
        array[4, 4] = -1
    assert (array[...] == -1).sum() == 17


@pytest.mark.parametrize(
    ("more", "header"),
    [
        ({"s3_additional_kwargs": {"SSEKMSKeyId": "k"}}, "x-amz-server-side-encryption"),
        ({"s3_additional_kwargs": {"RequestPayer": "requester"}}, "x-amz-request-payer"),
        ({"config_kwargs": {"s3": {"addressing_style": "path"}}}, "if-match"),
        ({"config_kwargs": {"signature_version": "s3v4", "tcp_keepalive": True}}, "if-match"),
        ({"client_kwargs": {"verify": False}, "default_block_size": 1 << 23}, "if-match"),
    ],
    ids=str,
)
def test_common_settings_of_s3fs_are_taken_over(server, more, header):
    helpers.create(server.s3(), data=VALUES)
    array = zarr.open_array(through_s3fs(server.s3(), **more), zarr_format=3)
    server.take_log()
    array[0, 0] = -1
    (put,) = [request for request in server.log if request.method == "PUT"]
    assert put.if_version and header in put.signature


def test_gcsfs_lends_its_own_login(server):
    from google.oauth2.credentials import Credentials

    helpers.create(server.gcs(), data=VALUES)
    fs = gcsfs.GCSFileSystem(
        token=Credentials("lent"), endpoint_url=server.address, requester_pays="payer"
    )
    store = zarr.storage.FsspecStore(fs, path=server.gcs()[0].removeprefix("gs://"))
    server.take_log()
    shardwise.open_array(store, "r+")[0, 0] = -1
    assert {it.signature for it in server.log} == {"Bearer lent"}
    assert {it.headers["x-goog-user-project"] for it in server.log} == {"payer"}


def test_adlfs(azure):
    url, options = azure
    helpers.create(azure, data=VALUES)
    text = "AccountName={account_name};AccountKey={account_key};BlobEndpoint={endpoint}"
    given = {"connection_string": text.format(**options), "skip_instance_cache": True}
    store = zarr.storage.FsspecStore.from_url(url, given)
    assert not is_adapted(store)
    shardwise.open_array(store, "r+")[0, 0] = -1
    assert helpers.reopen(azure)[0, :2].tolist() == [-1, 2]


def test_a_subclass_keeps_its_own_behaviour(tmp_path):
    class Inverted(LocalStore):
        async def set(self, key, value):
            await super().set(key[::-1], value)

        async def get(self, key, *arguments, **named):
            return await super().get(key[::-1], *arguments, **named)

    array = create(Inverted(tmp_path))
    array[...] = VALUES
    assert_array_equal(array[1:], VALUES[1:])
    assert (tmp_path / "0/1/c").exists()


@pytest.mark.usefixtures("steady")
def test_an_adapted_store_is_read_by_ranges_and_on_its_own_loop(server):
    helpers.create(server.s3(), shape=(256, 256), chunks=32, shards=256, compressors=None)[:] = 1
    store = WrapperStore(through_s3fs(server.s3()))
    with lenient(max_overfetch=1):
        array = zarr.open_array(store, mode="r")
    server.take_log()
    assert array[:32, :32].all()
    sizes = [request.sent for request in server.log if "/c/" in request.key]
    assert sizes == [64 * 16 + 4, 32 * 32 * 4, 64 * 16 + 4]


def test_zarrs_async_api_on_a_loop_of_the_users(s3):
    async def program():
        store = WrapperStore(through_s3fs(s3, asynchronous=True))
        array = await zarr.api.asynchronous.open_array(store=store, mode="r+")
        with zarr.config.set({"codec_pipeline.single_writer": True}):
            await array.setitem((0, 0), -1)
        return await array.getitem((0, slice(2)))

    helpers.create(s3, data=VALUES)
    assert asyncio.run(program()).tolist() == [-1, 2]


def test_a_call_keeps_its_route_when_another_loop_uses_the_array(tmp_path, monkeypatch):
    """Else it would wait for reads that were merged on a loop that is not its own."""
    create(tmp_path)[...] = VALUES
    array, loops = zarr.open_array(tmp_path), []
    leads_to, read = Location.leads_to, BoundArray.read

    def interrupted(route, *arguments):
        monkeypatch.setattr(Location, "leads_to", leads_to)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, array.async_array.getitem((0, 0))).result()
        return leads_to(route, *arguments)

    def noted(route, *arguments):
        loops.append((route, asyncio.get_running_loop()))
        return read(route, *arguments)

    monkeypatch.setattr(BoundArray, "read", noted)
    assert array[0, 0] == 1
    monkeypatch.setattr(Location, "leads_to", interrupted)
    assert array[0, 1] == 2
    assert len(set(loops)) == len(dict(loops)) and len({loop for _, loop in loops}) == 2


def test_a_zip_file(tmp_path):
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        create(store)[...] = VALUES
    with ZipStore(tmp_path / "a.zip") as store:
        assert_array_equal(read_by_stock(store), VALUES)
        assert_array_equal(zarr.open_array(store, mode="r")[3:, 1], VALUES[3:, 1])
        assert_array_equal(shardwise.open_array(store)[3:, 1], VALUES[3:, 1])


def test_our_own_api_takes_any_store_of_zarrs(tmp_path):
    store = MemoryStore()
    group = shardwise.create_group(store)
    array = group.create_array("a/b", data=VALUES, chunks=2, shards=4)
    assert_array_equal(read_by_stock(store, path="a/b"), VALUES)
    assert (group.keys(), len(array.stored_chunks())) == (["a"], 16)
    with pytest.raises(StoreError, match="single_writer"):
        array[0, 0] = -1
    shardwise.open_array(StorePath(store, "a/b"), "r+", single_writer=True)[0, 0] = -1
    assert pickle.loads(pickle.dumps(array))[0, :2].tolist() == [-1, 2]
    with pytest.raises(ReadOnlyError):
        shardwise.open(store.with_read_only(True), "r+")
    shardwise.convert(store, tmp_path / "copy", verify=True)
    assert_array_equal(read_by_stock(tmp_path / "copy", path="a/b"), array[...])
    del group["a"]
    assert [*store._store_dict] == ["zarr.json"]


def test_a_failure_of_the_store_is_not_the_fill_value():
    class Failing(WrapperStore):
        async def get(self, key, *arguments, **named):
            if key.startswith("c/"):
                raise PermissionError("no chunks today")
            return await super().get(key, *arguments, **named)

    with pytest.raises(PermissionError, match="no chunks today"):
        np.asarray(create(Failing(MemoryStore())))


@pytest.mark.parametrize("make", ["obstore", "s3fs"])
def test_a_store_stays_with_the_endpoint_that_it_took_from_the_environment(
    server, s3, monkeypatch, make
):
    url, options = s3
    helpers.create(s3, data=VALUES)
    for name in "access_key_id", "secret_access_key", "region":
        monkeypatch.setenv(f"AWS_{name.upper()}", options[name])
    monkeypatch.setenv("AWS_ENDPOINT_URL", options["endpoint"])
    if make == "obstore":
        array = zarr.open_array(through_obstore((url, None)), mode="r+")
    else:
        array = zarr.open_array(url, mode="r+", storage_options={"skip_instance_cache": True})
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.address)
    assert_array_equal(array[...], VALUES)
    with pytest.raises(shardwise.StoreError, match="variables for endpoints or keys changed"):
        array[0, 0] = -1
    assert not server.log


def test_a_path_on_a_web_host_is_escaped_once(server):
    helpers.create(server.s3("data/u v"), data=VALUES)
    assert_array_equal(zarr.open_array(server.http()[0], path="u%20v", mode="r")[...], VALUES)


def test_azure(azure):
    store = through_obstore(azure)
    assert not is_adapted(store)
    array = create(store)
    array[...], array[0, 0] = VALUES, 1
    assert_array_equal(helpers.reopen(azure)[...], VALUES)
