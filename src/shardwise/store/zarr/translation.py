"""From a store of zarr-python to our own backend for the same place, with the same identity.

Only what is known to mean the same is translated. A subclass may behave in any way, so classes
are matched exactly. All else goes through the adapter, where it keeps its own behaviour.
"""

import asyncio
import contextlib
import functools
import json
import os
import urllib.request
import weakref
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from zarr.storage import FsspecStore, LocalStore, ObjectStore, StorePath
from zarr.storage._fsspec import ALLOWED_EXCEPTIONS

from shardwise.errors import InvalidArgumentError
from shardwise.store import environment
from shardwise.store.bucket.azure import AzureStore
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
use_listings_cache access blocksize check_connection connection_timeout consistency
default_timeout location_mode parameter_validation request_checksum_calculation
response_checksum_validation secure_serialize socket_timeout tcp_keepalive user_agent
user_agent_extra version_aware"""
_S3FS = {
    **{name: name for name in ("anon", "key", "profile", "requester_pays", "secret", "token")},
    **{f"aws_{name}": name for name in ("access_key_id", "secret_access_key", "session_token")},
    **{
        "endpoint_url": "endpoint",
        "region_name": "region",
        "username": "key",
        "password": "secret",
        "BucketKeyEnabled": "sse_bucket_key_enabled",
        "RequestPayer": "requester_pays",
        "ServerSideEncryption": "server_side_encryption",
        "SSEKMSKeyId": "sse_kms_key_id",
    },
    **{it: it for it in ("addressing_style", "proxies", "signature_version", "use_ssl", "verify")},
}
_ADLFS = """account_host account_key account_name anon client_id client_secret connection_string
credential sas_token tenant_id"""
_NESTED = ("client_kwargs", "config_kwargs", "s3", "s3_additional_kwargs", "session_kwargs")


# Stores in memory, a zip file that is open for writing, and icechunk, which settles races itself.
_WITHOUT_RIVALS = {
    "fsspec.MemoryFileSystem",
    "icechunk.IcechunkStore",
    "obstore.MemoryStore",
    "zarr.MemoryStore",
    "zarr.ZipStore",
}

_environments: dict[int, dict[str, str]] = {}


class _NotExactError(Exception):
    """Our own backend might behave differently from the user's store. It says why."""


def open_zarr_store(
    given: Any,
    loop: asyncio.AbstractEventLoop | None = None,
    fsync: bool = False,
) -> Opened:
    """A backend, and the prefix in it of a `Store` or `StorePath`. Makes no request."""
    store, path = (given.store, given.path) if isinstance(given, StorePath) else (given, "")
    opened: Opened = ZarrAdapter(store, loop), path
    with contextlib.suppress(_NotExactError, InvalidArgumentError):
        opened = _translate(store, path, fsync)
    opened[0].writable &= not store.read_only
    return opened[0], key_prefix(opened[1])


def _translate(store: Any, path: str, fsync: bool) -> Opened:
    if folder := folder_of(store):
        backend, root = open_backend(folder, fsync=fsync)
    elif not path.isprintable():
        raise _NotExactError("its path has a control character")
    elif not is_in_first_environment(store):
        raise _NotExactError("the variables for endpoints or keys changed after the store was made")
    elif type(store) is ObjectStore:
        backend, root = _by_class(store.store, _FROM_OBSTORE)(store.store)
    elif type(store) is not FsspecStore:
        raise _NotExactError(f"its store is a {type(store).__name__}")
    elif store.allowed_exceptions != ALLOWED_EXCEPTIONS:
        raise _NotExactError("the store's setting allowed_exceptions has no counterpart")
    else:
        whole = f"{store.path.rstrip('/')}/{path}"  # for a web host, it is all escaped text
        return _by_class(store.fs, _FROM_FSSPEC)(store.fs, whole)
    return backend, f"{root}/{path}"


