"""One adapter per library: open an existing array, then read, read a batch, or write.

`where` is a folder or a `Remote`. Every S3 client is given a loopback endpoint and dummy keys, so
it pays for signing as it would on a real bucket, and never looks for the user's credentials.
"""

import asyncio
import os
import threading
import time
from typing import ClassVar, NamedTuple

import obstore.store
import tensorstore
import zarr
import zarrista
import zarrista.store
from zarr.core.sync import sync

import shardwise.zarr
from benchmarks.servers import ACCESS_KEY, SECRET_KEY
from shardwise.concurrency import runtime

TUNED, WIDE = 128, 256  # requests in flight, for the peers with these words in their names
ZARR_TUNED = {"async.concurrency": TUNED}
FUSED = "zarr.core.codec_pipeline.FusedCodecPipeline"


class Remote(NamedTuple):
    """The array `s3://data/array` on a port of this machine."""

    port: int
    tls: bool = False

    @property
    def endpoint(self) -> str:
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    def options(self) -> dict:
        return {
            "endpoint": self.endpoint,
            "region": "us-east-1",
            "access_key_id": ACCESS_KEY,
            "secret_access_key": SECRET_KEY,
            "client_options": {"allow_http": True},
        }

    def bucket(self):
        return obstore.store.S3Store("data", prefix="array", **self.options())


class Client:
    options: ClassVar[dict] = {}
    """For shardwise, where a case tells the peers the same."""

    def read(self, array, selection):
        return array[selection]

    def read_points(self, array, selection):
        return self.read(array.vindex, selection)

    def write(self, array, value):
        array[...] = value

    def loop_cpu(self) -> float | None:
        """The CPU seconds so far of the library's one I/O thread, if it is known to have one."""
        return None


class Shardwise(Client):
    """The product, with nothing tuned."""

    def open(self, where, mode: str):
        if isinstance(where, Remote):
            options = self.options | {"storage_options": where.options()}
            return shardwise.open_array("s3://data/array", mode, **options)
        return shardwise.open_array(where, mode)

    def read_many(self, array, selections):
        return array.read_many(selections)

    def loop_cpu(self) -> float:
        async def own_time() -> float:
            return time.thread_time()

        return runtime.current().block(own_time())


class Zarr(Client):
    def __init__(self, settings: dict) -> None:
        zarr.config.set(settings)

    def open(self, where, mode: str):
        if isinstance(where, Remote):
            where = zarr.storage.ObjectStore(where.bucket(), read_only=mode == "r")
        return zarr.open_array(where, mode=mode, zarr_format=3)

    def read_many(self, array, selections):
        limit = zarr.config.get("async.concurrency")
        return sync(gather(array.async_array.getitem, selections, limit))


class ZarrOnShardwise(Zarr):
    def __init__(self) -> None:
        super().__init__(ZARR_TUNED)  # for `read_many`, which is zarr's own
        shardwise.zarr.enable()


class Tensorstore(Client):
    """Given a limit of requests in flight, it also gets a cache that only `fresh` revalidates."""

    def __init__(self, limit: int | None = None, fresh: bool = False) -> None:
        # Its spec has no place for keys.
        os.environ.update(AWS_ACCESS_KEY_ID=ACCESS_KEY, AWS_SECRET_ACCESS_KEY=SECRET_KEY)
        os.environ.pop("AWS_SESSION_TOKEN", None)
        self.context = {"file_io_sync": False}  # as for the other libraries
        self.spec = {"driver": "zarr3"}
        if limit:
            self.context["s3_request_concurrency"] = {"limit": limit}
            self.context["cache_pool"] = {"total_bytes_limit": 1 << 30}
            self.spec["recheck_cached_data"] = fresh or "open"

    def open(self, where, mode: str):
        kvstore = {"driver": "file", "path": where}
        if isinstance(where, Remote):
            kvstore = {
                "driver": "s3",
                "bucket": "data",
                "path": "array",
                "endpoint": where.endpoint,
                "aws_region": "us-east-1",
                "aws_credentials": {"type": "environment"},
            }
        return tensorstore.open(self.spec | {"kvstore": kvstore, "context": self.context}).result()

    def read(self, array, selection):
        return array[selection].read().result()

    def read_many(self, array, selections):
        with tensorstore.Batch() as batch:
            futures = [array[selection].read(batch=batch) for selection in selections]
        return [future.result() for future in futures]

    def write(self, array, value):
        array.write(value).result()


class Zarrista(Client):
    def __init__(self) -> None:
        self.thread = threading.local()

    def finish(self, start):
        async def run():
            return await start()

        if not hasattr(self.thread, "loop"):
            self.thread.loop = asyncio.new_event_loop()
        return self.thread.loop.run_until_complete(run())

    def open(self, where, mode: str):
        if isinstance(where, Remote):
            return self.finish(lambda: zarrista.AsyncArray.open(where.bucket()))
        return zarrista.Array.open(zarrista.store.FilesystemStore(where))

    def read(self, array, selection):
        return self.read_many(array, [selection])[0]

    def read_many(self, array, selections):
        if isinstance(array, zarrista.Array):
            return [array[selection].to_numpy() for selection in selections]

        async def one(selection):
            return (await array[selection]).to_numpy()

        return self.finish(lambda: gather(one, selections, TUNED))

    def write(self, array, value):
        if isinstance(array, zarrista.Array):
            array.store_array_subset(array.subset_all, value)
        else:
            self.finish(lambda: array.store_array_subset(array.subset_all, value))


async def gather(read, selections, limit: int) -> list:
    gate = asyncio.Semaphore(limit)

    async def one(selection):
        async with gate:
            return await read(selection)

    return await asyncio.gather(*map(one, selections))


CLIENTS = {
    "shardwise": Shardwise,
    "zarr": lambda: Zarr({}),
    "zarr-tuned": lambda: Zarr(ZARR_TUNED),
    "zarr-fused": lambda: Zarr(ZARR_TUNED | {"codec_pipeline.path": FUSED}),
    "zarr-on-shardwise": ZarrOnShardwise,
    "zarrs": lambda: Zarr(ZARR_TUNED | {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}),
    "tensorstore": Tensorstore,
    "tensorstore-tuned": lambda: Tensorstore(TUNED),
    "tensorstore-wide": lambda: Tensorstore(WIDE),
    "tensorstore-fresh": lambda: Tensorstore(TUNED, fresh=True),
    "zarrista": Zarrista,
}
