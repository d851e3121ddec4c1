"""What the service keeps for all its clients, counted in requests to the store."""

import asyncio
import itertools
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import shardwise
from shardwise.concurrency import runtime
from shardwise.concurrency.budget import Budget
from shardwise.concurrency.tuning import Rule
from shardwise.engine.options import Options
from shardwise.nodes.finding import find
from shardwise.service.datasets import nodes as open_nodes
from shardwise.service.datasets.nodes import MOST_NODES, OpenNodes
from shardwise.service.datasets.objects import WHOLE, CachedObjects
from shardwise.storage.opening import resolve
from shardwise.storage.versions import ReadOptions
from tests.service.conftest import STEADY
from tests.service.running import Running, s3_environment, until
from tests.support.tuning import tune

DATA = random.Random(0).randbytes(100_000)
ASKS = {
    "raw": ("c/0/0", {"Range": "bytes=0-3"}),
    "flat": ("c/0/0", {}),
    "slice": ("?select=:2,:2&format=raw", {}),
}


def fetched(requests):
    return sum(request.sent for request in requests if "/c/" in request.key)


@pytest.mark.parametrize("mount", ["s3", "web"])
@pytest.mark.parametrize("route", ASKS)
def test_bytes_are_fetched_once_and_are_never_stale(place, mount, route):
    (rest, headers), values = ASKS[route], place.array()
    first = place.get(route, mount, rest, **headers)
    assert first.body == values[:2, :2].tobytes()
    assert fetched(place.requests())
    assert place.get(route, mount, rest, **headers).body == first.body
    again = place.get(route, mount, rest, If_None_Match=first.headers["ETag"], **headers)
    assert again.status == 304
    assert not fetched(place.requests())

    place.array(values + 100, chunks=(2, 2), shards=(8, 8), compressors=None)
    assert place.get(route, mount, rest, **headers).body == (values + 100)[:2, :2].tobytes()
    del place.upstream.objects[f"{place.prefix}/c/0/0"]
    gone = place.get(route, mount, rest, **headers)
    assert gone.body == bytes(4) if route == "slice" else gone.status == 404


@pytest.mark.parametrize("route", ["raw", "flat", "slice"])
def test_many_clients_at_once_cause_one_fetch(place, route):
    values = np.frombuffer(DATA * 8, "u1")
    place.array(values, chunks=(len(DATA),), shards=values.shape, compressors=None)
    rest = f"?select=:{len(DATA)}&format=raw" if route == "slice" else "c/0"
    headers = {"Range": f"bytes=0-{len(DATA) - 1}"} if route == "raw" else {}
    place.upstream.latency = 0.1
    with ThreadPoolExecutor(12) as pool:
        answers = [*pool.map(lambda _: place.get(route, "s3", rest, **headers), range(12))]
    assert [answer.body for answer in answers] == [DATA] * 12
    assert len(DATA) <= fetched(place.requests()) < 2 * len(DATA)


def test_many_clients_at_once_cause_one_fetch_with_a_cache_on_disk(server, tmp_path):
    server.put("data/object", DATA)
    server.latency, store = 0.05, resolve(*server.s3())

    async def read_together():
        options = ReadOptions(cache_dir=str(tmp_path), has_many_readers=True)
        objects = CachedObjects(store, options, Budget(64 << 20))
        replies = await asyncio.gather(*(objects.read("object", WHOLE, bool) for _ in range(12)))
        return [bytes(await reply.read()) for reply in replies]

    tune(without={Rule.HEDGE})
    assert runtime.current().block(read_together()) == [DATA] * 12
    assert [request.method for request in server.log].count("GET") == 1


@pytest.mark.parametrize("mount", ["s3", "web"])
@pytest.mark.parametrize("routes", [*itertools.permutations(ASKS)], ids="-".join)
def test_the_routes_fetch_each_byte_once_between_them(place, mount, routes):
    values = np.zeros(200 * len(DATA), "u1")  # a shard so large that it is never taken whole
    values[: 2 * len(DATA)] = np.frombuffer(DATA + DATA[::-1], "u1")
    place.array(values, chunks=(len(DATA),), shards=values.shape, compressors=None)
    shard, index = (place.folder / "c/0").read_bytes(), 16 * 200 + 4
    for route in routes:
        rest = f"?select=:{len(DATA)}&format=raw" if route == "slice" else "c/0"
        if route == "raw":  # as a client that knows shards
            assert place.get(route, mount, rest, Range=f"bytes=-{index}").body == shard[-index:]
        headers = {"Range": f"bytes=0-{len(DATA) - 1}"} if route == "raw" else {}
        assert place.get(route, mount, rest, **headers).body == DATA
    assert fetched(place.requests()) == index + len(DATA)


