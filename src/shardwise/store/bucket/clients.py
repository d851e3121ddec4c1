"""A bucket's options, and the obstore clients that a process keeps for them."""

import asyncio
import hashlib
import math
import os
import time
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ClassVar
from urllib.parse import quote

from shardwise.errors import AccessDeniedError, InvalidArgumentError, TransientError
from shardwise.store import environment
from shardwise.store.bucket import extension, forks
from shardwise.store.bucket.conditions import Conditions
from shardwise.store.bucket.failures import Failure, translate
from shardwise.store.bucket.renewal import ForgivingProvider
from shardwise.store.bucket.targets import Targets
from shardwise.store.direct import Trust
from shardwise.store.features import DeclaringStore
from shardwise.store.remote import CONNECT_TIMEOUT, SILENCE_TIMEOUT, check_options, copied, is_on
from shardwise.store.sharing import ClientRef

METADATA_TIMEOUT = 1
"""Seconds to wait for a cloud machine's metadata service, which elsewhere never answers."""

NO_CREDENTIALS = "No credentials were found"
PAGE_RETRIES = 9
RENEWAL_PAUSE = 10  # seconds for which a refusal of credentials that were just found is final

_READING = {"timeout": "7d", "read_timeout": f"{SILENCE_TIMEOUT}s"}
_PAUSES = {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=4), "base": 3}
# obstore's `timeout` covers a whole body, and its `read_timeout` cuts an upload that is moving.
# Only obstore can send one part of a stream or one page of a listing again, so it retries those.
_ROLES: dict[str, tuple[dict[str, str], dict[str, Any]]] = {
    "read": (_READING, {"max_retries": 0}),
    "list": (_READING, {"max_retries": PAGE_RETRIES, "backoff": _PAUSES}),
    "sign": ({"disable_system_certificates": "true"}, {"max_retries": 0}),  # it sends nothing
    "write": ({"timeout": "7d"}, {"max_retries": 0}),
    "multipart": ({"timeout": "20m"}, {"max_retries": 6}),
}
# What changes a request in ways that only obstore knows.
_NOT_LEAN = {
    "allow_invalid_certificates",
    "encryption_key",
    "http2_only",
    "proxy_url",
    "request_payer",
    "s3_express",
    "sse_customer_key_base64",
    "user_agent",
}


@dataclass(repr=False)
class Connection:
    """What a process keeps for one bucket, one set of options and one environment."""

    config: dict[str, Any] | None = None
    """obstore's arguments, once the credentials have been found."""
    anonymous_because: str = ""
    """Why requests go unsigned, though the user did not ask for that."""
    renewed_at: float = -math.inf
    """When a refusal last made us look for credentials again."""
    met_tls: bool = False
    """An http:// endpoint has redirected to https://, so the root certificates are needed."""
    conditions: Conditions = field(default_factory=Conditions)
    clients: dict[str, Any] = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def forget_credentials(self) -> None:
        """Make the next request look for them again, as the user may have logged in by then."""
        self.config = None
        self.clients.clear()


