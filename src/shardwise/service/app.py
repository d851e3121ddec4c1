"""From a request to its route, and from a failure to its status."""

import asyncio
import functools
import json
import time
import traceback
from collections.abc import Callable, Coroutine, Mapping

from aiohttp import web

from shardwise.concurrency.limits import Limits
from shardwise.errors import CorruptDataError, MetadataError, NotFoundError, ShardwiseError
from shardwise.nodes.checks import GoneError, OutdatedError
from shardwise.service.datasets.folders import check_holds_something
from shardwise.service.datasets.memory import Memory, overloaded
from shardwise.service.datasets.mounts import Mount, split_path
from shardwise.service.monitoring.log import Log
from shardwise.service.monitoring.metrics import ROUTES, Metrics
from shardwise.service.protocol import eviction, links
from shardwise.service.protocol.access import METHODS, Access
from shardwise.service.protocol.content import JSON, send_bytes
from shardwise.service.protocol.exchange import Answer, Exchange, HTTPError, Response
from shardwise.service.protocol.proxies import Proxies
from shardwise.service.protocol.small_response import SmallResponse
from shardwise.service.routes import catalog, flat, openapi, page, raw, slices
from shardwise.service.settings import Settings
from shardwise.storage.base import Storage
from shardwise.storage.remote import current_client
from shardwise.storage.zips import container_of
from shardwise.store.references.grants import NotGrantedError

HUNG_UP = 499  # as in nginx's logs; never sent
PROBES = ("/healthz", "/readyz")
KEY_ROUTES = ("raw", "flat")  # where a trailing slash asks for a listing


