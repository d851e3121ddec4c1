"""What both transports must do, on every server that we have."""

import datetime
import functools
import uuid
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import zarr
from azure.storage.blob import generate_container_sas
from numpy.testing import assert_array_equal

from shardwise import errors
from shardwise.concurrency.tuning import Rule
from tests.support.azurite import ACCOUNT, KEY
from tests.support.s3_servers import BUCKET
from tests.support.tuning import restoring, tune
from tests.traffic.helpers import DATA, fetch, opened, paths
from tests.writing.helpers import counting, files, reopen

BUCKETS = ["minio", "seaweedfs", "azure-key", "azure-sas", "s3", "s3-tls", "gcs"]
SWITCHED_OFF = "the store has no lean path"


class Host(NamedTuple):
    """A place, and how to change it without shardwise."""

    place: tuple
    put: Callable
    delete: Callable


@functools.cache
def client_of(server):
    return server.client()


def s3_host(server, name):
    client = client_of(server)
    return Host(
        (f"s3://{BUCKET}/{name}", server.options),
        lambda key, data: client.put_object(Bucket=BUCKET, Key=f"{name}/{key}", Body=data),
        lambda key: client.delete_object(Bucket=BUCKET, Key=f"{name}/{key}"),
    )


def azure_host(server, name, by_sas):
    container, options = client_of(server).get_container_client(BUCKET), dict(server.options)
    if by_sas:
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
        sas = generate_container_sas(ACCOUNT, BUCKET, KEY, permission="r", expiry=expiry)
        options |= {"account_key": None, "sas_key": sas}
    return Host(
        (f"az://{BUCKET}/{name}", options),
        lambda key, data: container.upload_blob(f"{name}/{key}", data, overwrite=True),
        lambda key: container.delete_blob(f"{name}/{key}"),
    )


@pytest.fixture(params=[*BUCKETS, "nginx", "http"])
def host(request, cheap_handshakes):
    kind, name, get = request.param, uuid.uuid4().hex, request.getfixturevalue
    if kind in ("minio", "seaweedfs"):
        get(kind)  # which skips if the program is missing
        return s3_host(get("s3_server" if kind == "minio" else "seaweedfs_server"), name)
    if kind.startswith("azure"):
        return azure_host(get("azurite"), name, kind == "azure-sas")
    if kind == "nginx":
        server = get("nginx")
        place, delete = (f"{server.address}/{name}", None), server.delete
    else:
        server = get("tls_server" if kind == "s3-tls" else "server")
        place, delete = getattr(server, kind.removesuffix("-tls"))(name), server.objects.pop
    if kind == "s3-tls":
        place[1]["client_options"] = {"root_certificate": server.certificate}
    return Host(
        place,
        lambda key, data: server.put(f"{name}/{key}", data),
        lambda key: delete(f"{name}/{key}"),
    )


@pytest.fixture(params=["lean", SWITCHED_OFF], ids=["lean", "general"])
def path(request):
    if request.param != "lean":
        tune(without={Rule.LEAN})
    return request.param


@pytest.fixture
def store(host):
    store = opened(host.place)
    store.route().endpoint.avoids_lean.clear()  # other tests have used that server too
    return store


def first_tried(store):
    """The path that requests took first. The lean one hands over what is not a plain answer."""
    (path,) = paths(store) & {"lean", SWITCHED_OFF}
    return path


async def test_ranges_and_suffixes_are_slices(host, store, path):
    host.put("k", DATA)
    info = await store.head("k")
    assert info.size == len(DATA) and info.version
    spans = [(0, 1), (10, 20), (0, 1000), (999, 1000), (990, 2000), (0, 5000)]
    for start, stop in [*spans, (-1, None), (-68, None), (-1000, None), (-5000, None)]:
        for pin in None, info.version:
            reply = await store.read("k", start, stop, version=pin)
            assert (reply.info, reply.start) == (info, slice(start, stop).indices(1000)[0])
            assert bytes(await reply.read()) == DATA[start:stop]
    assert await store.read_ranges("k", spans) == [DATA[slice(*span)] for span in spans]
    assert paths(store) == {path}


