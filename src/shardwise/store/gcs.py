"""Google Cloud Storage, where an object's version is its generation."""

import asyncio
import os
from collections.abc import Mapping
from typing import Any, ClassVar

import obstore.store

from shardwise.errors import AccessDeniedError
from shardwise.store.bucket import BucketStore
from shardwise.store.clients import METADATA_TIMEOUT, Connection
from shardwise.store.remote import is_on

_CREDENTIALS = (
    "application_credentials",
    "bearer_token",
    "credential_provider",
    "service_account",
    "service_account_key",
)
_VARIABLES = (
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_BEARER_TOKEN",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
)
_LOGIN_FILE = os.path.join(
    os.environ.get("APPDATA", "~/.config"), "gcloud", "application_default_credentials.json"
)


class GCSStore(BucketStore):
    _scheme = "gs"
    _client_class = obstore.store.GCSStore
    _known = frozenset(
        (*_CREDENTIALS, "base_url", "client_options", "forbidden_as_missing", "skip_signature")
    )
    _aliases: ClassVar = {
        "anon": "skip_signature",
        "endpoint": "base_url",
        "endpoint_url": "base_url",
        "service_account_path": "service_account",
    }
    _variables = _VARIABLES
    _address_option = "base_url"
    _version_field = "version"
    _largest_put = 5 << 40

    def _fetches_credentials(self, config: Mapping[str, Any]) -> bool:
        return not (is_on(config.get("skip_signature")) or "bearer_token" in config)

    def _build(self, config: Mapping[str, Any], role: str) -> Any:
        if role != "read" and is_on(config.get("skip_signature")):
            # obstore would look for credentials all the same, and stall where there are none.
            self._connection().config = None
            raise AccessDeniedError(
                f"{self.url}: writing needs credentials; run `gcloud auth application-default "
                "login`, or set the storage option service_account, without skip_signature"
            )
        return super()._build(config, role)

    async def _configure(self, connection: Connection) -> dict[str, Any]:
        config = dict(self._options)
        connection.found_no_credentials = not (
            is_on(config.get("skip_signature"))
            or config.keys() & _CREDENTIALS
            or any(map(os.environ.get, _VARIABLES))
            or os.path.isfile(os.path.expanduser(_LOGIN_FILE))
            or await _on_google_cloud()
        )
        return {**config, "skip_signature": True} if connection.found_no_credentials else config


async def _on_google_cloud() -> bool:
    host, _, port = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal").partition(":")
    try:
        async with asyncio.timeout(METADATA_TIMEOUT):
            _, writer = await asyncio.open_connection(host, port or 80)
    except OSError:
        return False
    writer.close()
    return True
