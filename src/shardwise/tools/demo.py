"""A first look: a sample is served on loopback as if from afar, read back and checked."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler
from numpy.typing import NDArray

from shardwise import aio
from shardwise.errors import CorruptDataError

SHAPE, SHARDS, CHUNKS = (256, 256, 256), (128, 128, 128), (16, 16, 16)
LATENCY = 0.03  # seconds
PATCHES, PATCH_SIDE = 40, 16


class DemoRead(NamedTuple):
    name: str
    requests: int
    bytes: int
    seconds: float


async def run() -> list[DemoRead]:
    """Runs the demo. Each step opens the array anew, with no cache, so none gains from another."""
    random = np.random.default_rng(0)
    volume = random.integers(0, 1024, SHAPE, np.uint16)
    corners = random.integers(0, np.subtract(SHAPE, PATCH_SIDE), (PATCHES, len(SHAPE))).tolist()
    patches = [tuple(slice(at, at + PATCH_SIDE) for at in corner) for corner in corners]
    with tempfile.TemporaryDirectory(prefix="shardwise-demo-") as folder:
        await aio.create_array(folder, data=volume, chunks=CHUNKS, shards=SHARDS)
        for file in Path(folder).rglob("*"):  # a file of this very second would be read twice
            os.utime(file, (time.time() - 60,) * 2)
        async with _serving(Path(folder)) as url:
            return [
                await _read("one plane", url, [[(100,)]], volume),
                await _read(f"{PATCHES} patches, one by one", url, [[p] for p in patches], volume),
                await _read(f"{PATCHES} patches, with read_many", url, [patches], volume),
            ]


async def _read(name: str, url: str, batches: list[list[Any]], volume: NDArray[Any]) -> DemoRead:
    array = await aio.open_array(url, cache_bytes=0)
    before, start = array.stats, time.perf_counter()
    results = [await array.read_many(batch) for batch in batches]
    seconds, after = time.perf_counter() - start, array.stats
    for batch, found in zip(batches, results, strict=True):
        for selection, values in zip(batch, found, strict=True):
            if not np.array_equal(values, volume[selection]):
                raise CorruptDataError(f"{url}: {selection} differs from what was written")
    return DemoRead(name, after.requests - before.requests, after.bytes - before.bytes, seconds)


@contextlib.asynccontextmanager
async def _serving(folder: Path) -> AsyncIterator[str]:
    @web.middleware
    async def delay(request: web.Request, handler: Handler) -> web.StreamResponse:
        await asyncio.sleep(LATENCY)
        return await handler(request)

    app = web.Application(middlewares=[delay])
    app.router.add_static("/sample.zarr", folder)
    runner = web.AppRunner(app)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/sample.zarr"
    finally:
        await runner.cleanup()