def test_neighbouring_planes_come_from_the_chunks_of_the_first(place):
    values = np.random.default_rng(0).integers(0, 256, (16, 128, 128), "u1")
    place.array(values, chunks=(16, 32, 32), shards=values.shape, compressors=None)
    for z in range(10):
        assert place.get("slice", "s3", f"?select={z}&format=raw").body == values[z].tobytes()
    assert fetched(place.requests()) < 1.3 * values.nbytes


def serve(server, *flags):
    service = Running(server.s3()[0], *flags, command=STEADY, env=s3_environment(server.address))
    until(lambda: service.get("/readyz").status == 200)
    return service


@pytest.fixture
def stored(server, tmp_path):
    values = np.frombuffer(DATA * 2, "u1")
    layout = {"chunks": (len(DATA),), "shards": values.shape, "compressors": None}
    zarr.create_array(tmp_path / "array", data=values, **layout)
    server.load(tmp_path / "array", "data")
    return server


def read_all_ways(service):
    assert service.get("/raw/data/c/0", Range="bytes=5-90004").body == DATA[5:90005]
    assert service.get("/flat/data/c/1").body == DATA
    assert service.get("/slice/data?select=:9&format=raw").body == DATA[:9]
    assert service.get("/raw/data/c/9").status == 404


def test_within_max_age_the_store_is_not_asked(stored):
    with serve(stored, "--max-age=600") as service:
        read_all_ways(service)
        stored.take_log()
        read_all_ways(service)
        assert stored.take_log() == []
        assert service.metric('cache_memory_bytes_total{mount="data"}') >= len(DATA)


def test_max_age_has_an_end(server):
    server.put("data/o", b"old")
    with serve(server, "--max-age=1") as service:
        assert service.get("/raw/data/o").body == b"old"
        server.put("data/o", b"new")
        until(lambda: service.get("/raw/data/o").body == b"new", 10)


def test_a_kept_chunk_has_the_etag_of_its_bytes(stored):
    with serve(stored, "--max-age=1") as service:
        (old,) = {service.get("/flat/data/c/0").headers["ETag"] for _ in range(4)}
        stored.put("data/c/0", b"new" + stored.objects["data/c/0"].data[3:])
        until(lambda: service.get("/flat/data/c/0").body.startswith(b"new"), 10)
        (new,) = {service.get("/flat/data/c/0").headers["ETag"] for _ in range(4)}
        assert new != old


@pytest.mark.parametrize("shards", [None, (4, 4)])
@pytest.mark.parametrize("path", ["", "a"])
def test_new_metadata_never_meets_old_chunks(server, tmp_path, path, shards):
    values = np.arange(16, dtype="u1").reshape(4, 4)
    server.put("data/zarr.json", b"{}")
    with serve(server, "--max-age=600") as service:
        for chunks in (2, 4), (4, 2):
            layout = {"chunks": chunks, "shards": shards, "compressors": None}
            zarr.create_array(tmp_path, name=path, data=values, overwrite=True, **layout)
            server.load(tmp_path, "data")
            top = zarr.open(f"{service.url}/flat/data", mode="r", zarr_format=3)
            assert (top[path] if path else top)[:].tolist() == values.tolist()


def test_a_local_zip_needs_no_cache_folder(stored, tmp_path):
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "array")
    with Running(f"data={archive}", f"--cache-dir={tmp_path / 'cache'}") as service:
        read_all_ways(service)
    assert not [file for file in (tmp_path / "cache").rglob("*") if file.is_file()]


def test_without_a_cache_all_is_fetched_again(stored):
    with serve(stored, "--cache-bytes=0") as service:
        for _ in range(2):
            read_all_ways(service)
            assert fetched(stored.take_log()) >= 1.9 * len(DATA)


