"""Azure Blob Storage, where a bucket is called a container."""

import asyncio
import contextlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import quote, urlencode

from shardwise.errors import AccessDeniedError, InvalidArgumentError, StoreError
from shardwise.store import denials
from shardwise.store.bucket import extension, forks
from shardwise.store.bucket.clients import METADATA_TIMEOUT, NO_CREDENTIALS, Connection
from shardwise.store.bucket.store import BucketStore
from shardwise.store.bucket.targets import PlainTargets, SignedTargets, Targets
from shardwise.store.remote import is_on, refusal

_FIXED_CREDENTIALS = "account_key sas_key token"  # used as they are, without asking any service
_CREDENTIALS = f"""{_FIXED_CREDENTIALS} client_secret credential_provider federated_token_file
msi_endpoint msi_resource_id object_id use_azure_cli use_emulator"""
_SETTINGS = """account_name authority_host client_id client_options connection_string encryption_key
endpoint forbidden_as_missing skip_signature tenant_id use_fabric_endpoint"""
_IN_CONNECTION_STRING = {
    "accountkey": "account_key",
    "accountname": "account_name",
    "blobendpoint": "endpoint",
    "sharedaccesssignature": "sas_key",
    "usedevelopmentstorage": "use_emulator",
}
_API_VERSION = {"x-ms-version": "2023-11-03"}
_IDENTITY_PATH = "/metadata/identity/oauth2/token"


class AzureStore(BucketStore):
    scheme = "az"
    _client_class, _prefix = "AzureStore", "AZURE_"
    _known = frozenset(f"{_CREDENTIALS} {_SETTINGS}".split())
    _aliases: ClassVar = {
        **dict.fromkeys(("access_key", "key", "master_key"), "account_key"),
        **dict.fromkeys(("account_url", "endpoint_url"), "endpoint"),
        "account": "account_name",
        "anon": "skip_signature",
        "authority_id": "tenant_id",
        "bearer_token": "token",
        "sas_token": "sas_key",
    }
    _address_variables = ()
    _address_option = "endpoint"
    _version_field = "e_tag"
    _largest_put = 5000 << 20
    _copies_later = True
    _suffix_ranges = False
    _needs: ClassVar = dict.fromkeys(
        ("client_secret", "federated_token_file"), "client_id tenant_id"
    )

    async def delete(self, key: str) -> None:
        """Deletes one blob. Some accounts lack obstore's batches, which hide a failure's code."""
        try:
            await super().delete(key)
        except StoreError as error:
            if isinstance(error, AccessDeniedError) or not (request := await self._signed(key)):
                raise
            with forks.no_fork:
                from shardwise.store.http.web import delete  # aiohttp is slow to import

            status, code = await delete(*request, name := self.locate(key))
            if ours := denials.error_for_code(name, status, code):
                raise ours from None
            if status in (401, 403):  # of a signature that we made, so it tells nothing
                raise
            if status >= 300 and status != 404:
                raise refusal(name, status, code, reading=False) from None

    async def _signed(self, key: str) -> tuple[str, dict[str, str]] | None:
        """The address and the headers of a plain DELETE, if our credentials can make one."""
        client, settings = await self._client("write"), self._settings()
        url, headers = f"{self._address}/{self.bucket}/{quote(key)}", _API_VERSION
        if signature := settings.get("sas_key"):
            return f"{url}?{signature.lstrip('?')}", headers
        if token := settings.get("token"):
            return url, headers | {"Authorization": f"Bearer {token}"}
        with contextlib.suppress(extension.obstore.exceptions.BaseError, NotImplementedError):
            url = await extension.obstore.sign_async(client, "DELETE", key, timedelta(minutes=5))
            return url, headers
        return None

    @property
    def may_follow_redirects(self) -> bool:
        """obstore would name the first URL, with its SAS, in Referer. Azure never redirects."""
        return str(self._address).endswith(".core.windows.net") or not self._setting("sas_key")

    def _targets_with(
        self, settings: Mapping[str, Any], config: Mapping[str, Any], *setting: Any
    ) -> Targets | str:
        url, kinds = f"{str(self._address).rstrip('/')}/{self.bucket}", _credentials_in(config)
        if "skip_signature" in kinds:
            return PlainTargets(*setting, url=url, headers=_API_VERSION)
        if kinds == {"sas_key"} and isinstance(config["sas_key"], str):
            return PlainTargets(*setting, url=url, query=config["sas_key"], headers=_API_VERSION)
        if kinds == {"token"}:
            headers = _API_VERSION | {"Authorization": f"Bearer {config['token']}"}
            return PlainTargets(*setting, url=url, headers=headers)
        if kinds <= {"account_key", "use_emulator"}:
            client = self._build(config, "sign")
            return SignedTargets(*setting, client=client, has_keys=True, headers=_API_VERSION)
        return "only obstore has the token"

    def server_options(self) -> dict[str, Any]:
        return super().server_options() | {"account_name": self._account}

    def _setting(self, name: str) -> Any:
        return self._settings().get(name)

    def _respell(self, options: Mapping[str, Any]) -> dict[str, Any]:
        prefix = re.compile("^azure_(storage_)?", re.IGNORECASE)
        spelled = super()._respell({prefix.sub("", str(k)): v for k, v in options.items()})
        return _from_connection_string(spelled.pop("connection_string", "")) | spelled

    def _settings(self) -> dict[str, Any]:
        """The storage options, with the environment filling in what they leave out."""
        variables = {k: v for k, v in self._environment.items() if k.startswith("AZURE_") and v}
        found = {k: v for k, v in self._respell(variables).items() if k in self._known}
        if len({it.get("account_name") for it in (found, self._options)} - {None}) > 1:
            # The environment describes another account.
            found = _without(found, "account_key endpoint sas_key use_emulator")
        if _credentials_in(self._options):
            found = _without(found, f"{_CREDENTIALS} skip_signature")
        return found | self._options

    def _find_address(self) -> str | None:
        self._environment = dict(os.environ)  # for `_settings`, until `_note_environment` runs
        settings = self._settings()
        given, account = settings.get("endpoint"), settings.get("account_name")
        if is_on(settings.get("use_emulator")):
            self._account = account or "devstoreaccount1"
            emulator = os.environ.get("AZURITE_BLOB_STORAGE_URL", "http://127.0.0.1:10000")
            return f"{emulator.rstrip('/')}/{self._account}"
        in_address = re.search(r"//(\w+)\.blob\.|//[^/]+/(\w+)", str(given))
        self._account = account or (in_address and (in_address[1] or in_address[2]))
        if not re.fullmatch(r"[\w-]+", str(self._account or "")):
            raise InvalidArgumentError(
                f"{self.url}: needs the name of its storage account: as in "
                "abfss://container@account.dfs.core.windows.net/path, in the storage option "
                "account_name, or in AZURE_STORAGE_ACCOUNT_NAME"
            )
        is_fabric = is_on(settings.get("use_fabric_endpoint"))
        domain = "fabric.microsoft.com" if is_fabric else "core.windows.net"
        return str(given or f"https://{self._account}.blob.{domain}")

    def _fetches_credentials(self, config: Mapping[str, Any]) -> bool:
        needs_none = is_on(config.get("skip_signature")) or is_on(config.get("use_emulator"))
        return not (needs_none or config.keys() & _FIXED_CREDENTIALS.split())

    def _variables_for_obstore(self) -> Mapping[str, str]:
        """Hide Azure's, or obstore would prefer a key found there to a token in the options."""
        return {k: v for k, v in self._environment.items() if not k.startswith("AZURE_")}

    async def _configure(self, connection: Connection) -> dict[str, Any]:
        config = _without(self._settings(), "forbidden_as_missing")
        config |= {"account_name": self._account, "endpoint": self._address}
        connection.anonymous_because = ""
        if _credentials_in(config):
            return config
        if identity := os.environ.get("IDENTITY_ENDPOINT"):  # App Service and Container Apps
            return config | {"msi_endpoint": identity}
        if "client_id" not in self._options and _is_logged_in():
            return config | {"use_azure_cli": True}
        if identity := await _identity_service(config.get("client_id")):
            return config | {"msi_endpoint": identity}
        connection.anonymous_because = NO_CREDENTIALS
        return config | {"skip_signature": True}


