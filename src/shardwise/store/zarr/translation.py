"""From a store of zarr-python to our own backend for the same place, with the same identity.

Only what is known to mean the same is translated. A subclass may behave in any way, so classes
are matched exactly. All else goes through the adapter, where it keeps its own behaviour.
"""

import asyncio
import contextlib
import json
import os
import urllib.request
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from zarr.storage import FsspecStore, LocalStore, ObjectStore, StorePath
from zarr.storage._fsspec import ALLOWED_EXCEPTIONS

from shardwise.errors import InvalidArgumentError
from shardwise.store import environment
from shardwise.store.bucket import profiles
from shardwise.store.bucket.azure import AzureStore, has_credentials
from shardwise.store.bucket.clients import BucketClients, Connection
from shardwise.store.bucket.gcs import KEY_VARIABLES, GCSStore
from shardwise.store.bucket.s3 import S3Store
from shardwise.store.contract import Store
from shardwise.store.registry import key_prefix, open_backend
from shardwise.store.zarr.adapter import ZarrAdapter

Opened = tuple[Store, str]

# Options of fsspec, s3fs, gcsfs and botocore that bear on speed alone.
_TUNING = """asynchronous batch_size block_size cache_options cache_regions cache_timeout
cache_type connect_timeout default_block_size default_cache_type default_fill_cache
default_location fixed_upload_size listings_expiry_time loop max_concurrency max_paths
max_pool_connections project read_timeout requests_timeout retries skip_instance_cache timeout
use_listings_cache"""
_S3FS = {
    **{name: name for name in ("anon", "key", "profile", "requester_pays", "secret", "token")},
    **{f"aws_{name}": name for name in ("access_key_id", "secret_access_key", "session_token")},
    **{
        "endpoint_url": "endpoint",
        "region_name": "region",
        "username": "key",
        "password": "secret",
    },
}


_environments: dict[int, dict[str, str]] = {}


class _NotExactError(Exception):
    """Our own backend might behave differently from the user's store."""


def open_zarr_store(
    given: Any,
    loop: asyncio.AbstractEventLoop | None = None,
    fsync: bool = False,
    needs_folder: bool = False,
) -> Opened:
    """A backend, and the prefix in it of a `Store` or `StorePath`. Makes no request."""
    store, path = (given.store, given.path) if isinstance(given, StorePath) else (given, "")
    backend: Store = ZarrAdapter(store, loop)
    root = ""
    with contextlib.suppress(_NotExactError, InvalidArgumentError):
        if folder := folder_of(store):
            if needs_folder and not os.path.isdir(os.path.join(folder, path)):
                raise _NotExactError  # where zarr reads the fill value, we would raise
            backend, root = open_backend(folder, fsync=fsync)
        elif not (path.isprintable() and is_in_first_environment(store)):
            raise _NotExactError
        elif type(store) is ObjectStore:
            backend, root = _by_class(store.store, _FROM_OBSTORE)(store.store)
        elif type(store) is FsspecStore and store.allowed_exceptions == ALLOWED_EXCEPTIONS:
            whole = f"{store.path.rstrip('/')}/{path}"  # for a web host, it is all escaped text
            (backend, root), path = _by_class(store.fs, _FROM_FSSPEC)(store.fs, whole), ""
    backend.writable &= not store.read_only
    return backend, key_prefix(f"{root}/{path}")


def is_in_first_environment(store: Any) -> bool:
    """Whether the variables for endpoints and keys are as when we first saw the store's client."""
    if (client := _client_of(store)) is None:
        return True
    now = environment.snapshot()
    if id(client) not in _environments:
        weakref.finalize(client, _environments.pop, id(client), None)
    return _environments.setdefault(id(client), now) == now


def _client_of(store: Any) -> Any:
    """The fsspec or obstore client inside a store, if we can translate its class; else None."""
    inner = store.fs if type(store) is FsspecStore else type(store) is ObjectStore and store.store
    return inner if _class_of(inner) in (*_FROM_FSSPEC, *_FROM_OBSTORE) else None


def is_bucket(store: Any) -> bool:
    return _client_of(store) is not None


def folder_of(store: Any) -> str | None:
    """Where a store on local disk is now. It can be moved, and its path may be relative."""
    if type(store) is LocalStore:
        root = store.root
        return str(root) if root.is_absolute() else os.path.join(os.getcwd(), root)
    if type(store) is ObjectStore and _class_of(store.store) == "obstore.LocalStore":
        return os.path.abspath(store.store.prefix or "/")
    inner = getattr(store.fs, "sync_fs", None) if type(store) is FsspecStore else None
    if inner and _class_of(inner) == "fsspec.LocalFileSystem":
        return str(inner._strip_protocol(store.path))  # noqa: SLF001
    return None


def _class_of(thing: object) -> str:
    return f"{type(thing).__module__.partition('.')[0]}.{type(thing).__name__}"


def _by_class(thing: object, table: Mapping[str, Callable[..., Opened]]) -> Callable[..., Opened]:
    if _class_of(thing) not in table:
        raise _NotExactError
    return table[_class_of(thing)]


class _AsObstore(BucketClients):
    """Finds credentials and the endpoint as the user's obstore client does: in no AWS profile."""

    def _find_address(self) -> str | None:
        return BucketClients._find_address(self)  # noqa: SLF001

    async def _configure(self, connection: Connection) -> dict[str, Any]:
        return self._options | ({self._address_option: self._address} if self._address else {})