class BucketClients(DeclaringStore):
    """A bucket and its options, cheap to make and to pickle. The runtime owns the clients."""

    scheme: ClassVar[str]
    _client_class: ClassVar[str]
    _prefix: ClassVar[str]
    """Of its variables in the environment."""
    _known: ClassVar[frozenset[str]]
    _aliases: ClassVar[dict[str, str]]
    _address_variables: ClassVar[tuple[str, ...]]
    _address_option: ClassVar[str]
    _needs: ClassVar[dict[str, str]] = {}
    """By option, the others without which obstore would ignore it."""

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        self.url, self.bucket = f"{self.scheme}://{bucket}", bucket
        self._options = options = self._respell(options)
        check_options(self.url, options, self._known)
        self._forbidden_as_missing = is_on(options.pop("forbidden_as_missing", False))
        self._given = repr((type(self), self.url, options, id(options.get("credential_provider"))))
        self._address = self._find_address()
        """The endpoint's URL, or None for the provider's default. Once set, it never changes."""
        if not str(self._address or "http://").startswith(("http://", "https://")):
            raise InvalidArgumentError(
                f"{self.url}: {self._address_option} must start with http:// or https://"
            )
        self._note_environment()
        for name in sorted(self._needs.keys() & options.keys()):
            if lacking := [it for it in self._needs[name].split() if not self._setting(it)]:
                raise InvalidArgumentError(f"{self.url}: {name} needs {' and '.join(lacking)} too")

    def _setting(self, name: str) -> Any:
        """An option or, failing that, its variable in the environment."""
        return self._options.get(name) or self._respell(self._environment).get(name)

    def _note_environment(self) -> None:
        # obstore takes SERVICE_ACCOUNT, a common name for other things, for the path of a key.
        ignored = ("SERVICE_ACCOUNT", *(() if self._address else self._address_variables))
        self._environment = environment.snapshot(without=ignored)
        described = repr((self._given, self._address, sorted(self._environment.items())))
        self._identity = hashlib.blake2s(described.encode()).digest()  # needs no OpenSSL set-up
        self._ref = ClientRef(Connection, self._identity)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the environment, as each process finds its own credentials."""
        return vars(self) | dict.fromkeys(("_environment", "_identity", "_ref"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._address = self._address or self._find_address()
        self._note_environment()

    def _respell(self, options: Mapping[str, Any]) -> dict[str, Any]:
        spelled = {}
        for name, value in options.items():
            name = str(name).lower().removeprefix("aws_").removeprefix("google_")
            if name in ("config", "client_kwargs") and isinstance(value, Mapping):
                spelled.update(self._respell(value))
            elif value is not None:
                value = value.strip() if isinstance(value, str) else copied(value)
                spelled[self._aliases.get(name, name)] = value
        return spelled

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"

    @property
    def endpoint(self) -> str:
        if not (address := self._address):
            return self.url
        scheme, _, rest = address.partition("://")
        return f"{scheme}://{rest.rpartition('@')[2].partition('/')[0]}/{self.bucket}"

    def server_options(self) -> dict[str, Any]:
        """The options that name the same server for another bucket. Its address is the first."""
        return {self._address_option: self._address} if self._address else {}

    async def settings(self) -> dict[str, Any]:
        """The options, the variables and the credentials that were found, for another client."""
        await self._client("read")
        variables = self._variables_for_obstore()
        found = self._respell({k: v for k, v in variables.items() if k.startswith(self._prefix)})
        config = self._connection().config or {}
        if "access_key_id" in config:  # the environment's token goes with its own keys
            found.pop("session_token", None)
        return found | config

    def _find_address(self) -> str | None:
        named = filter(None, map(os.environ.get, self._address_variables))
        return self._options.get(self._address_option) or next(named, None)

    @abstractmethod
    async def _configure(self, connection: Connection) -> dict[str, Any]:
        """Find the credentials, and return obstore's arguments."""

    @abstractmethod
    def _fetches_credentials(self, config: Mapping[str, Any]) -> bool:
        """Might obstore ask some service for credentials?"""

    async def _relocate(self, client: Any, failure: Failure) -> bool:
        """If the request went to the wrong region, correct that for later ones and return True."""
        return False

    def _variables_for_obstore(self) -> Mapping[str, str]:
        return self._environment

    def _connection(self) -> Connection:
        return self._ref.get()

    async def _client(self, role: str) -> Any:
        if self._connection().config is None:
            self._note_environment()  # credentials are about to be sought in the current one
        connection = self._connection()
        if role not in connection.clients:
            async with connection.lock:
                extension.prepare(self.url)
                if connection.config is None:
                    config = await self._configure(connection)
                    if callable(provider := config.get("credential_provider")):
                        config["credential_provider"] = ForgivingProvider(provider)
                    connection.config = config
                if role not in connection.clients:
                    build = self._targets if role == "lean" else self._build
                    connection.clients[role] = build(connection.config, role)
        return connection.clients[role]

    def _targets(self, config: Mapping[str, Any], role: str) -> Targets | str:
        """What the lean transport needs in place of a client, or why it cannot be had."""
        given = config.get("client_options", {})
        variables = self._variables_for_obstore()
        settings = self._respell({k: v for k, v in variables.items() if k.startswith(self._prefix)})
        odd = given.keys() - {"allow_http", "root_certificate"}
        odd |= {name for name, value in (settings | {**config}).items() if value} & _NOT_LEAN
        if not is_on(given.get("allow_http", True)) and (self._address or "").startswith("http:"):
            odd.add("allow_http")
        if odd:
            return f"the option {min(odd)} is set"
        trust = Trust.of(variables, given.get("root_certificate", ""))
        return self._targets_with(settings | {**config}, config, variables, trust)

    @abstractmethod
    def _targets_with(
        self, settings: Mapping[str, Any], config: Mapping[str, Any], *setting: Any
    ) -> Targets | str:
        """`settings` has the environment's too, and `setting` the first arguments of `Targets`."""

    def _build(self, config: Mapping[str, Any], role: str) -> Any:
        timeouts, retries = _ROLES[role]
        options: dict[str, Any] = {"connect_timeout": f"{CONNECT_TIMEOUT}s", **timeouts}
        given = config.get("client_options", {})
        if config.get(self._address_option, "").startswith("http://"):
            options["allow_http"] = True
            if not (self._fetches_credentials(config) or self._connection().met_tls):
                # Loading the root certificates takes 10 to 60 ms. Without them, TLS always fails.
                options["disable_system_certificates"] = True
        options.update(given)
        if role == "sign":
            options.pop("root_certificate", None)
        if "read_timeout" not in timeouts:
            options.pop("read_timeout", None)
        arguments = {**config, "client_options": options, "retry_config": retries}
        make = getattr(extension.obstore.store, self._client_class)
        try:
            with forks.no_fork, extension.with_environment(self._variables_for_obstore()):
                # A signature covers the path with Ceph's "tenant:bucket" escaped.
                return make(quote(self.bucket, "$"), **arguments)
        except Exception as error:
            cause = str(error).splitlines()[0]
            raise InvalidArgumentError(f"{self.url}: bad storage_options: {cause}") from None

    async def _error(
        self, error: Exception, client: Any, key: str, reading: bool = False, pinned: bool = False
    ) -> Exception:
        connection, failure = self._connection(), Failure.of(error)
        if await self._relocate(client, failure):
            return TransientError(f"{self.locate(key)}: the bucket is in another region")
        if failure.kind == "Certificate" and self._trusts_nobody(client):
            connection.met_tls = True
            connection.clients.clear()
            return TransientError(f"{self.locate(key)}: was led to https://")
        if failure.bad_credentials and self._may_renew(client):
            return TransientError(f"{self.locate(key)}: the credentials were refused")
        advice = ""
        if anonymous := connection.anonymous_because:
            advice = f". {anonymous}, so the request was anonymous"
            if self._forbidden_as_missing:
                advice += "; forbidden_as_missing then needs skip_signature, or --anonymous"
        ours = translate(
            error,
            self.locate(key),
            reading=reading,
            pinned=pinned,
            # If a role's credentials merely timed out, a private array would read as all fill.
            forbidden_as_missing=self._forbidden_as_missing and not anonymous,
            advice=advice,
        )
        if anonymous and isinstance(ours, AccessDeniedError):
            connection.forget_credentials()
        return ours

    def _may_renew(self, client: Any) -> bool:
        """Forgets credentials that we found ourselves, as the user may have logged in again.

        True if they were old enough for that to be worth another attempt now.
        """
        connection = self._connection()
        if connection.anonymous_because or not self._fetches_credentials(self._options):
            return False
        if client not in connection.clients.values():  # another request has been refused
            return time.monotonic() - connection.renewed_at < 1
        connection.forget_credentials()
        if is_due := time.monotonic() - connection.renewed_at > RENEWAL_PAUSE:
            connection.renewed_at = time.monotonic()
        return is_due

    def _trusts_nobody(self, client: Any) -> bool:
        name = "disable_system_certificates"
        return name in client.client_options and name not in self._options.get("client_options", {})
