"""From our stores and their credentials to icechunk's."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from shardwise.concurrency import runtime
from shardwise.errors import InvalidArgumentError, MissingExtraError, StoreError
from shardwise.store.bucket.clients import BucketClients
from shardwise.store.contract import Store
from shardwise.store.features import features_of
from shardwise.store.http.store import HTTPStore
from shardwise.store.references.grants import Targets
from shardwise.store.references.relay import Relay
from shardwise.store.registry import scheme_of
from shardwise.store.remote import is_on

# By scheme: icechunk's name for it, and for each of our credentials.
_KINDS = {"s3": "s3", "gs": "gcs", "az": "azure"}
_CREDENTIALS = {
    "s3": {name: name for name in ("access_key_id", "secret_access_key", "session_token")},
    "gs": {
        "service_account": "service_account_file",
        **{it: it for it in ("application_credentials", "bearer_token", "service_account_key")},
    },
    "az": {"account_key": "access_key", "sas_key": "sas_token", "token": "bearer_token"},
}
_PROVIDED = {"s3": "session_token", "gs": "bearer_token", "az": "token"}  # as "token"
_PROVIDER = re.compile("^(azure_(storage_)?|google_)")


class Access:
    """Makes the arguments with which icechunk opens one repository."""

    may_expire = False
    """Whether any of the credentials are good only for a while."""

    def __init__(self, icechunk: Any, targets: Targets) -> None:
        self._icechunk, self._targets = icechunk, targets

    async def storage(self, home: Store, key: str) -> Any:
        icechunk = self._icechunk
        if features_of(home).disk and self._targets.grants.confine:
            relay = runtime.current().shared(Relay, Relay)
            return icechunk.gcs_storage(**await relay.arguments_for(home))
        if features_of(home).disk:
            return icechunk.local_filesystem_storage(home.locate(key))
        if isinstance(home, HTTPStore):
            if not hasattr(icechunk, "http_storage"):
                raise MissingExtraError(f"{home.locate(key)}: on a web host, needs icechunk 2")
            return icechunk.http_storage(home.plain_address(key)[0], **_headers_for(home))
        if not isinstance(home, BucketClients):
            raise InvalidArgumentError(
                f"{home.locate(key)}: icechunk reads only from a disk, a bucket or a web host"
            )
        server, credentials = await self._login(home)
        if home.scheme == "gs":
            server = {"config": server["opts"]}
        place = {"container" if home.scheme == "az" else "bucket": home.bucket, "prefix": key}
        return getattr(icechunk, f"{_KINDS[home.scheme]}_storage")(**place, **server, **credentials)

    async def _login(self, store: BucketClients) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the arguments that name a bucket's server, and those with its credentials."""
        settings = await store.settings()
        if provide := settings.get("credential_provider"):
            provided = await runtime.current().work(provide)
            provided = await provided if inspect.isawaitable(provided) else provided
            settings |= provided | {_PROVIDED[store.scheme]: provided.get("token")}
            self.may_expire = True
        names = _CREDENTIALS[store.scheme]
        credentials = {names[name]: settings[name] for name in names if settings.get(name)}
        if is_on(settings.get("skip_signature")):
            credentials = {"anonymous": True}
        return _server(store, settings), credentials or {"from_env": True}

    async def virtual_chunks(self, config: Any) -> tuple[Any, dict[str, Any]]:
        """Returns a repository's settings, and credentials for the containers that may open.

        The repository names a server for each. Where credentials go, it is ours instead.
        """
        icechunk, allowed = self._icechunk, {}
        containers = dict((config and config.virtual_chunk_containers) or {})
        for place in self._targets.grants.places:  # one may be only a part of a container
            part = f"{'file://' * place.startswith('/')}{place.rstrip('/')}/"
            if around := max(filter(part.startswith, containers), key=len, default=None):
                containers[part] = containers[around]
        for prefix, container in containers.items():
            try:
                store = self._targets.open(prefix).store
            except StoreError:
                continue
            if not self._is_elsewhere(prefix, container.store, store):
                server, allowed[prefix] = await self._container(prefix, container.store, store)
            elif scheme_of(prefix) == "s3":  # the others' settings could bring credentials back
                server, allowed[prefix] = None, icechunk.s3_anonymous_credentials()
            else:
                continue
            if server:
                name = container.url_prefix == prefix and getattr(container, "name", None)
                named = {"name": name} if name else {}
                replaced = icechunk.VirtualChunkContainer(prefix, server, **named)
                config.set_virtual_chunk_container(replaced)
        return config, icechunk.containers_credentials(allowed)

    def _is_elsewhere(self, prefix: str, theirs: Any, store: Store) -> bool:
        """Whether a container lies on another server than our store, whose bytes may differ."""
        if not isinstance(store, BucketClients):
            return False
        (address, account), ours = _stated_server(theirs), store.server_options()
        if account != ours.get("account_name"):
            return True
        if self._targets.grants.place_of(prefix) is not None:
            return False
        own = next(iter(ours.values()), "").rstrip("/")
        if not address:  # which is the provider's, unless the user's own settings are for it
            return not (self._targets.is_local or not own or own.endswith(".core.windows.net"))
        return address != own

    async def _container(self, prefix: str, theirs: Any, store: Store) -> tuple[Any, Any]:
        """Returns the server to use in place of `theirs`, and the credentials for it."""
        icechunk = self._icechunk
        if isinstance(store, HTTPStore):
            server = icechunk.http_store(**_headers_for(store))
            return server, getattr(icechunk.credentials, "HttpAccess", None)
        if not isinstance(store, BucketClients):
            server = icechunk.local_filesystem_store(prefix.removeprefix("file://"))
            return server, getattr(icechunk.credentials, "LocalFileSystemAccess", None)
        kind = _KINDS[store.scheme]
        server, credentials = await self._login(store)
        if region := getattr(_settings_of(theirs), "region", None):
            server["region"] = region
        make_store = getattr(icechunk.storage, f"{kind}_store")
        return make_store(**server), getattr(icechunk, f"{kind}_credentials")(**credentials)


