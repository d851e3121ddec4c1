"""`shardwise serve`."""

import dataclasses
import ipaddress
import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import click

from shardwise.cli.options import Account, account_options
from shardwise.plan.text import parse_size

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9.:\[\]_-]+")


def _flag(name: str, default: object, text: str, kind: Any = None) -> Callable[..., Any]:
    variable = "SHARDWISE_" + name.partition("/")[0][2:].upper().replace("-", "_")
    shown: Any = {"show_default": True, "show_envvar": True}
    return click.option(name, default=default, type=kind, envvar=variable, help=text, **shown)


def _origins(_: object, __: object, given: tuple[str, ...]) -> tuple[str, ...]:
    """As a browser sends them: in lower case, with no slash and no default port."""
    typed = [origin.rstrip("/") for origin in " ".join(given).lower().replace(",", " ").split()]
    for origin in typed:
        if not _ORIGIN.fullmatch(origin):
            raise click.BadParameter(f"{origin!r} is no origin, such as https://example.org or *")
    return tuple(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", one) for one in typed)


def _networks(_: object, __: object, given: tuple[str, ...]) -> tuple[object, ...]:
    try:
        typed = " ".join(given).replace(",", " ").split()
        return tuple(ipaddress.ip_network(text, strict=False) for text in typed)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@click.argument(
    "mounts", metavar="[NAME=]URL...", nargs=-1, required=True, envvar="SHARDWISE_MOUNTS"
)
@_flag("--host", "127.0.0.1", "Address to listen on.")
@_flag("--port", 8000, "0 picks a free one.", click.IntRange(0, 65535))
@_flag("--workers", 1, "Processes.", click.IntRange(1, 256))
@click.option(
    "--cors",
    metavar="ORIGIN",
    multiple=True,
    callback=_origins,
    envvar="SHARDWISE_CORS",
    show_envvar=True,
    help="Let pages from this origin read, or from any with '*'. May be repeated.",
)
@click.option(
    "--trusted-proxy",
    metavar="NETWORK",
    multiple=True,
    callback=_networks,
    envvar="SHARDWISE_TRUSTED_PROXY",
    show_envvar=True,
    help="Believe X-Forwarded-For and X-Request-Id from this address, or such as 10.0.0.0/8.",
)
@_flag("--cache-bytes", "256MiB", "Memory of each worker for what it has fetched; 0 for none.")
@_flag("--cache-dir", None, "A folder for what was fetched, which workers share.", str)
@_flag("--cache-dir-bytes", "10GiB", "The most that it holds.")
@_flag("--max-age", 0, "Seconds that caches, ours too, reuse data unasked.", click.IntRange(0))
@_flag("--max-slice", "64MiB", "Largest answer of /slice, decoded.")
@_flag("--max-requests", 2048, "Waiting requests per worker; more get 503.", click.IntRange(1))
@_flag("--timeout", 30.0, "Seconds to wait for a store; then 504.", click.FloatRange(0.1))
@_flag("--drain", 20.0, "Seconds to finish requests after SIGTERM.", click.FloatRange(0))
@_flag("--access-log/--no-access-log", True, "A JSON line for each request.")
@account_options
def serve(
    mounts: tuple[str, ...],
    max_slice: str,
    cache_bytes: str,
    cache_dir: str | None,
    cache_dir_bytes: str,
    account: Account,
    **flags: Any,
) -> None:
    """Serve arrays over HTTP, read-only.

    With SHARDWISE_TOKEN set, requests need it as a bearer token. SHARDWISE_MOUNTS may hold the
    arguments.
    """
    from shardwise.engine.options import Options
    from shardwise.service import server
    from shardwise.service.datasets.mounts import open_stores
    from shardwise.service.settings import Settings

    if (token := os.environ.get("SHARDWISE_TOKEN")) is not None and not token.strip():
        raise click.UsageError("SHARDWISE_TOKEN is empty; unset it to serve without a token")
    largest, cache = parse_size(max_slice, "--max-slice"), parse_size(cache_bytes, "--cache-bytes")
    options = Options.checked(
        writable=False,
        cache_bytes="auto" if cache else 0,
        max_age=flags["max_age"],
        cache_dir=cache_dir,
        cache_dir_bytes=cache_dir_bytes,
    )
    reading = dataclasses.replace(options, has_many_readers=True)
    settings = Settings(token=token, max_slice=largest, cache_bytes=cache, reading=reading, **flags)
    stores = open_stores(mounts, lambda url: account.storage_options(url, is_served=True))

    def announce(address: str) -> None:
        lines = [f"  {address}/raw/{quote(name)}  {store.url}" for name, store in stores.items()]
        click.echo("\n".join([f"Serving on {address}", *lines]), err=True)

    server.serve(settings, stores, announce)
