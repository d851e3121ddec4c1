"""Whether every store has answered once, so that a wrong name or key stops a rollout."""

import asyncio
from collections.abc import Callable, Mapping

from shardwise.concurrency.waiting import cancel_all
from shardwise.service.datasets.folders import check_holds_something
from shardwise.service.datasets.mounts import Mount
from shardwise.service.failures import explain

PAUSE = 2  # seconds between attempts


class Readiness:
    """Neither an outage nor a reload undoes it: that would hit all replicas and all data sets."""

    def __init__(self, timeout: float, log: Callable[..., None]) -> None:
        self._timeout, self._log, self._was_ready = timeout, log, False
        self._probes: dict[Mount, asyncio.Task[None]] = {}

    @property
    def is_ready(self) -> bool:
        probes = self._probes.values()
        self._was_ready |= bool(probes) and all(probe.done() for probe in probes)
        return self._was_ready

    def watch(self, mounts: Mapping[str, Mount]) -> None:
        """Asks the stores that are new. Until one answers, the log says why it does not."""
        self._was_ready, old = self.is_ready, self._probes
        self._probes = {
            mount: old.pop(mount) if mount in old else asyncio.create_task(self._reach(mount))
            for mount in mounts.values()
        }
        for probe in old.values():
            probe.cancel()

    async def wait(self, seconds: float) -> None:
        await asyncio.wait(self._probes.values(), timeout=seconds)

    async def close(self) -> None:
        await cancel_all(self._probes.values())

    async def _reach(self, mount: Mount) -> None:
        while True:
            try:
                async with asyncio.timeout(self._timeout):
                    if mount.store.latency:
                        await mount.identify()
                    return await check_holds_something(mount.store)
            except Exception as error:
                self._log(mount=mount.name, error=explain(error, mount)[1] or str(error))
            await asyncio.sleep(PAUSE)
