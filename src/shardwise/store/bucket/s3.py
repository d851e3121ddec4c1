"""Amazon S3 and its look-alikes: credentials as the AWS CLI finds them, and the bucket's region."""

import asyncio
import os
import re
from collections.abc import Mapping
from datetime import UTC, timedelta
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import quote

from shardwise.concurrency import runtime
from shardwise.errors import InvalidArgumentError, MissingExtraError
from shardwise.store.bucket import extension, forks, profiles
from shardwise.store.bucket.clients import METADATA_TIMEOUT, NO_CREDENTIALS, Connection
from shardwise.store.bucket.failures import R2_REGION, Failure
from shardwise.store.bucket.store import BucketStore
from shardwise.store.bucket.targets import PlainTargets, SignedTargets, Targets
from shardwise.store.contract import ExplainedDenialError
from shardwise.store.remote import is_on

# Each source of a role, and the option without which obstore silently ignores that source.
_ROLE_OPTIONS = {
    "container_credentials_full_uri": "container_authorization_token_file",
    "container_credentials_relative_uri": "container_credentials_relative_uri",
    "web_identity_token_file": "role_arn",
}
_OPTIONS = """access_key_id checksum_algorithm client_options conditional_put
container_authorization_token_file credential_provider default_region disable_bulk_delete
disable_tagging endpoint forbidden_as_missing imdsv1_fallback metadata_endpoint profile region
request_payer role_arn role_session_name s3_express secret_access_key server_side_encryption
session_token skip_signature sse_bucket_key_enabled sse_customer_key_base64 sse_kms_key_id
sts_endpoint unsigned_payload virtual_hosted_style_request"""

_KINDS_OF_ENCRYPTION = {
    "sse_customer_key_base64": ("sse-c",),
    "sse_kms_key_id": ("aws:kms", "aws:kms:dsse"),
    "sse_bucket_key_enabled": ("aws:kms", "aws:kms:dsse"),
}