class Service:
    """One worker's handler."""

    def __init__(
        self,
        settings: Settings,
        limits: Limits,
        stores: Mapping[str, Storage],
        metrics: Metrics,
        log: Log,
    ) -> None:
        self._settings, self._metrics, self._log = settings, metrics, log
        self._access, memory = Access(settings), Memory(settings.timeout)
        self._proxies = Proxies(settings.trusted_proxy)
        self.most_requests = min(settings.max_requests, limits.client_requests)
        remote = sum(store.latency > 0 for store in stores.values())
        sockets = max(1, limits.upstream_requests // max(1, remote))
        self._mounts = {
            name: Mount(name, store, memory, settings.reading, sockets)
            for name, store in stores.items()
        }
        self._routes: dict[str, Callable[[Exchange, Mount, str], Answer]] = {
            "raw": raw.answer,
            "flat": flat.answer,
            "slice": functools.partial(slices.answer, settings.max_slice),
            "catalog": functools.partial(catalog.answer, settings.max_slice),
            "share": self._share,
        }
        self._in_flight, self._unreached = set[Exchange](), {*stores}

    async def handle(self, request: web.BaseRequest) -> Response:
        began, status, cause = time.perf_counter(), HUNG_UP, None
        client, headers = self._proxies.client(request), self._access.headers(request)
        exchange = Exchange(request, client, headers, self._settings.timeout)
        path, grant = request.rel_url.raw_path, None
        if path.startswith("/s/"):
            grant, _, path = path[3:].partition("/")
            path = f"/{path}"
        route, _, rest = path[1:].partition("/")
        try:
            answer = self._dispatch(exchange, grant, path, route, rest)
            response = (
                answer
                if isinstance(answer, SmallResponse)
                else await self._wait_for(exchange, answer)
            )
            status = response.status
            return response
        except Exception as error:
            refusal, cause = self._explain(overloaded() if exchange.is_evicted else error)
            if exchange.begun is None:
                status = refusal.status
                return exchange.reply_json({"error": f"{path}: {refusal}"}, status, refusal.headers)
            if exchange.waits_for_client or isinstance(error, ConnectionError):
                cause = None
            else:
                status = refusal.status
            exchange.hang_up()  # only a body cut short can still tell the client
            return exchange.begun
        finally:
            seconds = time.perf_counter() - began
            route = route if route in ROUTES else "other"
            self._metrics.observe(route, status, exchange.sent, seconds)
            if cause or (self._settings.access_log and path not in PROBES):
                request_id = self._proxies.request_id(request)
                self._log.write(
                    client=client,
                    method=request.method,
                    path=links.hidden(str(request.rel_url)),
                    range=request.headers.get("Range"),
                    status=status,
                    bytes=exchange.sent,
                    ms=round(seconds * 1000, 2),
                    **({"request_id": request_id} if request_id else {}),
                    **({"error": links.hidden(cause)} if cause else {}),
                )

    def _dispatch(
        self, exchange: Exchange, grant: str | None, path: str, route: str, rest: str
    ) -> Answer:
        request = exchange.request
        self._access.check_host(request)
        if request.method != "GET" and not exchange.head:
            if request.method == "OPTIONS":
                return exchange.reply(204, self._access.options(request))
            raise HTTPError(405, "this service only reads", {"Allow": METHODS})
        if grant is None:
            if not rest or route not in self._routes:
                return self._about_itself(exchange, path)
            self._access.check_token(request)
        elif route == "share" or route not in self._routes or not self._access.links:
            raise HTTPError(403, "a link is for /raw, /flat and /slice, while its token is in use")
        name, key = split_path(rest)
        if grant is not None and self._access.links:
            self._access.links.check(grant, name, key)
        if (mount := self._mounts.get(name)) is None:
            raise HTTPError(404, "no data set has that name")
        exchange.data_set = name
        answer, key = self._routes[route], key if route in KEY_ROUTES else key.rstrip("/")
        if mount.is_identified:
            return answer(exchange, mount, key)

        async def identify_first() -> Response:
            await mount.identify()
            made = answer(exchange, mount, key)
            return made if isinstance(made, SmallResponse) else await made

        return identify_first()

    def _share(self, exchange: Exchange, mount: Mount, path: str) -> SmallResponse:
        """Without a token the prefix is empty, since the routes are open to all."""
        if {*(query := exchange.request.query)} - {"expires"}:
            raise HTTPError(400, "the only parameter is expires")
        seconds, signer = links.seconds_from(query.get("expires")), self._access.links
        prefix = signer.prefix(mount.name, path, seconds) if signer else ""
        return exchange.reply_json({"prefix": prefix})

    async def _wait_for(
        self, exchange: Exchange, answer: Coroutine[None, None, Response]
    ) -> Response:
        holders, timeout = self._in_flight, self._settings.timeout
        if len(holders) >= self.most_requests:
            victim = eviction.slowest(holders, timeout) or eviction.past_fair_share(
                holders, exchange
            )
            if victim is None:
                answer.close()
                raise overloaded()
            victim.evict()
            holders.remove(victim)
        holders.add(exchange)
        current_client.set(exchange.client)
        try:
            async with asyncio.timeout(timeout) as exchange.deadline:
                return await answer
        finally:
            holders.discard(exchange)

    def _about_itself(self, exchange: Exchange, path: str) -> Answer:
        if path in page.FILES:
            return page.answer(exchange, path)
        if path == "/readyz" and self._unreached:
            raise HTTPError(
                503, "a store has not answered yet, or holds nothing", {"Retry-After": "1"}
            )
        if path in PROBES:
            return exchange.reply_json({"status": "ok"})
        self._access.check_token(exchange.request)
        if path in ("/catalog", "/catalog/"):
            return exchange.reply_json({"kind": "folder", "members": [*self._mounts]})
        if path == "/openapi.json":
            return send_bytes(exchange, json.dumps(openapi.describe()).encode(), JSON)
        if path != "/metrics":
            raise HTTPError(404, "no such route; /openapi.json lists them")
        self.publish()
        headers = {"Content-Type": "text/plain; version=0.0.4", "Cache-Control": "no-store"}
        return exchange.reply(200, headers, self._metrics.render().encode())

    def _explain(self, error: Exception) -> tuple[HTTPError, str | None]:
        """What the client is told, which names no store; and the cause for the log."""
        if isinstance(error, HTTPError):
            return error, None
        if isinstance(error, GoneError | OutdatedError):
            return HTTPError(503, "the array was replaced or deleted, or is unfinished"), None
        if isinstance(error, NotFoundError):
            return HTTPError(404, "not found"), None
        if isinstance(error, NotGrantedError):
            return HTTPError(403, "this refers to data that the service may not open"), str(error)
        if isinstance(error, TimeoutError):
            return HTTPError(504, "the store did not answer in time"), "timed out"
        if isinstance(error, CorruptDataError | MetadataError):
            return HTTPError(502, self._without_urls(str(error))), str(error)
        if isinstance(error, ShardwiseError):
            return HTTPError(502, "the store failed; the service's log has the cause"), str(error)
        return HTTPError(500, "internal error"), "".join(traceback.format_exception(error))

    def _without_urls(self, message: str) -> str:
        """A data set's name stands for its URL, and for that of a zip file that it lies in."""
        names = {}
        for name, mount in self._mounts.items():
            names[mount.store.url.removesuffix("/")] = name
            if container := container_of(mount.store):
                names.setdefault(container.url, name)
        for url in sorted(names, key=len, reverse=True):
            message = message.replace(url, names[url])
        return message

    def publish(self) -> None:
        stats = {name: mount.store.stats for name, mount in self._mounts.items()}
        self._metrics.publish(len(self._in_flight), stats)

    async def reach(self, name: str) -> None:
        """Waits for a store's first answer, so that a wrong name or key stops a rollout.

        A later outage does not undo it: that would hit all replicas, and the other data sets too.
        """
        while True:
            try:
                async with asyncio.timeout(self._settings.timeout):
                    if (mount := self._mounts[name]).store.latency:
                        await mount.identify()
                    await check_holds_something(mount.store)
                self._unreached.remove(name)
                return
            except Exception as error:
                self._log.write(mount=name, error=self._explain(error)[1] or str(error))
            await asyncio.sleep(2)
