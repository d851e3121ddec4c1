"""From what a user types to a backend and a key prefix."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from shardwise.errors import InvalidArgumentError
from shardwise.store.contract import Store, check_key
from shardwise.store.gcs import GCSStore
from shardwise.store.local import LocalStore
from shardwise.store.memory import MemoryStore
from shardwise.store.s3 import S3Store

_URL = re.compile(r"\s*([a-z][a-z0-9+.:-]+)://(.*)", re.IGNORECASE | re.DOTALL)
_WEB = re.compile(r"([^/?#]*)([^?#]*)\??([^#]*)")
_BUCKET = re.compile(r"(?:[\w.-]*:(?!\d+$))?[\w.-]+", re.ASCII)  # Ceph's tenant:bucket; no port
_BUCKETS: dict[str, type[S3Store | GCSStore]] = {"s3": S3Store, "gs": GCSStore, "gcs": GCSStore}
_MANGLED = ("s3:/", "gs:/", "gcs:/", "http:/", "https:/", "memory:/")


def open_backend(
    url: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
    *,
    fsync: bool = False,
) -> tuple[Store, str]:
    """A backend rooted as high as it can be, and the prefix of `url` in it. Does no I/O."""
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str) or not text:
        shown = "''" if text == "" else type(url).__name__  # its value may hold a secret
        raise InvalidArgumentError(f"expected a URL or a path, not {shown}")
    options = storage_options or {}
    if not isinstance(options, Mapping):
        raise InvalidArgumentError(f"storage_options must be a dict, not {type(options).__name__}")
    text = re.sub("^file:/(?!/)", "file:///", text, flags=re.IGNORECASE)  # as Java writes it
    if not (match := _URL.match(text)):
        return _open_path(text, options, fsync)
    scheme, rest = match[1].lower(), match[2].rstrip()
    host, _, path = rest.partition("/")
    if scheme in _BUCKETS:
        # It is not shown, as it may be "key:secret@bucket", even with a slash in the secret.
        if not _BUCKET.fullmatch(host) or (":" in host and "@" in path):
            raise InvalidArgumentError(
                f"{scheme}:// must be followed by a bucket's name; "
                "credentials and endpoints go in storage_options"
            )
        return _BUCKETS[scheme](host, options), _prefix(path)
    if scheme in ("http", "https"):
        from shardwise.store.http import HTTPStore  # aiohttp is slow to import

        _, authority, path, query, _ = _WEB.split(rest, maxsplit=1)
        return HTTPStore(scheme, authority, query, options), _prefix(unquote(path))
    if scheme == "memory":
        _refuse_options("memory://", options)
        return MemoryStore(host), _prefix(path)
    if scheme == "file":
        if host.lower() not in ("", "localhost"):
            raise InvalidArgumentError(
                "a file URL starts with file:/// and an absolute path; or give a plain path"
            )
        return _open_path(unquote(f"/{path}", errors="surrogateescape"), options, fsync)
    raise InvalidArgumentError(
        f"{scheme}:// is not supported; use a path, file://, memory://, s3://, gs:// or http(s)://"
    )


def _open_path(path: str, options: Mapping[str, Any], fsync: bool) -> tuple[Store, str]:
    if path.lower().startswith(_MANGLED):
        raise InvalidArgumentError(
            f"{path.partition('/')[0]}/ lacks a slash; pass a URL as a str, since Path drops one"
        )
    _refuse_options("a local path", options)
    if "\0" in path:
        raise InvalidArgumentError(f"a path may not hold a NUL, as {path!r} does")
    path = os.path.expanduser(path)
    # Only the file system knows where ".." leads after a symbolic link.
    path = os.path.realpath(path) if ".." in path else os.path.abspath(path)
    return LocalStore("/", fsync), _prefix(path)


def _prefix(path: str) -> str:
    prefix = "/".join([part for part in path.split("/") if part not in ("", ".")])
    return prefix and check_key(prefix)


def _refuse_options(what: str, options: Mapping[str, Any]) -> None:
    if options:
        raise InvalidArgumentError(f"{what} takes no storage_options, but got {list(options)}")
