"""From a request to its route."""

import asyncio
import functools
import json
import time
from collections.abc import Callable, Coroutine

from aiohttp import web

from shardwise.concurrency import runtime
from shardwise.service.configuration import Configuration
from shardwise.service.datasets.memory import Memory, overloaded
from shardwise.service.datasets.mounts import Mount, split_path
from shardwise.service.failures import explain
from shardwise.service.monitoring.metrics import ROUTES, Metrics
from shardwise.service.protocol import eviction, links
from shardwise.service.protocol.access import Access, bearer_of, unknown_mount
from shardwise.service.protocol.content import JSON, send_bytes
from shardwise.service.protocol.exchange import Answer, Exchange, HTTPError, Response
from shardwise.service.protocol.origins import METHODS, CommonHeaders, HostCheck
from shardwise.service.protocol.proxies import Proxies
from shardwise.service.protocol.small_response import SmallResponse
from shardwise.service.readiness import Readiness
from shardwise.service.routes import catalog, flat, openapi, page, raw, slices
from shardwise.service.settings import Settings
from shardwise.storage.remote import current_client

HUNG_UP = 499  # as in nginx's logs; never sent
PROBES = ("/healthz", "/readyz")
KEY_ROUTES = ("raw", "flat")  # where a trailing slash asks for a listing