class S3Store(BucketStore):
    scheme = "s3"
    _client_class, _prefix = "S3Store", "AWS_"
    _known = frozenset((*_OPTIONS.split(), *_ROLE_OPTIONS))
    _aliases: ClassVar = {
        "anon": "skip_signature",
        "endpoint_url": "endpoint",
        "endpoint_url_s3": "endpoint",
        "key": "access_key_id",
        "region_name": "region",
        "requester_pays": "request_payer",
        "secret": "secret_access_key",
        "token": "session_token",
    }
    _address_variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    _address_option = "endpoint"
    _version_field = "e_tag"
    _largest_put = 5 << 30
    _needs: ClassVar = {
        **dict.fromkeys(("secret_access_key", "session_token"), "access_key_id"),
        **dict.fromkeys(("role_arn", "role_session_name"), "web_identity_token_file"),
        "access_key_id": "secret_access_key",
        "container_authorization_token_file": "container_credentials_full_uri",
        "sts_endpoint": "web_identity_token_file",
    }

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        super().__init__(bucket, options)
        self._encryption()

    def _encryption(self) -> dict[str, str]:
        """The kind of encryption that a key implies. Without it, obstore would drop the key."""
        kind = self._setting("server_side_encryption")
        for name, kinds in _KINDS_OF_ENCRYPTION.items():
            value = self._setting(name)
            is_set = is_on(value) if name.endswith("enabled") else value
            if is_set and (kind := kind or kinds[0]) not in kinds:
                raise InvalidArgumentError(
                    f"{self.url}: {name} does not go with the encryption {kind!r}"
                )
        return {"server_side_encryption": kind} if kind else {}

    def _find_address(self) -> str | None:
        if given := self._options.get("endpoint"):
            return str(given)
        profile = profiles.settings(self._options.get("profile"))
        if profiles.ignores_endpoints(profile):
            return None
        return super()._find_address() or profile.get("endpoint_url") or None

    def _may_lack_conditions(self) -> bool:
        return bool(self._address) and not re.search(r"\.amazonaws\.com(\.cn)?/", self.endpoint)

    def _fetches_credentials(self, config: Mapping[str, Any]) -> bool:
        return not (is_on(config.get("skip_signature")) or "access_key_id" in config)

    def _build(self, config: Mapping[str, Any], role: str) -> Any:
        if "endpoint" in config:  # or the variable of this name would win over the option
            config = {**config, "aws_endpoint_url_s3": config["endpoint"]}
        config = {**config, **self._encryption()}
        return super()._build(config, role)

    def _targets_with(
        self, settings: Mapping[str, Any], config: Mapping[str, Any], *setting: Any
    ) -> Targets | str:
        if not is_on(settings.get("skip_signature")):
            has_keys = "access_key_id" in settings and not self._may_fetch_keys(config)
            client = self._build(config, "sign") if has_keys else self._reading_client(config)
            provider = config.get("credential_provider")
            return SignedTargets(*setting, client=client, has_keys=has_keys, provider=provider)
        bucket, region = quote(self.bucket, "$"), self._region(config) or "us-east-1"
        if is_on(settings.get("virtual_hosted_style_request")):
            url = self._address or f"https://{bucket}.s3.{region}.amazonaws.com"
        else:
            url = f"{(self._address or f'https://s3.{region}.amazonaws.com').rstrip('/')}/{bucket}"
        return PlainTargets(*setting, url=url.rstrip("/"))

    @staticmethod
    def _may_fetch_keys(config: Mapping[str, Any]) -> bool:
        return not config.keys().isdisjoint(("credential_provider", *_ROLE_OPTIONS))

    def _reading_client(self, config: Mapping[str, Any]) -> Any:
        """The client of the general path, so that both use one login."""
        clients = self._connection().clients
        return clients.get("read") or clients.setdefault("read", self._build(config, "read"))

    def _authorities(self, profile: str | None) -> dict[str, bytes]:
        """The certificate authorities that the AWS CLI is told to trust, as a client option."""
        path = os.environ.get("AWS_CA_BUNDLE") or profiles.settings(profile).get("ca_bundle")
        for_requests = os.environ.get("REQUESTS_CA_BUNDLE", "")  # which may also name a folder
        if not (path := path or (for_requests if os.path.isfile(for_requests) else None)):
            return {}
        try:
            return {"root_certificate": Path(path).expanduser().read_bytes()}
        except OSError as error:
            raise InvalidArgumentError(
                f"{self.url}: the CA bundle {path}: {error.strerror}"
            ) from None

    async def _configure(self, connection: Connection) -> dict[str, Any]:
        # A plain DELETE is the one that every look-alike has, and its failures have a status.
        config = {"disable_bulk_delete": True, **self._options}
        profile = config.pop("profile", None)
        config["client_options"] = self._authorities(profile) | config.get("client_options", {})
        if self._address:
            config["endpoint"] = self._address
            # A look-alike need not tell its region when asked, as Amazon does.
            settings = profiles.settings(profile)
            if settings.get("endpoint_url") == self._address and not self._region(config):
                config["region"] = settings.get("region", "us-east-1")
        connection.anonymous_because = ""
        if "access_key_id" in config and "AWS_SESSION_TOKEN" in os.environ:
            # obstore would send the environment's token along with these other keys.
            return {**config, "credential_provider": self._fixed_keys(config)}
        if not self._fetches_credentials(config) or "credential_provider" in config:
            return config
        named = {name for name in self._known if os.environ.get(f"AWS_{name.upper()}")}
        roles = [name for name in _ROLE_OPTIONS if name in {*config, *named}]
        usable = any(_ROLE_OPTIONS[name] in {*config, *named} for name in roles)
        if given := config.keys() & roles:
            if usable:
                return config
            role = min(given)
            raise InvalidArgumentError(f"{self.url}: {role} needs {_ROLE_OPTIONS[role]} too")
        if not profile and "access_key_id" in named:
            return config
        if profiles.chosen(profile) or profiles.files() or (roles and not usable):
            asked = await runtime.current().work(self._ask_boto3, profile)
            config = asked | config
            found = "credential_provider" in config
        else:
            found = usable or await self._find_instance_role(config)
        connection.anonymous_because = "" if found else NO_CREDENTIALS
        return config if found else {**config, "skip_signature": True}

    def _region(self, config: Mapping[str, Any]) -> str | None:
        variables = self._environment
        region = config.get("region") or variables.get("AWS_REGION") or config.get("default_region")
        return region or variables.get("AWS_DEFAULT_REGION")

    @staticmethod
    def _fixed_keys(config: Mapping[str, Any]) -> Any:
        keys = {name: config.get(name) for name in ("access_key_id", "secret_access_key")}
        return lambda: {**keys, "token": config.get("session_token"), "expires_at": None}

    def _ask_boto3(self, profile: str | None) -> dict[str, Any]:
        """What the AWS CLI's files say. Blocks, as it may run a program or call a service."""
        anonymous = 'For a public bucket, pass storage_options={"skip_signature": True}'
        try:
            with forks.no_fork:  # a child would wait for ever on an import under way
                import boto3
                from botocore.exceptions import BotoCoreError, ClientError
        except ImportError:
            raise MissingExtraError(
                f"{self.url}: AWS profiles, ~/.aws and some containers' roles need boto3: "
                f"pip install boto3. {anonymous}"
            ) from None

        def provide() -> dict[str, Any]:
            keys = credentials.get_frozen_credentials()
            expiry = getattr(credentials, "_expiry_time", None)  # it has no public name
            return {
                "access_key_id": keys.access_key,
                "secret_access_key": keys.secret_key,
                "token": keys.token,
                "expires_at": expiry and expiry.astimezone(UTC),
            }

        # With more, each request near the end would make boto3 run the login's program again.
        provide.refresh_threshold = timedelta(minutes=1)  # type: ignore[attr-defined]

        try:
            session = boto3.Session(profile_name=profile)
            if credentials := session.get_credentials():
                provide()  # an expired login fails here, in boto3's own words
        except (BotoCoreError, ClientError) as error:
            raise ExplainedDenialError(f"{self.url}: {error}. {anonymous}") from None
        found = {
            "credential_provider": credentials and provide,
            "region": os.environ.get("AWS_REGION") or session.region_name,
        }
        return {name: value for name, value in found.items() if value}

    async def _find_instance_role(self, config: dict[str, Any]) -> bool:
        if is_on(os.environ.get("AWS_EC2_METADATA_DISABLED")):
            return False
        if address := os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT"):
            config.setdefault("metadata_endpoint", address.rstrip("/"))
        client = self._build(config, "read")
        try:
            async with asyncio.timeout(METADATA_TIMEOUT):
                # Signing a URL fetches the credentials and sends nothing to the bucket.
                await extension.obstore.sign_async(client, "GET", "probe", timedelta(minutes=1))
        except (TimeoutError, extension.obstore.exceptions.BaseError):
            return False
        return True

    async def _relocate(self, client: Any, failure: Failure) -> bool:
        if not failure.wrong_region:
            return False
        with forks.no_fork:
            from shardwise.store.http.web import header_of  # aiohttp is slow to import

        connection = self._connection()
        async with connection.lock:
            if (config := connection.config) is None or client not in connection.clients.values():
                return True  # another request has already corrected the region
            address = config.get("endpoint", "https://s3.amazonaws.com").rstrip("/")
            region, used = "auto", self._region(config) or "us-east-1"
            if failure.code != R2_REGION:
                url = f"{address}/{quote(self.bucket)}"
                authorities = config.get("client_options", {}).get("root_certificate")
                region = await header_of(url, "x-amz-bucket-region", authorities)
            if region == used or not re.fullmatch(r"[\w-]+", region):
                return False
            config["region"] = region
            connection.clients.clear()
        return True