def _settings_of(theirs: Any) -> Any:
    return getattr(theirs, "_0", None)  # icechunk has no other name for them


def _stated_server(theirs: Any) -> tuple[str, str | None]:
    """The address that a repository gives for a container, if any, and its account on Azure."""
    if not isinstance(settings := _settings_of(theirs), Mapping):
        return (getattr(settings, "endpoint_url", None) or "").rstrip("/"), None
    named = {_PROVIDER.sub("", name.lower()): value for name, value in settings.items()}
    address = named.get("endpoint") or named.get("base_url") or ""
    return address.rstrip("/"), named.get("account") or named.get("account_name")


def _headers_for(store: HTTPStore) -> dict[str, Any]:
    headers = store.plain_address("")[1]
    if others := headers.keys() - {"Authorization", "Cookie"}:
        raise InvalidArgumentError(
            f"{store.url}: icechunk would pass the header {min(others)} on to wherever it is "
            "redirected; only Authorization and Cookie can go with a repository"
        )
    return {"headers": headers} if headers else {}


def _server(store: BucketClients, settings: dict[str, Any]) -> dict[str, Any]:
    address = next(iter(store.server_options().values()), None)
    is_plain = bool(address and address.startswith("http://"))
    if store.scheme == "s3":
        return {
            "region": settings.get("region") or settings.get("default_region") or "us-east-1",
            "endpoint_url": address,
            "allow_http": is_plain,
            "force_path_style": bool(address),
            "requester_pays": is_on(settings.get("request_payer")),
        }
    config = {"allow_http": "true"} if is_plain else {}
    if store.scheme == "gs":
        return {"opts": config | ({"google_base_url": address} if address else {})}
    config["azure_storage_endpoint"] = str(address)
    return {"account": settings["account_name"], "config": config}