def why_unprotected(store: Any, path: str) -> str | None:
    """Says why a store is behind the adapter, unless no other process can be writing to it."""
    inner = store
    while not any(_class_of(kind) in _WITHOUT_RIVALS for kind in type(inner).__mro__):
        wrapped = (getattr(inner, name, None) for name in ("_store", "store", "sync_fs", "fs"))
        if (inner := next((it for it in wrapped if it is not None), None)) is None:
            try:
                _translate(store, path, fsync=False)
            except (_NotExactError, InvalidArgumentError) as error:
                return str(error)
            break
    return None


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
    kind = thing if isinstance(thing, type) else type(thing)
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def _by_class(thing: object, table: Mapping[str, Callable[..., Opened]]) -> Callable[..., Opened]:
    if _class_of(thing) not in table:
        raise _NotExactError(f"its store is on a {type(thing).__name__}")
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


class _AzureAsObstore(_AsObstore, AzureStore):
    def _find_address(self) -> str | None:
        return AzureStore._find_address(self)  # noqa: SLF001

    def _variables_for_obstore(self) -> Mapping[str, str]:
        return self._environment


def _obstore_bucket(kind: type[_AsObstore]) -> Callable[[Any], Opened]:
    def translate(store: Any) -> Opened:
        options = {name: getattr(store, name) for name in ("client_options", "credential_provider")}
        config = {name: it for name, it in store.config.items() if name != "copy_if_not_exists"}
        bucket = config.pop("bucket", None) or config.pop("container_name")
        return kind(bucket, config | options), store.prefix or ""

    return translate


def _obstore_web(store: Any) -> Opened:
    options = dict(store.client_options or {})
    headers = options.pop("default_headers", {})
    text = {name: os.fsdecode(value) for name, value in headers.items()}
    return open_backend(store.url, {"client_options": options, "headers": text})


