"""Where references may lead, and with which credentials.

Whoever wrote the references chose their addresses. So credentials go only where the user's own
settings say, and references that came over a link open no file on this machine.
"""

import os
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from shardwise.errors import InvalidArgumentError, StoreError
from shardwise.store.bucket.clients import BucketClients
from shardwise.store.contract import ExplainedDenialError, Store
from shardwise.store.features import features_of, outermost
from shardwise.store.registry import BUCKET_SCHEMES, is_supported, open_backend, scheme_of

OPTION = "references"
HOW_TO_GRANT = (
    'name its place in storage_options={"references": {PREFIX: its storage options}}, or with '
    "--references PREFIX"
)


def only_grants(options: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps the storage option that says where references may lead, and drops a store's own."""
    return {OPTION: options[OPTION]} if OPTION in options else {}


class NotGrantedError(ExplainedDenialError):
    """A reference leads to a place that it may not open."""


@dataclass(frozen=True, repr=False)
class Grants:
    """What the user allows references to open."""

    places: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Storage options, by the prefix of the URLs that they are for."""
    for_buckets: Mapping[str, Any] = field(default_factory=dict)
    """The storage options that came with a local path."""
    confine: Callable[[str], Store] | None = None
    """If given, nothing but the `places` opens. It makes a store that no link leads out of."""

    @classmethod
    def of(cls, places: object) -> "Grants":
        """From the storage option: a dict of options by prefix, or only prefixes."""
        if isinstance(places, str | os.PathLike):
            places = [places]
        if isinstance(places, list | tuple):
            places = {prefix: {} for prefix in places}
        if not isinstance(places, Mapping) or not all(
            isinstance(prefix, str | os.PathLike) and prefix and isinstance(options, Mapping)
            for prefix, options in places.items()
        ):
            raise InvalidArgumentError(
                f"the storage option {OPTION!r} must be a list of prefixes, or a dict of storage "
                "options by prefix"
            )
        for prefix, options in places.items():
            if not os.fspath(prefix).endswith("://"):
                open_backend(prefix, options)  # which checks both
        return cls({_absolute(os.fspath(it)): dict(options) for it, options in places.items()})

    @property
    def identity(self) -> str:
        """Equal for equal grants. It holds their secrets."""
        return repr((self.places, self.for_buckets, self.confine))

    def place_of(self, url: str) -> str | None:
        """The longest prefix that covers a URL."""
        parts, least = _parts(url), 2 if _names_host(url) else 1  # "az://" stands for Azure alone
        covering = (it for it in self.places if parts[: max(len(_parts(it)), least)] == _parts(it))
        return max(covering, key=lambda prefix: len(_parts(prefix)), default=None)


class Target(NamedTuple):
    store: Store
    key: str
    is_anonymous: bool = False
    """Whether our credentials were withheld."""


class Targets:
    """Opens the URLs in references that lie at `key` in the store `home`."""

    def __init__(self, home: Store, key: str, grants: Grants) -> None:
        self._key, self.grants = key, grants
        self._home, self._outer = home, outermost(home)
        self.is_local = features_of(self._outer).blocking is not None
        # Resolved now, so that a place which is later made a link does not lead on.
        self._confined: dict[str, tuple[str, Store]] = {}
        for place in grants.places:
            if grants.confine and scheme_of(place) is None:
                folder = place if os.path.isdir(place) else os.path.dirname(place)
                self._confined[place] = folder, grants.confine(folder)

    def open(self, url: str) -> Target:
        """Raises if the references may not lead there. It makes no request."""
        if not is_supported(url):
            scheme = url.partition(":")[0]
            raise StoreError(f"refers to a URL of the kind {scheme!r:.40}, which is not supported")
        if scheme_of(url) is None and not os.path.isabs(url):
            url = self._from_relative(url)
        try:
            return self._open(_absolute(url))
        except InvalidArgumentError as error:
            raise StoreError(f"has a reference that cannot be opened: {error}") from None

    def _open(self, url: str) -> Target:
        grants, scheme = self.grants, scheme_of(url)
        if (place := grants.place_of(url)) is not None:
            if place in self._confined:
                folder, store = self._confined[place]
                return Target(store, os.path.relpath(url, folder))
            return Target(*open_backend(url, grants.places[place]))
        names_host = _names_host(url)
        if scheme in BUCKET_SCHEMES and self.is_local and not (names_host or grants.confine):
            return Target(*open_backend(url, grants.for_buckets))
        options: dict[str, Any] = {"skip_signature": True} if scheme in BUCKET_SCHEMES else {}
        if isinstance(outer := self._outer, BucketClients) and not names_host:
            options |= outer.server_options() if outer.scheme == scheme else {}
        store, key = open_backend(url, options)
        is_here = features_of(outermost(store)).blocking is not None
        if grants.confine or (is_here and not self.is_local):
            raise NotGrantedError(
                f"refers to {store.locate(key)}, which it may not open; {HOW_TO_GRANT}"
            )
        if (store.url, store.endpoint) == (outer.url, outer.endpoint) and "?" not in url:
            return Target(store if is_here else self._home, key)
        return Target(store, key, is_anonymous=not is_here)

    def _from_relative(self, path: str) -> str:
        """A path is meant from the references' folder or, as in fsspec, from the current one."""
        key = posixpath.normpath(posixpath.join(posixpath.dirname(self._key), path))
        if self._outer.url.startswith("http"):
            return self._outer.locate(quote(key))
        beside = self._outer.locate(key)
        if not features_of(self._outer).disk or not os.path.exists(path):
            return beside
        if os.path.exists(beside) and not os.path.samefile(beside, path):
            raise StoreError(
                f"refers to {path!r:.200}, which is one file beside the references and another in "
                "the current folder; change to the folder that is meant"
            )
        return path


def _absolute(url: str) -> str:
    if (scheme := scheme_of(url)) == "file":
        url = "/" + unquote(url.partition(":")[2]).removeprefix("//localhost").lstrip("/")
    return os.path.abspath(os.path.expanduser(url)) if scheme in (None, "file") else url


def _names_host(url: str) -> bool:
    """Whether a bucket's URL chooses the server, as abfs://container@account.domain does."""
    return scheme_of(url) == "az" and "@" in url.partition("://")[2].partition("/")[0]


def _parts(url: str) -> list[str]:
    """The scheme, the host or bucket, and the folders. Prefixes are compared by these."""
    scheme = scheme_of(url)
    rest = url.partition("://")[2].partition("?")[0] if scheme else url
    return [scheme or "", *filter(None, rest.split("/"))]
