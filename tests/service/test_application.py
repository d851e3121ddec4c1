"""The service inside someone's own aiohttp server."""

import asyncio
import contextlib

import numpy as np
import pytest
import zarr
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

import shardwise
from shardwise.errors import InvalidArgumentError
from tests.service import team

VALUES = np.random.default_rng(0).integers(0, 9999, (600, 600), "u2")


@web.middleware
async def stamp(request, handler):
    response = await handler(request)
    if not response.prepared:
        response.headers["X-Theirs"] = "yes"
    return response


@contextlib.asynccontextmanager
async def hosting(apps):
    """Applications by their prefix."""
    own = apps.pop("", None) or web.Application(middlewares=[stamp])
    for prefix, app in apps.items():
        own.add_subapp(prefix, app)
    async with TestClient(TestServer(own, host="127.0.0.1")) as client:
        yield client


@pytest.fixture
def folder(tmp_path):
    zarr.create_array(tmp_path, data=VALUES, chunks=(100, 100), shards=(600, 600))
    return tmp_path


@pytest.mark.parametrize("prefix", ["", "/lab/data"])
@pytest.mark.parametrize("kind", ["disk", "s3"])
async def test_it_runs_alone_or_below_a_prefix(folder, server, prefix, kind):
    server.load(folder, "data")
    url, options = server.s3() if kind == "s3" else (folder, None)
    app = shardwise.service.application({"é x": url}, storage_options=options, token="sesame")
    async with hosting({prefix: app}) as client:
        assert (await client.get(f"{prefix}/raw/é x/zarr.json")).status == 401
        shared = await client.get(f"{prefix}/share/é x", headers={"Authorization": "Bearer sesame"})
        base = f"{client.make_url(prefix)}{(await shared.json())['prefix']}"
        for route in "raw", "flat":
            array = await shardwise.aio.open_array(f"{base}/{route}/é x")
            assert (await array.read() == VALUES).all()
        here = base.removeprefix(str(client.make_url("")))
        assert await (await client.get(f"{here}/slice/é x?format=raw")).read() == VALUES.tobytes()
        head = await client.head(f"{here}/raw/é x/c/0/0")
        assert head.content_length == (folder / "c/0/0").stat().st_size
        assert ("X-Theirs" in head.headers) == bool(prefix)
        page = await client.get(prefix)
        assert page.url.path == f"{prefix}/" and "<title>shardwise" in await page.text()
        assert (await client.get(f"{prefix}/readyz")).status == 200


async def test_two_of_them_beside_the_blocking_api(tmp_path):
    config = team.write_config(tmp_path)
    memory = shardwise.create_array("memory://embedded", data=[1, 2], overwrite=True)
    apps = {
        "/one": await asyncio.to_thread(shardwise.service.application, config=config),
        "/two": shardwise.service.application({"brain": memory.url}),
    }
    async with hosting(apps) as client:
        one = await client.get("/one/slice/brain/a?format=json", headers=team.bearer("imaging"))
        assert await one.json() == team.VALUES.tolist()
        assert await (await client.get("/two/slice/brain?format=json")).json() == [1, 2]
        assert (await client.get("/two/catalog", headers={"Host": "rebound.test"})).status == 403
        blocking = await asyncio.to_thread(shardwise.open, str(client.make_url("/two/raw/brain")))
        assert (await asyncio.to_thread(blocking.read)).tolist() == memory[:].tolist()


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({}, "give mounts"),
        ({"mounts": "s3://bucket"}, "give mounts"),
        ({"mounts": {"a/b": "."}}, "one part"),
        ({"mounts": {"a": "."}, "token": " "}, "token"),
        ({"mounts": {"a": "."}, "max_age": -1}, "max_age"),
        ({"mounts": {"a": "."}, "cors": "example.org"}, "no origin"),
    ],
)
def test_bad_arguments(arguments, told):
    with pytest.raises(InvalidArgumentError, match=told):
        shardwise.service.application(**arguments)