class _S3AsObstore(_AsObstore, S3Store):
    def _find_address(self) -> str | None:
        return os.environ.get("AWS_ENDPOINT_URL_S3") or super()._find_address()

    async def _configure(self, connection: Connection) -> dict[str, Any]:
        return {"disable_bulk_delete": True} | await super()._configure(connection)  # as S3Store


class _GCSAsObstore(_AsObstore, GCSStore):
    pass


def _obstore_bucket(kind: type[_AsObstore]) -> Callable[[Any], Opened]:
    def translate(store: Any) -> Opened:
        options = {name: getattr(store, name) for name in ("client_options", "credential_provider")}
        config = {name: it for name, it in store.config.items() if name != "copy_if_not_exists"}
        return kind(config.pop("bucket"), config | options), store.prefix or ""

    return translate


def _obstore_azure(store: Any) -> Opened:
    config = dict(store.config)
    options = {name: getattr(store, name) for name in ("client_options", "credential_provider")}
    in_environment = any(name.startswith("AZURE_STORAGE_") for name in os.environ)
    if in_environment or not has_credentials(config | options):
        raise _NotExactError  # obstore seeks credentials in another order
    return AzureStore(config.pop("container_name"), config | options), store.prefix or ""


def _obstore_web(store: Any) -> Opened:
    options = dict(store.client_options or {})
    headers = options.pop("default_headers", {})
    text = {name: os.fsdecode(value) for name, value in headers.items()}
    return open_backend(store.url, {"client_options": options, "headers": text})


def _settings(fs: Any, known: Mapping[str, str]) -> dict[str, Any]:
    """The options of a file system, under our names."""
    flat = dict(fs.storage_options)
    pairs = [
        pair
        for name in ("client_kwargs", "config_kwargs")
        for pair in (flat.pop(name, None) or {}).items()
    ]
    found: dict[str, Any] = {}
    for name, value in [*flat.items(), *pairs]:
        # These two are on unless they are switched off, and all others are off unless set.
        is_default = value in (True, None) if name in ("use_ssl", "verify") else not value
        if is_default or name in _TUNING.split():
            continue
        if name not in known or found.setdefault(known[name], value) != value:
            raise _NotExactError
    if fs.storage_args:
        raise _NotExactError
    return found


def _s3fs(fs: Any, path: str) -> Opened:
    options = _settings(fs, _S3FS | {"use_ssl": "use_ssl"})
    has_endpoint, profile = "endpoint" in options, profiles.settings(options.get("profile"))
    # The first two are boto's alone, and AWS_ENDPOINT is obstore's. An endpoint names its scheme.
    other = os.environ.get("AWS_CA_BUNDLE") or profile.get("ca_bundle")
    elsewhere = not options.pop("use_ssl", True) or os.environ.get("AWS_ENDPOINT")
    if other or (elsewhere and not has_endpoint):
        raise _NotExactError
    backend, prefix = open_backend(f"s3://{path.removeprefix('s3://')}", options)
    # fsspec hands out an earlier file system again, whatever the environment has become.
    live = getattr(getattr(getattr(fs, "_s3", None), "meta", None), "endpoint_url", None)
    if live and not backend.endpoint.startswith(
        "s3://" if ".amazonaws.com" in live and not has_endpoint else live.rstrip("/")
    ):
        raise _NotExactError
    return backend, prefix


def _gcsfs(fs: Any, path: str) -> Opened:
    options = _settings(fs, {"endpoint_url": "base_url", "token": "token"})
    token, method = options.pop("token", None), fs.credentials.method
    if method == "anon":
        options["skip_signature"] = True
    elif isinstance(token, dict) and token.get("type") == "service_account":
        options["service_account_key"] = json.dumps(token)
    elif method == "token" and isinstance(token, str):
        options["application_credentials" if os.path.exists(token) else "bearer_token"] = token
    elif method != "google_default" or any(map(os.environ.get, KEY_VARIABLES)):
        raise _NotExactError
    if (location := fs._location) != "https://storage.googleapis.com":  # noqa: SLF001
        options["base_url"] = location
    elif os.environ.get("GOOGLE_BASE_URL"):
        raise _NotExactError
    return open_backend(f"gs://{path.rpartition('://')[2]}", options)


def _fsspec_web(fs: Any, path: str) -> Opened:
    # fsspec ignores the proxies in the environment, and we would use them.
    if "?" in path or "#" in path or urllib.request.getproxies().keys() - {"no"}:
        raise _NotExactError
    return open_backend(path, _settings(fs, {"headers": "headers"}))


_FROM_OBSTORE = {
    "obstore.S3Store": _obstore_bucket(_S3AsObstore),
    "obstore.GCSStore": _obstore_bucket(_GCSAsObstore),
    "obstore.AzureStore": _obstore_azure,
    "obstore.HTTPStore": _obstore_web,
}
_FROM_FSSPEC = {
    "s3fs.S3FileSystem": _s3fs,
    "gcsfs.GCSFileSystem": _gcsfs,
    "gcsfs.ExtendedGcsFileSystem": _gcsfs,
    "fsspec.HTTPFileSystem": _fsspec_web,
}
