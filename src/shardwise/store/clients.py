"""A bucket's options, and the obstore clients that a process keeps for them."""

import asyncio
import os
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from shardwise import runtime
from shardwise.errors import AccessDeniedError, InvalidArgumentError, TransientError
from shardwise.store import forked
from shardwise.store.contract import Store
from shardwise.store.failures import Failure, translate
from shardwise.store.remote import CONNECT_TIMEOUT, SILENCE_TIMEOUT, check_options, is_on

METADATA_TIMEOUT = 1
"""Seconds to wait for the credentials of a cloud machine, which this may not be."""

_PROXY_VARIABLES = ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")

# obstore's `timeout` covers a whole body, and its `read_timeout` cuts an upload that is moving.
_ROLES: dict[str, tuple[dict[str, str], int]] = {
    "read": ({"timeout": "7d", "read_timeout": f"{SILENCE_TIMEOUT}s"}, 0),
    "write": ({"timeout": "7d"}, 0),
    "multipart": ({"timeout": "20m"}, 6),  # a stream cannot be replayed, so parts are retried here
}


@dataclass(repr=False)
class Connection:
    """What a process keeps for one bucket and one set of options."""

    config: dict[str, Any] | None = None
    """obstore's arguments, once the credentials have been found."""
    found_no_credentials: bool = False
    clients: dict[str, Any] = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class BucketClients(Store):
    """A cheap description that pickles. Its clients belong to the runtime."""

    _scheme: ClassVar[str]
    _client_class: ClassVar[Any]
    _known: ClassVar[frozenset[str]]
    _aliases: ClassVar[dict[str, str]]
    _variables: ClassVar[tuple[str, ...]]
    """Environment variables that decide whose requests go where."""
    _address_option: ClassVar[str]

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        self.url, self._bucket = f"{self._scheme}://{bucket}", bucket
        self._options = options = self._respell(options)
        check_options(self.url, options, self._known)
        self._forbidden_as_missing = is_on(options.pop("forbidden_as_missing", False))
        if not str(options.get(self._address_option, "http://")).startswith(
            ("http://", "https://")
        ):
            raise InvalidArgumentError(
                f"{self.url}: {self._address_option} must start with http:// or https://"
            )
        variables = [os.environ.get(name) for name in self._variables]
        self._identity = repr(
            (self.url, options, id(options.get("credential_provider")), variables)
        )

    def _respell(self, options: Mapping[str, Any]) -> dict[str, Any]:
        spelled = {}
        for name, value in options.items():
            name = str(name).lower().removeprefix("aws_").removeprefix("google_")
            if name in ("config", "client_kwargs") and isinstance(value, Mapping):
                spelled.update(self._respell(value))
            elif value is not None:
                value = value.strip() if isinstance(value, str) else value
                spelled[self._aliases.get(name, name)] = value
        return spelled

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"

    @property
    def endpoint(self) -> str:
        if not (address := self._address()):
            return self.url
        scheme, _, rest = address.partition("://")
        return f"{scheme}://{rest.rpartition('@')[2].partition('/')[0]}/{self._bucket}"

    def _address(self) -> str | None:
        """Of the service, if it is not the provider's own."""
        return self._options.get(self._address_option)

    @abstractmethod
    async def _configure(self, connection: Connection) -> dict[str, Any]:
        """Find the credentials, and return obstore's arguments."""

    @abstractmethod
    def _fetches_credentials(self, config: Mapping[str, Any]) -> bool:
        """Might obstore ask some service for credentials?"""

    async def _relocate(self, client: Any, failure: Failure) -> bool:
        """If the request went to the wrong place, aim later ones better and say so."""
        return False

    def _connection(self) -> Connection:
        return runtime.current().shared(self._identity, Connection)

    async def _client(self, role: str) -> Any:
        connection = self._connection()
        if role not in connection.clients:
            async with connection.lock:
                forked.note_use()
                if connection.config is None:
                    connection.config = await self._configure(connection)
                if role not in connection.clients:
                    connection.clients[role] = self._build(connection.config, role)
        return connection.clients[role]

    def _build(self, config: Mapping[str, Any], role: str) -> Any:
        timeouts, retries = _ROLES[role]
        options: dict[str, Any] = {"connect_timeout": f"{CONNECT_TIMEOUT}s", **timeouts}
        given = config.get("client_options", {})
        if config.get(self._address_option, "").startswith("http://"):
            options["allow_http"] = True
            proxies = [given.get("proxy_url"), *map(os.environ.get, _PROXY_VARIABLES)]
            if not self._fetches_credentials(config) and "https:" not in str(proxies).lower():
                # No TLS is in play, and this skips loading the root certificates: 20 to 60 ms.
                options["allow_invalid_certificates"] = True
        options.update(given)
        if role != "read":
            options.pop("read_timeout", None)
        arguments = {**config, "client_options": options, "retry_config": {"max_retries": retries}}
        try:
            return self._client_class(self._bucket, **arguments)
        except Exception as error:
            cause = str(error).splitlines()[0]
            raise InvalidArgumentError(f"{self.url}: bad storage_options: {cause}") from None

    async def _error(
        self, error: Exception, client: Any, key: str, reading: bool = False, pinned: bool = False
    ) -> Exception:
        if await self._relocate(client, Failure.of(error)):
            return TransientError(f"{self.locate(key)}: the bucket is in another region")
        connection = self._connection()
        advice = ". No credentials were found, so the request was anonymous"
        ours = translate(
            error,
            self.locate(key),
            reading=reading,
            pinned=pinned,
            forbidden_as_missing=self._forbidden_as_missing,
            advice=advice * connection.found_no_credentials,
        )
        if connection.found_no_credentials and isinstance(ours, AccessDeniedError):
            connection.config = None  # look again next time: the user may have logged in by then
            connection.clients.clear()
        return ours
