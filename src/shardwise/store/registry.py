"""From what a user types to a backend and a key prefix."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from shardwise.errors import InvalidArgumentError
from shardwise.store.bucket.azure import AzureStore
from shardwise.store.bucket.gcs import GCSStore
from shardwise.store.bucket.s3 import S3Store
from shardwise.store.contract import Store, check_key
from shardwise.store.features import features_of
from shardwise.store.local import LocalStore
from shardwise.store.memory import MemoryStore

Opener: TypeAlias = Callable[[str, Mapping[str, Any], bool], tuple[Store, str]]
"""Takes what follows "scheme://", the storage options and `fsync`."""

_URL = re.compile(r"\s*([a-z][a-z0-9+.:-]+)://(.*)", re.IGNORECASE | re.DOTALL)
_SHORT_FILE_URL = re.compile("^file:/(?!/)", re.IGNORECASE)  # as Java writes it
_WEB = re.compile(r"([^/?#]*)([^?#]*)\??([^#]*)")
_BUCKET = re.compile(
    r"(?:[\w.-]*:(?!\d+$))?\$?[\w.-]+", re.ASCII
)  # tenant:bucket and $web; no port
_AZURE_HOST = re.compile(r"(\$?[\w-]+)@([\w-]+)\.(?:dfs|blob)\.([\w.-]+)")
_ZIP = re.compile(r"\.(zip|ozx)(?=/|$)", re.IGNORECASE)
_ALIASES = {"gcs": "gs", "abfs": "az", "abfss": "az", "azure": "az"}
BUCKET_SCHEMES = ("s3", "gs", "az")


def scheme_of(url: str | os.PathLike[str]) -> str | None:
    """Returns a URL's scheme as usually spelled, such as "gs" for GCS://. None for a path."""
    return _split(os.fspath(url))[0]


def is_supported(url: str) -> bool:
    """True for a path or one of our schemes; false for fsspec's others, and its "a::b" chains."""
    return scheme_of(url) in (None, *_SCHEMES) and not re.match(r"\w+::", url)


def open_backend(
    url: object,
    storage_options: Mapping[str, Any] | None = None,
    *,
    fsync: bool = False,
) -> tuple[Store, str]:
    """The backend for a whole bucket, host or disk, and the prefix of `url`. Makes no request."""
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str) or not text:
        shown = "''" if text == "" else type(url).__name__  # its value may hold a secret
        raise InvalidArgumentError(f"expected a URL or a path, not {shown}")
    options = storage_options or {}
    if not isinstance(options, Mapping):
        raise InvalidArgumentError(f"storage_options must be a dict, not {type(options).__name__}")
    scheme, rest = _split(text)
    if scheme is None:
        return into_zips(*_open_path(text, options, fsync))
    if scheme not in _SCHEMES:
        known = ", ".join(f"{name}://" for name in _SCHEMES)
        raise InvalidArgumentError(f"{scheme}:// is not supported; use a path or one of {known}")
    return into_zips(*_SCHEMES[scheme](rest, options, fsync))


def into_zips(store: Store, prefix: str) -> tuple[Store, str]:
    """Wrap the store in a `ZipStore` for each part of the prefix that may be a zip file.

    A name such as a.zip may also be a folder. A remote store finds out which at its first request.
    """
    for match in _ZIP.finditer(prefix):
        from shardwise.store.zip.store import ZipStore  # zipfile is slow to import

        key, features = prefix[: match.end()], features_of(store)
        if not (blocking := features.blocking):
            store = ZipStore(store, key)
        elif os.path.isfile(store.locate(key)) if features.disk else blocking.open(key):
            store = ZipStore(store, key, is_zip=True)
    return store, prefix


def holder_of_zip(store: Store, prefix: str) -> Store | None:
    """If the prefix is named like a zip file, the store in which it is a plain key."""
    if not any(match.end() == len(prefix) for match in _ZIP.finditer(prefix)):
        return None
    from shardwise.store.zip.store import ZipStore

    return store.outside(prefix) if isinstance(store, ZipStore) else store


def _split(text: str) -> tuple[str | None, str]:
    if not (match := _URL.match(_SHORT_FILE_URL.sub("file:///", text))):
        return None, text
    scheme = match[1].lower()
    return _ALIASES.get(scheme, scheme), match[2].rstrip()


def _open_bucket(
    kind: type[S3Store | GCSStore | AzureStore], rest: str, options: Mapping[str, Any], fsync: bool
) -> tuple[Store, str]:
    bucket, _, path = rest.partition("/")
    # The error omits it, as it may be "key:secret@bucket", even with a slash in the secret.
    if not _BUCKET.fullmatch(bucket) or (":" in bucket and "@" in path):
        raise InvalidArgumentError(
            f"{kind.scheme}:// must be followed by a bucket's name; "
            "credentials and endpoints go in storage_options"
        )
    return kind(bucket, options), key_prefix(path)


def _open_azure(rest: str, options: Mapping[str, Any], fsync: bool) -> tuple[Store, str]:
    place, _, query = rest.partition("?")
    in_url = {}
    if "sig=" in query.lower():
        rest, in_url = place, {"sas_key": query.replace("&amp;", "&")}
    if host := _AZURE_HOST.fullmatch(rest.partition("/")[0]):
        rest, in_url["account_name"] = host[1] + rest[host.end() :], host[2]
        if host[3] != "core.windows.net":
            in_url["endpoint"] = f"https://{host[2]}.blob.{host[3]}"
    return _open_bucket(AzureStore, rest, {**in_url, **options}, fsync)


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
    "az": _open_azure,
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
