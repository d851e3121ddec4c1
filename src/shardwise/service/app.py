"""From a request to its route, and from a failure to its status."""

import asyncio
import contextlib
import functools
import time
import traceback
from collections.abc import Callable, Coroutine, Mapping

from aiohttp import web

from shardwise.errors import CorruptDataError, MetadataError, NotFoundError, ShardwiseError
from shardwise.service.datasets.memory import Memory, overloaded
from shardwise.service.datasets.mounts import Mount, split_path
from shardwise.service.monitoring.log import Log
from shardwise.service.monitoring.metrics import Metrics
from shardwise.service.protocol.access import METHODS, Access
from shardwise.service.protocol.exchange import Answer, Exchange, HTTPError, Response
from shardwise.service.protocol.small_response import SmallResponse
from shardwise.service.routes import catalog, flat, openapi, page, raw, slices
from shardwise.service.routes.gathering import Gatherer
from shardwise.service.settings import Settings
from shardwise.traffic.folder import StoreFolder

HUNG_UP = 499  # as in nginx's logs; never sent


class Service:
    """One worker's handler."""

    def __init__(
        self, settings: Settings, stores: Mapping[str, StoreFolder], metrics: Metrics, log: Log
    ) -> None:
        self._settings, self._metrics, self._log = settings, metrics, log
        self._access, memory = Access(settings), Memory(settings.timeout / 3)
        self._mounts = {name: Mount(name, store, memory) for name, store in stores.items()}
        self._routes: dict[str, Callable[[Exchange, Mount, str], Answer]] = {
            "raw": raw.answer,
            "flat": functools.partial(flat.answer, Gatherer()),
            "slice": functools.partial(slices.answer, settings.max_slice),
            "catalog": catalog.answer,
        }
        self._in_flight, self._unreached = 0, {*stores}

    async def handle(self, request: web.BaseRequest) -> Response:
        began, status, cause = time.perf_counter(), HUNG_UP, None
        exchange = Exchange(request, self._access.headers(request), self._settings.timeout)
        path = request.rel_url.raw_path
        route, _, rest = path[1:].partition("/")
        try:
            answer = self._dispatch(exchange, path, route, rest)
            response = (
                answer
                if isinstance(answer, SmallResponse)
                else await self._wait_for(exchange, answer)
            )
            status = response.status
            return response
        except Exception as error:
            refusal, cause = self._explain(error)
            if exchange.begun is None:
                status = refusal.status
                return exchange.reply_json({"error": f"{path}: {refusal}"}, status, refusal.headers)
            if exchange.waits_for_client or isinstance(error, ConnectionError):
                cause = None
            else:
                status = refusal.status
            if request.transport:  # only a body cut short can still tell the client
                request.transport.abort()
            return exchange.begun
        finally:
            seconds = time.perf_counter() - began
            route = route if route in self._routes else "other"
            self._metrics.observe(route, status, exchange.sent, seconds)
            if cause or self._settings.access_log:
                self._log.write(
                    client=request.remote,
                    method=request.method,
                    path=str(request.rel_url),
                    range=request.headers.get("Range"),
                    status=status,
                    bytes=exchange.sent,
                    ms=round(seconds * 1000, 2),
                    **({"error": cause} if cause else {}),
                )

    def _dispatch(self, exchange: Exchange, path: str, route: str, rest: str) -> Answer:
        request = exchange.request
        if request.method != "GET" and not exchange.head:
            if request.method == "OPTIONS":
                return exchange.reply(204, self._access.options(request))
            raise HTTPError(405, "this service only reads", {"Allow": METHODS})
        if not rest or route not in self._routes:
            return self._about_itself(exchange, path)
        self._access.check_token(request)
        name, key = split_path(rest)
        if (mount := self._mounts.get(name)) is None:
            raise HTTPError(404, "no data set has that name")
        if key.endswith("/"):
            if route in ("raw", "flat"):
                raise NotFoundError
            key = key[:-1]
        return self._routes[route](exchange, mount, key)

    async def _wait_for(
        self, exchange: Exchange, answer: Coroutine[None, None, Response]
    ) -> Response:
        if self._in_flight >= self._settings.max_requests:
            answer.close()
            raise overloaded()
        self._in_flight += 1
        try:
            async with asyncio.timeout(self._settings.timeout) as exchange.deadline:
                return await answer
        finally:
            self._in_flight -= 1

    def _about_itself(self, exchange: Exchange, path: str) -> SmallResponse:
        if path == "/":
            return exchange.reply(200, {**page.HEADERS}, page.HTML)
        if path == "/readyz" and self._unreached:
            raise HTTPError(503, "not every store has answered yet", {"Retry-After": "1"})
        if path in ("/healthz", "/readyz"):
            return exchange.reply_json({"status": "ok"})
        self._access.check_token(exchange.request)
        if path in ("/catalog", "/catalog/"):
            return exchange.reply_json({"kind": "folder", "members": [*self._mounts]})
        if path == "/openapi.json":
            return exchange.reply_json(openapi.describe())
        if path != "/metrics":
            raise HTTPError(404, "no such route; /openapi.json lists them")
        self.publish()
        headers = {"Content-Type": "text/plain; version=0.0.4", "Cache-Control": "no-store"}
        return exchange.reply(200, headers, self._metrics.render().encode())

    def _explain(self, error: Exception) -> tuple[HTTPError, str | None]:
        """What the client is told, which names no store; and the cause for the log."""
        if isinstance(error, HTTPError):
            return error, None
        if isinstance(error, NotFoundError):
            return HTTPError(404, "not found"), None
        if isinstance(error, TimeoutError):
            return HTTPError(504, "the store did not answer in time"), "timed out"
        if isinstance(error, CorruptDataError | MetadataError):
            message = str(error)
            for mount in sorted(self._mounts.values(), key=lambda mount: -len(mount.store.url)):
                message = message.replace(mount.store.url.removesuffix("/"), mount.name)
            return HTTPError(502, message), str(error)
        if isinstance(error, ShardwiseError):
            return HTTPError(502, "the store failed; the service's log has the cause"), str(error)
        return HTTPError(500, "internal error"), "".join(traceback.format_exception(error))

    def publish(self) -> None:
        stats = {name: mount.store.stats for name, mount in self._mounts.items()}
        self._metrics.publish(self._in_flight, stats)

    async def reach(self, name: str) -> None:
        """Readiness waits for each store's first answer, so wrong credentials stop a rollout.

        A later outage does not undo it: that would hit all replicas, and the other data sets too.
        """
        while True:
            try:
                with contextlib.suppress(NotFoundError, HTTPError):
                    (await self._mounts[name].store.read("zarr.json", 0, 1)).close()
                self._unreached.remove(name)
                return
            except ShardwiseError as error:
                self._log.write(mount=name, error=str(error))
            await asyncio.sleep(2)