def test_a_cache_folder_serves_other_processes_and_may_be_damaged(stored, tmp_path):
    flag = f"--cache-dir={tmp_path / 'cache'}"
    with serve(stored, flag) as service:
        read_all_ways(service)
    stored.take_log()
    with serve(stored, flag, "--workers=2") as service:
        read_all_ways(service)
        assert not fetched(stored.take_log())
        until(lambda: service.metric('cache_disk_bytes_total{mount="data"}') >= 2.9 * len(DATA))
    files = [file for file in (tmp_path / "cache").rglob("*") if file.stat().st_size > 50_000]
    for file in files:
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
    with serve(stored, flag) as service:
        read_all_ways(service)
        assert fetched(stored.take_log()) >= 1.9 * len(DATA)


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_converted_zip_is_served_by_every_route_and_may_be_replaced(server, tmp_path, where):
    archive, token = tmp_path / "image.ozx", {"Authorization": "Bearer sesame"}

    def store(values):
        plain = tmp_path / "plain"
        zarr.create_array(plain, data=values, chunks=(16, 16), overwrite=True)
        shardwise.convert(plain, archive, levels="auto", overwrite=True)
        server.put("data/image.ozx", archive.read_bytes())

    def check(service, values):
        prefix = service.get("/share/image", **token).json()["prefix"]
        for route in "raw", "flat":
            image = zarr.open_group(f"{service.url}{prefix}/{route}/image", mode="r")
            assert sorted(image) == ["0", "1", "2"]
            np.testing.assert_array_equal(image["0"][:], values)
            assert service.get(f"/{route}/image/0/c/9/9", **token).status == 404
        assert service.get(f"{prefix}/slice/image/0?format=raw").body == values.tobytes()
        assert service.get(f"{prefix}/catalog/image").json()["members"] == ["0", "1", "2"]

    store(values := np.frombuffer(DATA[:4096], "u1").reshape(64, 64))
    url = archive if where == "disk" else f"{server.s3()[0]}/image.ozx"
    env = s3_environment(server.address) | {"SHARDWISE_TOKEN": "sesame"}
    with Running(f"image={url}", f"--cache-dir={tmp_path / 'cache'}", env=env) as service:
        until(lambda: service.get("/readyz").status == 200)
        check(service, values)
        check(service, values)
        store(~values)
        check(service, ~values)


@pytest.mark.parametrize("shards", [None, (4, 4)])
@pytest.mark.parametrize("ways", [("", "a"), ("a", "")], ids=["group-first", "array-first"])
def test_new_metadata_is_noticed_in_a_file_not_asked_for_before(server, tmp_path, ways, shards):
    values = np.arange(16, dtype="u1").reshape(4, 4)
    server.put("data/zarr.json", b"{}")
    with serve(server, "--max-age=600") as service:
        for path, chunks in zip(ways, [(2, 4), (4, 2)]):
            layout = {"chunks": chunks, "shards": shards, "compressors": None}
            zarr.create_array(tmp_path, name="a", data=values, overwrite=True, **layout)
            server.load(tmp_path, "data")
            node = zarr.open(f"{service.url}/flat/data/{path}", mode="r", zarr_format=3)
            assert (node if path else node["a"])[:].tolist() == values.tolist()


def test_new_metadata_is_noticed_after_its_array_was_dropped_from_memory(server, tmp_path):
    values = np.arange(16, dtype="u1").reshape(4, 4)

    def store(chunks):
        layout = {"chunks": chunks, "compressors": None, "overwrite": True}
        zarr.create_array(tmp_path, name="a", data=values, **layout)
        server.load(tmp_path, "data")

    store((2, 4))
    for number in range(MOST_NODES):
        server.put(f"data/other{number}/zarr.json", (tmp_path / "a" / "zarr.json").read_bytes())
    with serve(server, "--max-age=600") as service:
        assert service.get("/flat/data/a/c/0/0").body == values[:2].tobytes()
        store((4, 2))
        for number in range(MOST_NODES):
            service.get(f"/flat/data/other{number}/c/0/0")
        assert service.get("/flat/data/a/zarr.json").status == 200
        assert service.get("/flat/data/a/c/0/0").body == values[:, :2].tobytes()


def test_unchanged_metadata_leaves_the_cache_trusted(server, tmp_path):
    zarr.create_array(tmp_path, name="a", data=np.arange(4), chunks=(2,), shards=(4,))
    server.load(tmp_path, "data")
    with serve(server, "--max-age=600") as service:
        for _ in range(2):
            server.take_log()
            for key in "a/zarr.json", "zarr.json", "a/c/0":
                assert service.get(f"/flat/data/{key}").status == 200
        assert not [request for request in server.take_log() if "/c/" in request.key]


def test_metadata_that_was_under_way_during_a_change_is_not_kept(server, tmp_path, monkeypatch):
    def store(chunks):
        zarr.create_array(tmp_path, shape=(4,), dtype="u1", chunks=chunks, overwrite=True)
        server.load(tmp_path, "data")

    async def overtaken(folder):
        found = await find(folder)
        monkeypatch.undo()
        store((4,))
        nodes.invalidate()
        return found

    store((2,))
    nodes = OpenNodes(resolve(*server.s3()), Options.checked(writable=False, max_age=600))
    monkeypatch.setattr(open_nodes, "find", overtaken)
    loaded = [runtime.current().block(nodes.load(""))[1] for _ in range(2)]
    assert [array.metadata.chunks for array in loaded] == [(2,), (4,)]