def _without(settings: Mapping[str, Any], names: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names.split()}


def _credentials_in(settings: Mapping[str, Any]) -> set[str]:
    def is_given(name: str) -> bool:
        is_flag = name.startswith(("use_", "skip_"))
        return is_on(settings.get(name)) if is_flag else bool(settings.get(name))

    return {*filter(is_given, [*_CREDENTIALS.split(), "skip_signature"])}


def _from_connection_string(text: object) -> dict[str, str]:
    pairs = (part.partition("=") for part in str(text).strip("\"'").split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    found = {ours: fields[name] for name, ours in _IN_CONNECTION_STRING.items() if name in fields}
    if text and not found:
        raise InvalidArgumentError("an Azure connection string needs AccountName or BlobEndpoint")
    if (suffix := fields.get("endpointsuffix")) and (account := found.get("account_name")):
        found.setdefault("endpoint", f"https://{account}.blob.{suffix}")
    return found


def _is_logged_in() -> bool:
    """Whether `az login` has been run, and `az` is installed."""
    folder = os.path.expanduser(os.environ.get("AZURE_CONFIG_DIR", "~/.azure"))
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        profile = json.loads(Path(folder, "azureProfile.json").read_bytes())
        return bool(profile["subscriptions"] and shutil.which("az"))
    return False


async def _identity_service(client_id: str | None) -> str | None:
    """The address of the token service, if this is an Azure machine with a managed identity."""
    with forks.no_fork:
        from shardwise.store.http.web import status_of  # aiohttp is slow to import

    host = os.environ.get("AZURE_POD_IDENTITY_AUTHORITY_HOST", "http://169.254.169.254")
    address = host.rstrip("/") + _IDENTITY_PATH
    query = {"api-version": "2018-02-01", "resource": "https://storage.azure.com"}
    query |= {"client_id": client_id} if client_id else {}
    with contextlib.suppress(TimeoutError, StoreError):
        async with asyncio.timeout(2 * METADATA_TIMEOUT):  # a first token takes it a while
            if await status_of(f"{address}?{urlencode(query)}", {"Metadata": "true"}) == 200:
                return address
    return None
