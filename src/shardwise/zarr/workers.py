"""The plugin that chooses the pipeline on a dask cluster's workers, also those that join later."""

import asyncio
from typing import Any

from distributed import Client, WorkerPlugin

from shardwise.zarr.enabling import apply, current_settings


class Pipeline(WorkerPlugin):
    name = "shardwise.zarr"

    def __init__(self) -> None:
        self._settings = current_settings()

    def setup(self, worker: Any) -> None:
        apply(self._settings)


async def dask_setup(client: Any) -> None:
    """Registers the plugin. dask calls this for each new client, while that starts."""
    await client._register_worker_plugin(Pipeline(), Pipeline.name, idempotent=False)  # noqa: SLF001


def reach_open_clients() -> None:
    clients: Any = Client._instances  # noqa: SLF001  # the default client is only one of them
    for client in [client for client in clients if client.status == "running"]:
        if client.asynchronous:
            asyncio.run_coroutine_threadsafe(dask_setup(client), client.loop.asyncio_loop)
        else:
            client.register_plugin(Pipeline())
