"""Google Cloud Storage, where an object's version is its generation."""

import asyncio
import contextlib
import json
import os
import threading
from collections.abc import Mapping
from typing import Any, ClassVar

from shardwise.concurrency import runtime
from shardwise.errors import AccessDeniedError
from shardwise.store.bucket.clients import METADATA_TIMEOUT, NO_CREDENTIALS, Connection
from shardwise.store.bucket.store import BucketStore
from shardwise.store.bucket.targets import PlainTargets, Targets, TokenTargets
from shardwise.store.contract import ExplainedDenialError
from shardwise.store.remote import is_on

_KEYS = ("bearer_token", "credential_provider", "service_account", "service_account_key")
KEY_VARIABLES = (
    "GOOGLE_BEARER_TOKEN",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
)
_SETTINGS = ("base_url", "client_options", "forbidden_as_missing", "skip_signature")
_LOGINS_OF_OBSTORE = ("authorized_user", "service_account")
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"

# google-auth imports as it goes, and a child would wait for ever on an import under way.
# `no_fork` will not do: a login is slow, and the loop also takes that lock.
_logging_in = threading.RLock()
os.register_at_fork(
    before=_logging_in.acquire,
    after_in_parent=_logging_in.release,
    after_in_child=_logging_in.release,
)


class GCSStore(BucketStore):
    scheme = "gs"
    _client_class, _prefix = "GCSStore", "GOOGLE_"
    _known = frozenset((*_KEYS, *_SETTINGS, "application_credentials"))
    _aliases: ClassVar = {
        "anon": "skip_signature",
        "endpoint": "base_url",
        "endpoint_url": "base_url",
        "service_account_path": "service_account",
    }
    _address_variables = ("GOOGLE_BASE_URL",)
    _address_option = "base_url"
    _version_field = "version"
    _largest_put = 5 << 40
    # Without this, Google's caches serve a public object for an hour after it was replaced.
    _attributes: ClassVar = {"Cache-Control": "no-cache"}

    def _fetches_credentials(self, config: Mapping[str, Any]) -> bool:
        return not (is_on(config.get("skip_signature")) or "bearer_token" in config)

    def _build(self, config: Mapping[str, Any], role: str) -> Any:
        if is_on(config.get("skip_signature")):
            if role in ("write", "multipart"):
                # obstore would look for credentials all the same, and stall where there are none.
                connection = self._connection()
                connection.forget_credentials()
                advice = (
                    f"{self.url}: writing needs credentials; run `gcloud auth application-default "
                    "login`, or set the storage option service_account, without skip_signature"
                )
                raise AccessDeniedError(f"{advice}. {connection.anonymous_because}".rstrip(". "))
            # Never sent. Without one, obstore reads the login file, and fails on most kinds.
            config = {**config, "bearer_token": "unused"}
        return super()._build(config, role)

    def _targets_with(
        self, settings: Mapping[str, Any], config: Mapping[str, Any], *setting: Any
    ) -> Targets | str:
        url = f"{(self._address or 'https://storage.googleapis.com').rstrip('/')}/{self.bucket}"
        if is_on(settings.get("skip_signature")):
            return PlainTargets(*setting, url=url)
        if provide := config.get("credential_provider"):
            return TokenTargets(*setting, url=url, provide=provide)
        if token := config.get("bearer_token"):
            return PlainTargets(*setting, url=url, headers={"Authorization": f"Bearer {token}"})
        return "only obstore has the token"

    async def _configure(self, connection: Connection) -> dict[str, Any]:
        config = self._options | ({"base_url": self._address} if self._address else {})
        connection.anonymous_because = ""
        if is_on(config.get("skip_signature")) or config.keys() & _KEYS:
            return config
        if "application_credentials" not in config and any(map(os.environ.get, KEY_VARIABLES)):
            return config
        if login := config.get("application_credentials") or _login_file():
            if _kind_of_login(login) in (None, *_LOGINS_OF_OBSTORE):
                return config | {"application_credentials": login}
            try:
                provider = await runtime.current().work(self._ask_google_auth, login)
                return config | {"credential_provider": provider}
            except ImportError:
                connection.anonymous_because = (
                    "This kind of login needs google-auth: pip install 'google-auth[requests]'"
                )
        elif await _on_google_cloud():
            return config
        else:
            connection.anonymous_because = NO_CREDENTIALS
        return config | {"skip_signature": True}

    def _ask_google_auth(self, login: str) -> Any:
        """Gets credentials for workload identity or impersonation. It blocks on a service."""
        with _logging_in:
            return self._log_in(login)

    def _log_in(self, login: str) -> Any:
        import google.auth.transport.requests
        from google.auth.exceptions import GoogleAuthError
        from obstore.auth.google import GoogleCredentialProvider

        try:
            auth: Any = google.auth
            if login == _login_file():
                credentials, _ = auth.default(scopes=[_SCOPE])
            else:
                credentials, _ = auth.load_credentials_from_file(login, scopes=[_SCOPE])
            provider = GoogleCredentialProvider(credentials)
            with contextlib.suppress(GoogleAuthError):  # the first request will try again
                provider()  # fetching the first token imports more modules
            return provider
        except GoogleAuthError as error:
            raise ExplainedDenialError(f"{self.url}: {login}: {error.args[0]}") from None


def _login_file() -> str | None:
    folder = os.path.expanduser(os.environ.get("CLOUDSDK_CONFIG", "~/.config/gcloud"))
    usual = os.path.join(folder, "application_default_credentials.json")
    named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    return named or (usual if os.path.isfile(usual) else None)


def _kind_of_login(path: str) -> object:
    """Reads the type of a login's file.

    None if the file is unusable, which obstore then reports.
    """
    try:
        with open(path, "rb") as file:
            return json.load(file)["type"]
    except (OSError, ValueError, LookupError, TypeError):
        return None


async def _on_google_cloud() -> bool:
    host, _, port = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal").partition(":")
    try:
        async with asyncio.timeout(METADATA_TIMEOUT):
            _, writer = await asyncio.open_connection(host, port or 80)
    except OSError:
        return False
    writer.close()
    return True