def _flat(options: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each setting's full name, its own name, and its value."""
    for name, value in options.items():
        if name in _NESTED:
            yield from _flat(value or {}, f"{path}{name}.")
        else:
            yield path + name, name, value


def _settings(fs: Any, known: Mapping[str, str]) -> dict[str, Any]:
    """The options of a file system, under our names."""
    found: dict[str, Any] = {}
    for full_name, name, value in _flat(fs.storage_options):
        # These two are on unless they are switched off, and all others are off unless set.
        is_default = value in (True, None) if name in ("use_ssl", "verify") else not value
        if is_default or name in _TUNING.split():
            continue
        if name not in known or found.setdefault(known[name], value) != value:
            raise _no_counterpart(full_name)
    if fs.storage_args:
        raise _NotExactError("its file system was given arguments by position")
    return found


def _no_counterpart(setting: str) -> _NotExactError:
    return _NotExactError(f"the store's setting {setting} has no counterpart")


def _s3fs(fs: Any, path: str) -> Opened:
    options, url = _settings(fs, _S3FS), f"s3://{path.removeprefix('s3://')}"
    options.pop("use_ssl", None)  # an endpoint names its scheme, and Amazon's serves both
    options["client_options"] = _s3fs_client(
        options.pop("verify", True), options.pop("proxies", {})
    )
    if "requester_pays" in options:
        options["requester_pays"] = True
    if type(signature := options.pop("signature_version", "s3v4")).__name__ == "UNSIGNED":
        options["anon"] = True
    elif signature not in ("s3v4", "v4"):
        raise _no_counterpart("signature_version")
    if os.environ.get("AWS_ENDPOINT") and "endpoint" not in options:
        raise _NotExactError("s3fs ignores the variable AWS_ENDPOINT, which shardwise would use")
    is_virtual = options.pop("addressing_style", None) == "virtual"
    backend, prefix = open_backend(url, options)
    # fsspec hands out an earlier file system again, whatever the environment has become.
    live = getattr(getattr(getattr(fs, "_s3", None), "meta", None), "endpoint_url", None)
    if live and not backend.endpoint.startswith(
        "s3://" if ".amazonaws.com" in live and "endpoint" not in options else live.rstrip("/")
    ):
        raise _NotExactError("the variable for the endpoint changed after the store was made")
    if not is_virtual or backend.endpoint.startswith("s3://"):  # Amazon serves both styles
        return backend, prefix
    host, _, bucket = backend.endpoint.rpartition("/")
    virtual = {
        "endpoint": host.replace("://", f"://{bucket}."),
        "virtual_hosted_style_request": True,
    }
    return open_backend(url, options | virtual)


def _s3fs_client(verify: Any, proxies: Mapping[str, str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if verify is False:
        options["allow_invalid_certificates"] = True
    elif verify is not True:
        try:
            options["root_certificate"] = Path(verify).read_bytes()
        except OSError:
            raise _no_counterpart("verify") from None
    if len(addresses := {*proxies.values()}) > 1:
        raise _no_counterpart("proxies")
    return options | ({"proxy_url": addresses.pop()} if addresses else {})


class _GcsfsLogin:
    """Gives obstore the token of a gcsfs file system, however that has logged in."""

    refresh_threshold = timedelta(0)

    def __init__(self, fs: Any) -> None:
        self._fs = fs

    def __call__(self) -> dict[str, Any]:
        (login := self._fs.credentials).maybe_refresh()  # which it does minutes before the expiry
        soon = datetime.now(UTC) + timedelta(minutes=1)
        return {"token": login.credentials.token, "expires_at": soon}


_login_of = functools.lru_cache(32)(_GcsfsLogin)  # so that arrays share their connections


def _gcsfs(fs: Any, path: str) -> Opened:
    names = "endpoint_url", "requester_pays", "token", "trust_env"
    given, options = _settings(fs, dict(zip(names, names))), dict[str, Any]()
    token, method = given.get("token"), fs.credentials.method
    if method == "anon":
        options["skip_signature"] = True
    elif isinstance(token, dict) and token.get("type") == "service_account":
        options["service_account_key"] = json.dumps(token)
    elif method == "token" and isinstance(token, str):
        options["application_credentials" if os.path.exists(token) else "bearer_token"] = token
    elif method != "google_default" or any(map(os.environ.get, KEY_VARIABLES)):
        options["credential_provider"] = _login_of(fs)
    if payer := given.get("requester_pays"):
        project = payer if isinstance(payer, str) else fs.project
        options["client_options"] = {"default_headers": {"x-goog-user-project": project}}
    location = fs._location  # noqa: SLF001
    if location != "https://storage.googleapis.com" or os.environ.get("GOOGLE_BASE_URL"):
        options["base_url"] = location
    return open_backend(f"gs://{path.rpartition('://')[2]}", options)


def _adlfs(fs: Any, path: str) -> Opened:
    names = _ADLFS.split()
    given = _settings(fs, dict(zip(names, names)))
    # Its attributes also hold what it took from the environment.
    options = {name: value for name in names if (value := getattr(fs, name, None))}
    options.pop("credential", None)
    if host := options.pop("account_host", None):
        options["endpoint"] = f"https://{host}"
    if isinstance(secret := given.get("credential"), str):
        options["sas_token" if "sig=" in secret else "account_key"] = secret
    elif secret:
        raise _no_counterpart("credential")
    if options.keys() & {"account_key", "client_secret", "connection_string", "sas_token"}:
        options.pop("anon", None)
    return open_backend(f"az://{fs._strip_protocol(path)}", options)  # noqa: SLF001


def _fsspec_web(fs: Any, path: str) -> Opened:
    # fsspec ignores the proxies in the environment, and we would use them.
    if "?" in path or "#" in path or urllib.request.getproxies().keys() - {"no"}:
        raise _NotExactError("its address has a query, or a proxy is set")
    return open_backend(path, _settings(fs, {"headers": "headers"}))


_FROM_OBSTORE = {
    "obstore.S3Store": _obstore_bucket(_S3AsObstore),
    "obstore.GCSStore": _obstore_bucket(_GCSAsObstore),
    "obstore.AzureStore": _obstore_bucket(_AzureAsObstore),
    "obstore.HTTPStore": _obstore_web,
}
_FROM_FSSPEC = {
    "s3fs.S3FileSystem": _s3fs,
    "gcsfs.GCSFileSystem": _gcsfs,
    "gcsfs.ExtendedGcsFileSystem": _gcsfs,
    "adlfs.AzureBlobFileSystem": _adlfs,
    "fsspec.HTTPFileSystem": _fsspec_web,
}
