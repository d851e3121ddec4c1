"""The service as an aiohttp application, to run or to mount in someone's own server."""

import logging
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from aiohttp import web

from shardwise.concurrency import runtime
from shardwise.errors import InvalidArgumentError
from shardwise.plan.text import parse_size
from shardwise.service.app import Service
from shardwise.service.configuration import Sources
from shardwise.service.datasets.memory import READING
from shardwise.service.datasets.mounts import check_name, open_mount
from shardwise.service.monitoring.metrics import Metrics
from shardwise.service.protocol.small_response import SmallResponse
from shardwise.service.settings import Settings, parse_origins, reading_options
from shardwise.storage.opening import StoreLike
from shardwise.store.references.grants import only_grants
from shardwise.store.registry import scheme_of

log = logging.getLogger("shardwise")
_RUNNING = web.AppKey("running", tuple[runtime.Runtime, Service])


def application(
    mounts: Mapping[str, StoreLike] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    token: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cors: str | Iterable[str] = (),
    max_age: int = 0,
    cache_bytes: int | str = "256MiB",
    max_slice: int | str = "64MiB",
) -> web.Application:
    """Make an aiohttp application with the routes and the viewer of `shardwise serve`.

    `mounts` gives each data set's URL by its name, and `config` is a file as for `--config`.
    """
    if not (isinstance(mounts or {}, Mapping) and (mounts or config)):
        raise InvalidArgumentError('give mounts, such as {"brain": url}, or a config file')
    if type(max_age) is not int or max_age < 0:
        raise InvalidArgumentError(f"max_age must be whole seconds, not {max_age!r:.40}")
    if token is not None and not (isinstance(token, str) and token.strip()):
        raise InvalidArgumentError("token must be text that is not empty")
    cache = parse_size(cache_bytes, "cache_bytes")
    settings = Settings(
        host=None,
        cors=parse_origins([cors] if isinstance(cors, str) else cors),
        max_slice=parse_size(max_slice, "max_slice"),
        max_requests=2048,
        timeout=30.0,
        access_log=False,
        cache_bytes=cache,
        reading=reading_options(cache),
        trusted_proxy=(),
    )

    def options_for(url: StoreLike) -> Mapping[str, Any]:
        """Data on this machine takes no credentials."""
        is_remote = isinstance(url, str) and scheme_of(url) not in (None, "file", "memory")
        return dict(storage_options or {}) if is_remote else only_grants(storage_options or {})

    named = (mounts or {}).items()
    given = {check_name(name): open_mount(url, options_for(url), max_age) for name, url in named}
    sources = Sources(given, config, token, options_for, max_age)
    configuration = sources.read()
    for notice in sources.notices(configuration):
        log.warning("%s", notice)

    async def run(app: web.Application) -> AsyncIterator[None]:
        (metrics := Metrics(1)).claim(0)
        async with runtime.on_this_loop(READING + cache) as own:
            with runtime.using(own):
                app[_RUNNING] = own, (service := Service(settings, configuration, metrics, _log))
            await service.readiness.wait(0.05)  # a disk has answered by now
            yield
            await service.readiness.close()

    async def handle(request: web.Request) -> web.StreamResponse:
        (own, service), resource = request.app[_RUNNING], request.match_info.route.resource
        assert resource is not None
        depth = resource.canonical.removesuffix("{rest}").rstrip("/").count("/")
        _, *parts = request.rel_url.raw_path.split("/", depth + 1)
        if len(parts) == depth:  # the page's addresses are relative to a folder
            raise web.HTTPPermanentRedirect(f"./{parts[-1]}/")
        with runtime.using(own):
            response = await service.handle(request, f"/{parts[-1]}")
        return response.for_aiohttp() if isinstance(response, SmallResponse) else response

    app = web.Application()
    app.cleanup_ctx.append(run)
    for pattern in "", r"/{rest:[\s\S]*}":
        app.router.add_route("*", pattern, handle)
    return app


def _log(**fields: object) -> None:
    log.warning("%s: %s", fields.get("path") or fields.get("mount"), fields.get("error"))