@pytest.mark.parametrize("data", [DATA, b""], ids=["past the end", "empty"])
async def test_a_range_without_bytes_is_empty_and_leaves_the_path_as_it_was(
    host, store, path, data
):
    host.put("k", data)
    info = await store.head("k")
    assert info.size == len(data)
    for span in [(1000, 1001), (5000, 6000), (7, 7)] + [(0, 10), (-68, None)] * (not data):
        for pin in None, info.version:
            reply = await store.read("k", *span, version=pin)
            assert (reply.info, bytes(await reply.read())) == (info, b"")
    assert first_tried(store) == path
    host.put("k", DATA)
    await (later := opened(host.place)).head("k")
    assert await fetch(later) + await fetch(later, "k", -5, None) == DATA + DATA[-5:]
    assert paths(later) == {path}


async def test_odd_keys(host, store, path):
    keys = ["a b", "a+b", "a%20b", "100%", "é/日本", "a?b#c", "a&b=c;d", "~(a)'*!,:@$"]
    for key in keys:
        host.put(key, key.encode())
    for key in keys:
        assert await fetch(store, key) == key.encode()
        assert (await store.head(key)).size == len(key.encode())
    is_signed_wrongly = path == "lean" and host.place[1] and host.place[1].get("account_key")
    assert paths(store) == {"no URL could be signed" if is_signed_wrongly else path}


async def test_a_missing_key(host, store, path):
    host.put("near", DATA)
    for read in fetch(store), fetch(store, "k", -68, None), store.head("k"):
        with pytest.raises(errors.NotFoundError, match="/k: not found"):
            await read
    assert paths(store) == {path}


@pytest.mark.parametrize("host", [it for it in BUCKETS if it != "azure-sas"], indirect=True)
async def test_a_missing_bucket_is_not_a_missing_key(host, path):
    url, options = host.place
    store = opened((f"{url.partition('//')[0]}//no-such-bucket/data", options))
    with pytest.raises(errors.StoreError, match="the bucket does not exist") as caught:
        await fetch(store)
    assert not isinstance(caught.value, errors.NotFoundError)
    assert first_tried(store) == path


async def test_a_pin_fails_once_the_object_has_changed_or_gone(host, store, path):
    host.put("k", DATA)
    old = (await store.head("k")).version
    host.put("k", DATA[::-1])
    new = (await store.head("k")).version
    assert await fetch(store, version=new) == DATA[::-1]
    for span in (10, 20), (-68, None):
        with pytest.raises(errors.ConflictError):
            await fetch(store, "k", *span, version=old)
    host.delete("k")
    with pytest.raises(errors.ConflictError):
        await fetch(store, version=new)
    assert paths(store) == {path}


async def test_both_give_the_same_version(host, store):
    async def infos(store):
        return {await store.head("k"), (await store.read("k", 5, 9)).info}

    host.put("k", DATA)
    with restoring():
        tune(without={Rule.LEAN})
        (info,) = await infos(general := opened(host.place))
    assert await infos(store) == {info}
    assert (paths(store), paths(general)) == ({"lean"}, {SWITCHED_OFF})


@pytest.mark.parametrize("etags", ["weak", "unquoted", "dated", None])
async def test_both_give_the_same_version_on_odd_web_hosts(server, etags):
    server.etags, server.second = etags, 100
    server.put("data/k", DATA)
    server.second = 200
    info = await (lean := opened(server.http())).head("k")
    assert info.version and await fetch(lean, version=info.version) == DATA
    tune(without={Rule.LEAN})
    assert await opened(server.http()).head("k") == info and paths(lean) == {"lean"}


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    """The values and files of a sharded array and a plain one, each with an absent object."""
    folder, values = tmp_path_factory.mktemp("arrays"), counting((16, 16))
    values[8:, 8:] = 0
    zarr.create_array(folder / "sharded", data=values, chunks=(2, 2), shards=(8, 8))
    zarr.create_array(folder / "plain", data=values, chunks=(8, 8))
    return values, files(folder)


def test_arrays_of_shards_and_of_whole_objects(host, store, path, arrays):
    (url, options), (values, stored) = host.place, arrays
    for key, data in stored.items():
        host.put(key, data)
    for name in "sharded", "plain":
        array = reopen((f"{url}/{name}", options), "r", cache_bytes=0, max_overfetch=1)
        for selection in np.s_[3, 5], np.s_[::5, 1::6], np.s_[...]:
            assert_array_equal(array[selection], values[selection])
        assert paths(array) == {path}
