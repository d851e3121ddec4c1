"""Amazon S3 and its look-alikes: credentials as the AWS CLI finds them, and the bucket's region."""

import asyncio
import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar

import obstore
import obstore.store

from shardwise.errors import AccessDeniedError, MissingExtraError
from shardwise.store.bucket import BucketStore
from shardwise.store.clients import METADATA_TIMEOUT, Connection
from shardwise.store.failures import Failure
from shardwise.store.remote import is_on

_ROLE_OPTIONS = (
    "container_credentials_full_uri",
    "container_credentials_relative_uri",
    "web_identity_token_file",
)
_OPTIONS = """access_key_id checksum_algorithm client_options conditional_put
container_authorization_token_file credential_provider default_region disable_bulk_delete
disable_tagging endpoint forbidden_as_missing imdsv1_fallback metadata_endpoint profile region
request_payer role_arn role_session_name s3_express secret_access_key server_side_encryption
session_token skip_signature sse_bucket_key_enabled sse_customer_key_base64 sse_kms_key_id
sts_endpoint unsigned_payload virtual_hosted_style_request"""
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}


class S3Store(BucketStore):
    _scheme = "s3"
    _client_class = obstore.store.S3Store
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
    _variables = ("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_ENDPOINT_URL")
    _address_option = "endpoint"
    _version_field = "e_tag"
    _largest_put = 5 << 30

    def _address(self) -> str | None:
        variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        return super()._address() or next(filter(None, map(os.environ.get, variables)), None)

    def _fetches_credentials(self, config: Mapping[str, Any]) -> bool:
        return not (is_on(config.get("skip_signature")) or "access_key_id" in config)

    def _build(self, config: Mapping[str, Any], role: str) -> Any:
        if "endpoint" in config:  # or the variable of this name would win over the option
            config = {**config, "aws_endpoint_url_s3": config["endpoint"]}
        return super()._build(config, role)

    async def _configure(self, connection: Connection) -> dict[str, Any]:
        # A plain DELETE is the one that every look-alike has, and its failures have a status.
        config = {"disable_bulk_delete": True, **self._options}
        profile = config.pop("profile", None)
        if address := self._address():
            config["endpoint"] = address
        connection.found_no_credentials = False
        if "access_key_id" in config and "AWS_SESSION_TOKEN" in os.environ:
            # obstore would send the environment's token along with these other keys.
            return {**config, "credential_provider": self._fixed_keys(config)}
        if not self._fetches_credentials(config) or config.keys() & {
            "credential_provider",
            *_ROLE_OPTIONS,
        }:
            return config
        if not profile and os.environ.get("AWS_ACCESS_KEY_ID"):
            return config
        files = (os.path.expanduser(os.environ.get(*pair)) for pair in _FILES.items())
        if profile or os.environ.get("AWS_PROFILE") or any(map(os.path.isfile, files)):
            config = await asyncio.to_thread(self._ask_boto3, profile) | config
            found = "credential_provider" in config
        else:
            found = any(f"AWS_{name.upper()}" in os.environ for name in _ROLE_OPTIONS)
            found = found or await self._find_instance_role(config)
        connection.found_no_credentials = not found
        return config if found else {**config, "skip_signature": True}

    @staticmethod
    def _fixed_keys(config: Mapping[str, Any]) -> Any:
        keys = {name: config.get(name) for name in ("access_key_id", "secret_access_key")}
        return lambda: {**keys, "token": config.get("session_token"), "expires_at": None}

    def _ask_boto3(self, profile: str | None) -> dict[str, Any]:
        """What the AWS CLI's files say. Blocks, as it may run a program or call a service."""
        anonymous = 'For a public bucket, pass storage_options={"skip_signature": True}'
        try:
            import boto3
            from botocore.exceptions import BotoCoreError, ClientError
        except ImportError:
            raise MissingExtraError(
                f"{self.url}: AWS profiles and ~/.aws need boto3: pip install boto3. {anonymous}"
            ) from None

        def provide() -> dict[str, Any]:
            keys = credentials.get_frozen_credentials()
            return {
                "access_key_id": keys.access_key,
                "secret_access_key": keys.secret_key,
                "token": keys.token,
                # boto3 renews keys at least ten minutes before they expire.
                "expires_at": datetime.now(UTC) + timedelta(minutes=9),
            }

        try:
            session = boto3.Session(profile_name=profile)
            if credentials := session.get_credentials():
                provide()  # an expired login fails here, in boto3's own words
            endpoint = session._session.get_scoped_config().get("endpoint_url")
        except (BotoCoreError, ClientError) as error:
            raise AccessDeniedError(f"{self.url}: {error}. {anonymous}") from None
        found = {
            "credential_provider": credentials and provide,
            "endpoint": endpoint,
            "region": session.region_name,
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
                await obstore.sign_async(client, "GET", "probe", timedelta(minutes=1))
        except (TimeoutError, obstore.exceptions.BaseError):
            return False
        return True

    async def _relocate(self, client: Any, failure: Failure) -> bool:
        if not failure.wrong_region:
            return False
        from shardwise.store.http import header_of  # aiohttp is slow to import

        connection, used = self._connection(), client.config.get("region", "us-east-1")
        async with connection.lock:
            if (config := connection.config) is None or client not in connection.clients.values():
                return True  # another request has been here
            address = config.get("endpoint", "https://s3.amazonaws.com").rstrip("/")
            region = await header_of(f"{address}/{self._bucket}", "x-amz-bucket-region")
            if region == used or not re.fullmatch(r"[\w-]+", region):
                return False
            config["region"] = region
            connection.clients.clear()
        return True
