"""From what a user types to a backend and a key prefix."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from shardwise.errors import InvalidArgumentError
from shardwise.store.bucket.gcs import GCSStore
from shardwise.store.bucket.s3 import S3Store
from shardwise.store.contract import Store, check_key
from shardwise.store.local import LocalStore
from shardwise.store.memory import MemoryStore

Opener: TypeAlias = Callable[[str, Mapping[str, Any], bool], tuple[Store, str]]
"""Takes what follows "scheme://", the storage options and `fsync`."""

_URL = re.compile(r"\s*([a-z][a-z0-9+.:-]+)://(.*)", re.IGNORECASE | re.DOTALL)
_SHORT_FILE_URL = re.compile("^file:/(?!/)", re.IGNORECASE)  # as Java writes it
_WEB = re.compile(r"([^/?#]*)([^?#]*)\??([^#]*)")
_BUCKET = re.compile(r"(?:[\w.-]*:(?!\d+$))?[\w.-]+", re.ASCII)  # Ceph's tenant:bucket; no port
_ALIASES = {"gcs": "gs"}


def scheme_of(url: str | os.PathLike[str]) -> str | None:
    """In its usual spelling, such as "gs" for GCS://, whether supported or not. None for a path."""
    return _split(os.fspath(url))[0]


def is_supported(url: str) -> bool:
    return scheme_of(url) in (None, *_SCHEMES)


def open_backend(
    url: object,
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
    scheme, rest = _split(text)
    if scheme is None:
        return _open_path(text, options, fsync)
    if scheme not in _SCHEMES:
        known = ", ".join(f"{name}://" for name in _SCHEMES)
        raise InvalidArgumentError(f"{scheme}:// is not supported; use a path or one of {known}")
    return _SCHEMES[scheme](rest, options, fsync)


def _split(text: str) -> tuple[str | None, str]:
    if not (match := _URL.match(_SHORT_FILE_URL.sub("file:///", text))):
        return None, text
    scheme = match[1].lower()
    return _ALIASES.get(scheme, scheme), match[2].rstrip()


def _open_bucket(
    kind: type[S3Store | GCSStore], rest: str, options: Mapping[str, Any], fsync: bool
) -> tuple[Store, str]:
    bucket, _, path = rest.partition("/")
    # It is not shown, as it may be "key:secret@bucket", even with a slash in the secret.
    if not _BUCKET.fullmatch(bucket) or (":" in bucket and "@" in path):
        raise InvalidArgumentError(
            f"{kind.scheme}:// must be followed by a bucket's name; "
            "credentials and endpoints go in storage_options"
        )
    return kind(bucket, options), key_prefix(path)


def _open_web(scheme: str, rest: str, options: Mapping[str, Any], fsync: bool) -> tuple[Store, str]:
    from shardwise.store.http.store import HTTPStore  # aiohttp is slow to import

    _, authority, path, query, _ = _WEB.split(rest, maxsplit=1)
    return HTTPStore(scheme, authority, query, options), key_prefix(unquote(path))


def _open_memory(rest: str, options: Mapping[str, Any], fsync: bool) -> tuple[Store, str]:
    _refuse_options("memory://", options)
    name, _, path = rest.partition("/")
    return MemoryStore(name), key_prefix(path)


def _open_file(rest: str, options: Mapping[str, Any], fsync: bool) -> tuple[Store, str]:
    host, _, path = rest.partition("/")
    if host.lower() not in ("", "localhost"):
        raise InvalidArgumentError(
            "a file URL starts with file:/// and an absolute path; or give a plain path"
        )
    return _open_path(unquote(f"/{path}", errors="surrogateescape"), options, fsync)


_SCHEMES: dict[str, Opener] = {
    "file": _open_file,
    "memory": _open_memory,
    "s3": functools.partial(_open_bucket, S3Store),
    "gs": functools.partial(_open_bucket, GCSStore),
    "http": functools.partial(_open_web, "http"),
    "https": functools.partial(_open_web, "https"),
}
_MANGLED = tuple(f"{scheme}:/" for scheme in (*_SCHEMES, *_ALIASES))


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
    return LocalStore("/", fsync), key_prefix(path)


def key_prefix(path: str) -> str:
    prefix = "/".join([part for part in path.split("/") if part not in ("", ".")])
    return prefix and check_key(prefix)


def _refuse_options(what: str, options: Mapping[str, Any]) -> None:
    if options:
        raise InvalidArgumentError(f"{what} takes no storage_options, but got {list(options)}")
