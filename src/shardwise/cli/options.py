"""Options that several commands share."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shardwise.store.registry import scheme_of

if TYPE_CHECKING:
    from shardwise.storage.base import Storage

LONGEST_TOKEN = 8000  # characters, which a server still takes in a header
_TOKEN = re.compile(r"[^\x00-\x1f\x7f\ufffd]+")


@dataclass(frozen=True)
class Account:
    """The cloud flags of a command."""

    anonymous: bool = False
    endpoint: str | None = None
    region: str | None = None
    profile: str | None = None
    forbidden_as_missing: bool = False
    references: tuple[str, ...] = ()
    token: tuple[str, str] | None = field(default=None, repr=False)
    """The origin of a service, and the token for it."""

    def storage_options(self, url: str, is_served: bool = False) -> dict[str, Any]:
        """The flags that apply to a URL, and to the places that references in it may name."""
        places = {prefix: self._flags_for(prefix) for prefix in self.references}
        if scheme_of(url) in (None, "file") and not is_served:
            places |= {it: flags for it in ("s3://", "gs://") if (flags := self._flags_for(it))}
        return self._flags_for(url) | ({"references": places} if places else {})

    def _flags_for(self, url: str) -> dict[str, Any]:
        """One command may name stores of several kinds."""
        options: dict[str, Any] = {"skip_signature": self.anonymous}
        scheme = scheme_of(url)
        if scheme == "s3":
            options |= {"endpoint": self.endpoint, "region": self.region, "profile": self.profile}
        elif scheme == "gs":
            options |= {"base_url": self.endpoint}
        elif scheme == "az":
            options |= {"endpoint": self.endpoint}
        elif scheme in ("http", "https"):
            origin, token = self.token or (None, "")
            options = {"headers": origin == _origin(url) and {"Authorization": f"Bearer {token}"}}
        else:
            return {}
        options["forbidden_as_missing"] = self.forbidden_as_missing
        return {name: value for name, value in options.items() if value}

    def source_and_copy(self, source: str, copy: str) -> "tuple[Storage, Storage]":
        """From a public bucket to one's own, it is the source that takes no credentials."""
        from shardwise.conversion.survey import node_at

        reading = self.storage_options(source)
        own = replace(self, anonymous=False) if reading.get("skip_signature") else self
        return node_at(source, reading), node_at(copy, own.storage_options(copy))


def account_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the cloud flags, and passes them on as `account`."""
    anonymous = click.option(
        "--anonymous",
        is_flag=True,
        envvar="SHARDWISE_ANONYMOUS",
        help="Send no credentials, as a public bucket needs.",
    )
    forbidden = click.option(
        "--forbidden-as-missing",
        is_flag=True,
        envvar="SHARDWISE_FORBIDDEN_AS_MISSING",
        help="Take a bare 403 for an absent key, as from a bucket that you may not list.",
    )
    references = click.option(
        "--references",
        metavar="PREFIX",
        multiple=True,
        envvar="SHARDWISE_REFERENCES",
        help="Let references and virtual chunks open what lies here, with your credentials.",
    )
    return anonymous(forbidden(references(writer_options(command))))


def writer_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """As `account_options`, without the flags that are only for reading."""

    @click.option(
        "--endpoint", envvar="SHARDWISE_ENDPOINT", help="URL of an S3, GCS or Azure server."
    )
    @click.option("--region", envvar="SHARDWISE_REGION", help="Region of an S3 bucket.")
    @click.option("--profile", envvar="SHARDWISE_PROFILE", help="AWS profile.")
    @functools.wraps(command)
    def with_account(**arguments: Any) -> Any:
        given = {it.name: arguments.pop(it.name) for it in fields(Account) if it.name in arguments}
        return command(account=Account(**given), **arguments)

    return with_account


def token_option(*urls: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Adds `--token-file`, above `account_options`. It is for the first of `urls` on the web."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @click.option(
            "--token-file",
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            help="A file with the token of a shardwise service. It is sent to that host alone.",
        )
        @functools.wraps(command)
        def with_token(token_file: Path | None, **arguments: Any) -> Any:
            if token_file is None:
                return command(**arguments)
            origin = next(filter(None, (_origin(arguments[name] or "") for name in urls)), None)
            if origin is None:
                raise click.UsageError("--token-file goes with an http:// or https:// URL")
            with token_file.open(encoding="utf-8-sig", errors="replace") as file:
                token = file.read(LONGEST_TOKEN + 1)
            if len(token) > LONGEST_TOKEN or not _TOKEN.fullmatch(token := token.strip()):
                raise click.UsageError(f"{token_file}: must hold a token on one line, in UTF-8")
            return command(token=(origin, token), **arguments)

        return with_token

    return decorate


def _origin(url: str) -> str | None:
    found = re.match(r"\s*(https?://)(?:[^/?#]*@)?([^/?#|]*)", url, re.IGNORECASE)
    return found and (found[1] + found[2]).lower()