class Service:
    """One worker's handler."""

    def __init__(
        self,
        settings: Settings,
        configuration: Configuration,
        metrics: Metrics,
        log: Callable[..., None],
    ) -> None:
        """Needs a runtime on the running loop. `log` takes a line's fields as keywords."""
        self._settings, self._metrics, self._log = settings, metrics, log
        runtime.current().budget.chunks.capacity = settings.cache_bytes
        self._limits, self._memory = runtime.current().budget.limits, Memory(settings.timeout)
        self._proxies = Proxies(settings.trusted_proxy)
        self._host = HostCheck(settings.host, settings.cors)
        self.most_requests = min(settings.max_requests, self._limits.client_requests)
        self._routes: dict[str, Callable[[Exchange, Mount, str], Answer]] = {
            "raw": raw.answer,
            "flat": flat.answer,
            "slice": functools.partial(slices.answer, settings.max_slice),
            "catalog": functools.partial(catalog.answer, settings.max_slice),
            "share": self._share,
        }
        self._mounts: dict[str, Mount] = {}
        self._in_flight, self.readiness = set[Exchange](), Readiness(settings.timeout, log)
        self.configure(configuration)

    def configure(self, configuration: Configuration) -> None:
        """Takes other mounts and tokens. Requests that have begun go on with the old."""
        settings, specs, mounts = self._settings, configuration.mounts, {}
        remote = sum(spec.store.latency > 0 for spec in specs.values())
        for name, spec in specs.items():
            sockets = max(1, self._limits.upstream_requests // remote) if spec.store.latency else 1
            old = self._mounts.get(name)
            # It keeps what it has learned, unless its part of the descriptors is far off.
            is_same = old and old.spec == spec and sockets / 2 <= old.sockets <= 2 * sockets
            mounts[name] = (
                old
                if old and is_same
                else Mount(name, spec, self._memory, settings.reading, sockets)
            )
        if self._mounts:
            self.publish()
        public, is_open = configuration.public, configuration.is_open
        headers = functools.cache(functools.partial(CommonHeaders, settings.cors))
        self._mounts, self._access = mounts, Access(configuration.tokens, public, is_open)
        self._headers = headers(0, is_open)
        self._headers_of = {name: headers(it.max_age, name in public) for name, it in specs.items()}
        self.readiness.watch(mounts)

    async def handle(self, request: web.BaseRequest, path: str | None = None) -> Response:
        """`path` is what follows the prefix of an application, as it was sent."""
        began, status, cause = time.perf_counter(), HUNG_UP, None
        client, headers = self._proxies.client(request), self._headers.for_request(request)
        exchange = Exchange(request, client, headers, self._settings.timeout)
        path, grant, mounts = path or request.rel_url.raw_path, None, self._mounts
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
            mount = mounts.get(exchange.data_set)
            refusal, cause = explain(overloaded() if exchange.is_evicted else error, mount)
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
                self._log(
                    client=client,
                    method=request.method,
                    path=links.hidden(str(request.rel_url)),
                    range=request.headers.get("Range"),
                    status=status,
                    bytes=exchange.sent,
                    ms=round(seconds * 1000, 2),
                    **({"token": exchange.token.name} if exchange.token else {}),
                    **({"request_id": request_id} if request_id else {}),
                    **({"error": links.hidden(cause)} if cause else {}),
                )

    def _dispatch(
        self, exchange: Exchange, grant: str | None, path: str, route: str, rest: str
    ) -> Answer:
        request, access = exchange.request, self._access
        if request.method != "GET" and not exchange.head:
            if request.method == "OPTIONS":
                return exchange.reply(204, self._headers.for_preflight(request))
            raise HTTPError(405, "this service only reads", {"Allow": METHODS})
        if grant is None and (not rest or route not in self._routes):
            return self._about_itself(exchange, path)
        if grant is not None and (route == "share" or route not in self._routes):
            raise HTTPError(403, "a link is for /raw, /flat and /slice")
        name, key = split_path(rest)
        if grant is None:
            access.check_mount(exchange, name)
        else:
            access.check_link(exchange, grant, name, key)
        if not exchange.token:
            self._host.check(request)
        if (mount := self._mounts.get(name)) is None:
            raise unknown_mount()
        exchange.data_set, exchange.headers = name, self._headers_of[name].for_request(request)
        answer, key = self._routes[route], key if route in KEY_ROUTES else key.rstrip("/")
        if mount.is_identified:
            return answer(exchange, mount, key)

        async def identify_first() -> Response:
            await mount.identify()
            made = answer(exchange, mount, key)
            return made if isinstance(made, SmallResponse) else await made

        return identify_first()

    def _share(self, exchange: Exchange, mount: Mount, path: str) -> SmallResponse:
        """For a public data set the prefix is empty, since its routes are open to all."""
        if {*(query := exchange.request.query)} - {"expires"}:
            raise HTTPError(400, "the only parameter is expires")
        seconds, token = links.seconds_from(query.get("expires")), exchange.token
        if not token or mount.name in self._access.public:
            return exchange.reply_json({"prefix": ""})
        return exchange.reply_json({"prefix": links.prefix(token, mount.name, path, seconds)})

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
        access, is_catalog = self._access, path in ("/catalog", "/catalog/")
        is_for_guests = access.public and (is_catalog or path == "/openapi.json")
        if is_guest := access.is_open or (is_for_guests and not bearer_of(exchange)):
            self._host.check(exchange.request)
        if path in page.FILES:
            return page.answer(exchange, path)
        if path == "/readyz" and not self.readiness.is_ready:
            raise HTTPError(
                503, "a store has not answered yet, or holds nothing", {"Retry-After": "1"}
            )
        if path in PROBES:
            return exchange.reply_json({"status": "ok"})
        if not is_guest:
            access.check_token(exchange)
        names = access.visible(exchange, self._mounts)
        if is_catalog:
            top = {"kind": "folder", "members": names, "takes_tokens": not access.is_open}
            return exchange.reply_json(top)
        if path == "/openapi.json":
            return send_bytes(exchange, json.dumps(openapi.describe()).encode(), JSON)
        if path != "/metrics":
            raise HTTPError(404, "no such route; /openapi.json lists them")
        self.publish()
        headers = {"Content-Type": "text/plain; version=0.0.4", "Cache-Control": "no-store"}
        # The totals would tell of the traffic of others.
        text = self._metrics.render(names, with_totals=len(names) == len(self._mounts))
        return exchange.reply(200, headers, text.encode())

    def publish(self) -> None:
        stores = {name: mount.store for name, mount in self._mounts.items()}
        self._metrics.publish(len(self._in_flight), stores)
