"""Options that several commands share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import click

from shardwise.store.registry import scheme_of

if TYPE_CHECKING:
    from shardwise.storage.base import Storage


@dataclass(frozen=True)
class Account:
    """The cloud flags of a command."""

    anonymous: bool
    endpoint: str | None
    region: str | None
    profile: str | None
    forbidden_as_missing: bool = False
    references: tuple[str, ...] = ()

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
            options = {}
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

    @click.option(
        "--anonymous",
        is_flag=True,
        envvar="SHARDWISE_ANONYMOUS",
        help="Send no credentials, as a public bucket needs.",
    )
    @click.option(
        "--endpoint", envvar="SHARDWISE_ENDPOINT", help="URL of an S3, GCS or Azure server."
    )
    @click.option("--region", envvar="SHARDWISE_REGION", help="Region of an S3 bucket.")
    @click.option("--profile", envvar="SHARDWISE_PROFILE", help="AWS profile.")
    @click.option(
        "--forbidden-as-missing",
        is_flag=True,
        envvar="SHARDWISE_FORBIDDEN_AS_MISSING",
        help="Take a bare 403 for an absent key, as from a bucket that you may not list.",
    )
    @click.option(
        "--references",
        metavar="PREFIX",
        multiple=True,
        envvar="SHARDWISE_REFERENCES",
        help="Let references and virtual chunks open what lies here, with your credentials.",
    )
    @functools.wraps(command)
    def with_account(**arguments: Any) -> Any:
        account = Account(**{field.name: arguments.pop(field.name) for field in fields(Account)})
        return command(account=account, **arguments)

    return with_account
