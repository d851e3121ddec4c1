"""`shardwise serve`."""

import dataclasses
import functools
import ipaddress
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import click

from shardwise.cli.options import Account, account_options
from shardwise.plan.text import parse_size


def _flag(name: str, default: object, text: str, kind: Any = None) -> Callable[..., Any]:
    variable = "SHARDWISE_" + name.partition("/")[0][2:].upper().replace("-", "_")
    shown: Any = {"show_default": True, "show_envvar": True}
    return click.option(name, default=default, type=kind, envvar=variable, help=text, **shown)


def _origins(_: object, __: object, given: tuple[str, ...]) -> tuple[str, ...]:
    from shardwise.service.settings import parse_origins

    try:
        return parse_origins(given)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _networks(_: object, __: object, given: tuple[str, ...]) -> tuple[object, ...]:
    try:
        typed = " ".join(given).replace(",", " ").split()
        return tuple(ipaddress.ip_network(text, strict=False) for text in typed)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@click.argument("mounts", metavar="[NAME=]URL...", nargs=-1, envvar="SHARDWISE_MOUNTS")
@_flag("--config", None, "A TOML file of mounts and tokens.", str)
@_flag("--tls-cert", None, "Serve HTTPS with this certificate and its chain, in PEM.", str)
@_flag("--tls-key", None, "Its private key, unless that is in the same file.", str)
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
    config: str | None,
    max_age: int,
    max_slice: str,
    cache_bytes: str,
    cache_dir: str | None,
    cache_dir_bytes: str,
    account: Account,
    **flags: Any,
) -> None:
    """Serve arrays over HTTP, read-only.

    With SHARDWISE_TOKEN set, requests need it as a bearer token. SHARDWISE_MOUNTS may hold the
    arguments. SIGHUP reads --config and the TLS files again.
    """
    from shardwise.service import server
    from shardwise.service.configuration import Configuration, Sources
    from shardwise.service.datasets.mounts import open_arguments
    from shardwise.service.settings import Listening, Settings, reading_options

    if not (mounts or config):
        raise click.UsageError("Missing argument '[NAME=]URL...', or --config FILE.")
    listening = Listening(**{it.name: flags.pop(it.name) for it in dataclasses.fields(Listening)})
    largest, cache = parse_size(max_slice, "--max-slice"), parse_size(cache_bytes, "--cache-bytes")
    reading = reading_options(cache, cache_dir=cache_dir, cache_dir_bytes=cache_dir_bytes)
    settings = Settings(
        host=listening.host, max_slice=largest, cache_bytes=cache, reading=reading, **flags
    )
    options_for = functools.partial(account.storage_options, is_served=True)
    sources = Sources(
        open_arguments(mounts, options_for, max_age), config, None, options_for, max_age
    )

    def announce(address: str, configuration: Configuration) -> None:
        served = configuration.mounts.items()
        lines = [f"  {address}/raw/{quote(name)}  {mount.store.url}" for name, mount in served]
        lines += sources.notices(configuration)
        click.echo("\n".join([f"Serving on {address}", *lines]), err=True)

    server.serve(settings, listening, sources, announce)
