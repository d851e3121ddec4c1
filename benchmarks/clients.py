"""One adapter per library: open an existing array, then read, read a batch, or write.

`where` is a folder, a `Remote`, or what `in_memory` gave. Every S3 client gets a loopback
endpoint, and dummy credentials or no signing, so that none looks for credentials anywhere.
"""

import asyncio
import json
import threading
import uuid
from typing import NamedTuple

import numpy as np
import obstore.store
import tensorstore
import zarr
import zarrista
import zarrista.store
from zarr.core.buffer.cpu import Buffer
from zarr.core.sync import sync

import shardwise
from benchmarks.servers import ACCESS_KEY, SECRET_KEY

TUNED = 128  # requests in flight for the "tuned" peers


class Remote(NamedTuple):
    """The array `s3://data/array` on a port of this machine."""

    port: int
    signed: bool = False

    def options(self) -> dict:
        keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
        return {
            "endpoint": f"http://127.0.0.1:{self.port}",
            "region": "us-east-1",
            "client_options": {"allow_http": True},
        } | (keys if self.signed else {"skip_signature": True})

    def bucket(self):
        return obstore.store.S3Store("data", prefix="array", **self.options())


class Client:
    def read(self, array, selection):
        return array[selection]

    def read_points(self, array, selection):
        return self.read(array.vindex, selection)

    def write(self, array, value):
        array[...] = value


class Shardwise(Client):
    """The product, with nothing tuned."""

    def in_memory(self, metadata: bytes):
        url = f"memory://{uuid.uuid4().hex}"
        asyncio.run(shardwise.open_store(url).write("zarr.json", metadata))
        return url

    def open(self, where, mode: str):
        if isinstance(where, Remote):
            return shardwise.open_array("s3://data/array", mode, storage_options=where.options())
        return shardwise.open_array(where, mode)

    def read_many(self, array, selections):
        return array.read_many(selections)


class Zarr(Client):
    def __init__(self, settings: dict) -> None:
        zarr.config.set(settings)

    def in_memory(self, metadata: bytes):
        return zarr.storage.MemoryStore({"zarr.json": Buffer.from_bytes(metadata)})

    def open(self, where, mode: str):
        if isinstance(where, Remote):
            where = zarr.storage.ObjectStore(where.bucket(), read_only=mode == "r")
        return zarr.open_array(where, mode=mode, zarr_format=3)

    def read_many(self, array, selections):
        limit = zarr.config.get("async.concurrency")
        return sync(gather(array.async_array.getitem, selections, limit))


class Tensorstore(Client):
    """Tuned, it has more requests in flight, and a cache that is never checked for staleness."""

    def __init__(self, tuned: bool = False) -> None:
        self.context = {"file_io_sync": False}  # as for the other libraries
        self.spec = {"driver": "zarr3"}
        if tuned:
            self.context["s3_request_concurrency"] = {"limit": TUNED}
            self.context["cache_pool"] = {"total_bytes_limit": 1 << 30}
            self.spec["recheck_cached_data"] = "open"

    def in_memory(self, metadata: bytes):
        context = tensorstore.Context(self.context)
        tensorstore.KvStore.open("memory://", context=context).result()["zarr.json"] = metadata
        return context

    def open(self, where, mode: str):
        if isinstance(where, tensorstore.Context):
            return tensorstore.open(self.spec | {"kvstore": "memory://"}, context=where).result()
        kvstore = {"driver": "file", "path": where}
        if isinstance(where, Remote):
            kvstore = {
                "driver": "s3",
                "bucket": "data",
                "path": "array",
                "endpoint": f"http://127.0.0.1:{where.port}",
                "aws_region": "us-east-1",
                "aws_credentials": {"type": "environment" if where.signed else "anonymous"},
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

    def in_memory(self, metadata: bytes):
        store = zarrista.store.MemoryStore()
        zarrista.Array.from_metadata(json.loads(metadata), store).store_metadata()
        return store

    def open(self, where, mode: str):
        if isinstance(where, Remote):
            return self.finish(lambda: zarrista.AsyncArray.open(where.bucket()))
        if isinstance(where, str):
            where = zarrista.store.FilesystemStore(where)
        return zarrista.Array.open(where)

    def read(self, array, selection):
        return self.read_many(array, [selection])[0]

    def read_many(self, array, selections):
        if isinstance(array, zarrista.Array):
            return [array[selection].to_numpy() for selection in selections]

        async def one(selection):
            return (await array[selection]).to_numpy()

        return self.finish(lambda: gather(one, selections, TUNED))

    def write(self, array, value):
        value = np.full(array.shape, value, "uint8") if np.isscalar(value) else value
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


PIPELINE = "codec_pipeline.path"
CLIENTS = {
    "shardwise": Shardwise,
    "zarr": lambda: Zarr({}),
    "zarr-tuned": lambda: Zarr({"async.concurrency": TUNED}),
    "zarr-fused": lambda: Zarr({PIPELINE: "zarr.core.codec_pipeline.FusedCodecPipeline"}),
    "zarrs": lambda: Zarr({PIPELINE: "zarrs.ZarrsCodecPipeline"}),
    "tensorstore": Tensorstore,
    "tensorstore-tuned": lambda: Tensorstore(tuned=True),
    "zarrista": Zarrista,
}
