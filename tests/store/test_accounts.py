"""Finding credentials and regions. Every bucket and metadata service here is the test server."""

import asyncio
import json
import os
import pickle
import sys
import traceback
from datetime import UTC, datetime, timedelta

import pytest

from shardwise import errors
from shardwise.store.registry import open_backend
from tests.store.helpers import DATA, backend, fetch
from tests.support.objects import Answer, error


@pytest.fixture
def place(server):
    """On S3, with no credentials given."""
    server.put("data/k", DATA)
    return server.s3()[0], {"endpoint": server.address}


@pytest.fixture
def aws_files(tmp_path, monkeypatch):
    keys = {"Version": 1, "AccessKeyId": "from-program", "SecretAccessKey": "s"}
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(
        "".join(
            f"[{name}]\naws_access_key_id = {name}-key\naws_secret_access_key = s\n"
            for name in ("default", "lab")
        )
    )
    (tmp_path / ".aws/config").write_text(
        "[profile lab]\nregion = eu-north-1\n"
        f"[profile program]\ncredential_process = cat {tmp_path}/keys.json\n"
        "[profile sso]\nsso_start_url = http://127.0.0.1/\nsso_region = us-east-1\n"
        "sso_account_id = 1\nsso_role_name = reader\n"
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_CONFIG_FILE")
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")


async def signer(server, place, **options):
    """Access key and region of a read, or None if it was anonymous."""
    assert await fetch(*backend(place, **options)) == DATA
    header = server.log[-1].signature or None
    return header and tuple(header.partition("Credential=")[2].split("/")[0:3:2])


async def test_credentials_rank_as_in_the_aws_cli(server, place, aws_files, monkeypatch):
    assert await signer(server, place) == ("default-key", "us-east-1")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert await signer(server, place) == ("lab-key", "eu-north-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "variable")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "s")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-the-variable")
    assert await signer(server, place) == ("variable", "us-east-1")
    assert await signer(server, place, profile="program") == ("from-program", "us-east-1")
    assert await signer(server, place, key="given\n", secret="s") == ("given", "us-east-1")
    assert "x-amz-security-token" not in server.log[-1].headers
    assert await signer(server, place, anon=True) is None


async def test_a_profile_that_cannot_work_says_why(server, place, aws_files, monkeypatch):
    with pytest.raises(errors.AccessDeniedError, match=r"profile \(typo\) could not be found"):
        await signer(server, place, profile="typo")
    with pytest.raises(errors.AccessDeniedError, match="SSO"):
        await signer(server, place, profile="sso")
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(errors.MissingExtraError, match=r"pip install boto3.*skip_signature"):
        await signer(server, place)
    assert server.log == []


async def test_the_endpoint_may_come_from_the_environment_but_an_option_wins(
    server, place, monkeypatch
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.address)
    assert await signer(server, (place[0], None)) is None
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{server.address}/wrong")
    assert await signer(server, place) is None


@pytest.fixture
def instance(server, monkeypatch):
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.address)


async def test_an_instance_role_is_used(server, place, instance):
    keys = {"AccessKeyId": "role", "SecretAccessKey": "s", "Token": "t"}
    keys = json.dumps(keys | {"Expiration": "2099-01-01T00:00:00Z"}).encode()
    for key, body in [("api/token", b"t"), ("*credentials/", b"name"), ("*/name", keys)]:
        server.inject(Answer(200, {}, body), key=key, times=None)
    assert await signer(server, place) == ("role", "us-east-1")


@pytest.mark.usefixtures("steady")
async def test_a_silent_metadata_service_means_anonymous(server, place, instance, either_obstore):
    server.inject(600.0, key="api/token")
    assert await signer(server, place) is None
    server.inject(403, key="data/k")
    with pytest.raises(errors.AccessDeniedError, match="No credentials were found"):
        await signer(server, place)


async def test_gcs_without_credentials_reads_anonymously(server, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    server.put("data/k", DATA)
    place = server.gcs()[0], {"endpoint": server.address}
    assert await signer(server, place) is None
    store, key = backend(place)
    with pytest.raises(errors.AccessDeniedError, match="writing needs credentials"):
        await store.write(key, b"")
    assert await fetch(store, key) == DATA


async def test_gcs_uses_the_machines_account(server, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GCE_METADATA_HOST", server.address.removeprefix("http://"))
    token = json.dumps({"access_token": "machine", "expires_in": 3600}).encode()
    server.inject(404, key="*/token")
    server.inject(Answer(200, {}, token), key="*/token")
    server.put("data/k", DATA)
    store, key = backend((server.gcs()[0], {"endpoint": server.address}))
    with pytest.raises(errors.StoreError) as caught:
        await store.read(key)
    assert not isinstance(caught.value, FileNotFoundError)
    assert await fetch(store, key) == DATA
    assert server.log[-1].headers["authorization"] == "Bearer machine"


@pytest.mark.usefixtures("steady")
async def test_the_region_is_discovered_once(server):
    server.put("data/k", DATA)
    server.region = "ap-south-1"
    with pytest.raises(errors.TransientError, match="another region"):  # so it is sent again
        await signer(server, server.s3())
    assert await signer(server, server.s3()) == ("testkey", "ap-south-1")
    assert [r.method for r in server.log] == ["GET", "HEAD", "GET"]
    server.inject(Answer(301, {}), method="GET")
    with pytest.raises(errors.StoreError) as caught:
        await signer(server, server.s3())
    assert not isinstance(caught.value, errors.TransientError)


async def test_secrets_are_never_shown(server):
    url, options = server.s3()
    secrets = {"secret_access_key": "hush", "session_token": "hush"}
    store, key = open_backend(url, options | secrets)
    for fault in (error(400, "ExpiredToken", "<Token-0>hush</Token-0>"), 503, "reset"):
        server.inject(fault)
        with pytest.raises(errors.StoreError) as caught:
            await store.read(key)
        assert "hush" not in repr((traceback.format_exception(caught.value), store))
    for bad in (
        {"session_token": "hu\nhush"},
        {"session_token": 1},
        {"client_options": {"a": "b"}},
    ):
        with pytest.raises(errors.InvalidArgumentError) as caught:
            await open_backend(url, options | bad)[0].read(key)
        assert "hush" not in str(caught.value)


async def test_a_store_keeps_the_endpoint_and_keys_that_it_was_opened_with(
    server, other, monkeypatch, either_obstore
):
    stores = []
    for host, secret in [(server, "hush-1"), (other, "hush-1"), (other, "hush-2")]:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", host.address)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
        monkeypatch.setenv("AWS_SESSION_TOKEN", secret)
        stores.append((store := backend((host.s3()[0], None))[0], host, secret))
        with pytest.raises(errors.NotFoundError):
            await store.head("k")
    for store, host, secret in stores:
        host.take_log()
        await store.write("k", b"")
        assert [r.headers["x-amz-security-token"] for r in host.log] == [secret]
        assert b"hush" not in pickle.dumps(store)
        assert pickle.loads(pickle.dumps(store)).endpoint == f"{host.address}/s3-bucket"


async def test_a_bucket_goes_through_the_proxy_that_is_named_now(server, other, monkeypatch):
    server.put("data/k", b"direct")
    other.put("data/k", b"by proxy")
    assert await fetch(*backend(server.s3())) == b"direct"
    monkeypatch.setenv("http_proxy", other.address)
    assert await fetch(*backend(server.s3())) == b"by proxy"


async def test_options_are_copied_when_the_store_is_opened(server):
    headers = {"x-team": "first"}
    store, key = backend(server.s3(), client_options={"default_headers": headers})
    headers["x-team"] = "second"
    await store.write(key, b"")
    assert server.log[0].headers["x-team"] == "first"


@pytest.mark.parametrize("keys_from", ["profile", "environment"])
@pytest.mark.parametrize(
    "setting",
    [
        "endpoint_url = {0}\n",
        "endpoint_url = {0}/wrong\nservices = own\n[services own]\ns3 =\n  endpoint_url = {0}\n",
    ],
    ids=["plain", "services"],
)
async def test_a_profile_names_the_endpoint(
    server, place, aws_files, tmp_path, monkeypatch, setting, keys_from
):
    config = "[profile lab]\nregion = garage\n" + setting.format(server.address)
    (tmp_path / ".aws/config").write_text(config)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    if keys_from == "environment":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "lab-key")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "s")
    assert open_backend(place[0])[0].endpoint == f"{server.address}/s3-bucket"  # before any request
    assert await signer(server, (place[0], None)) == ("lab-key", "garage")
    monkeypatch.setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true")
    assert open_backend(place[0])[0].endpoint == "s3://s3-bucket"


async def test_a_containers_role_needs_no_token_file(server, place, monkeypatch):
    keys = {"AccessKeyId": "container", "SecretAccessKey": "s", "Token": "t"}
    keys = json.dumps(keys | {"Expiration": "2099-01-01T00:00:00Z"}).encode()
    server.inject(Answer(200, {}, keys), key="role", times=None)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{server.address}/web/role")
    assert await signer(server, place) == ("container", "us-east-1")


async def test_without_credentials_a_403_is_absence_only_if_that_was_meant(server, place):
    server.inject(403, times=None)
    with pytest.raises(errors.AccessDeniedError, match="needs skip_signature"):
        await signer(server, place, forbidden_as_missing=True)
    with pytest.raises(errors.NotFoundError):
        await signer(server, place, forbidden_as_missing=True, anon=True)


@pytest.mark.parametrize("awaited", [False, True])
async def test_a_failed_renewal_counts_only_once_the_keys_have_expired(server, place, awaited):
    keys = {"access_key_id": "renewed", "secret_access_key": "s", "token": None}
    keys["expires_at"], calls = datetime.now(UTC) + timedelta(minutes=4), []

    def provide():
        calls.append(1)
        if len(calls) > 1:
            raise ConnectionError("no answer")
        return keys

    async def provide_later():
        return provide()

    store, key = backend(place, credential_provider=provide_later if awaited else provide)
    while len(calls) < 2:
        assert await fetch(store, key) == DATA
        await asyncio.sleep(0.05)
    keys["expires_at"] = datetime.now(UTC)
    with pytest.raises(errors.StoreError, match="no answer"):
        await store.write(key, b"")


async def test_a_bucket_is_found_from_the_region_in_the_environment(server, place, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    server.region = "us-east-1"
    with pytest.raises(errors.TransientError, match="another region"):
        await signer(server, place, key="k", secret="s")
    assert await signer(server, place, key="k", secret="s") == ("k", "us-east-1")


@pytest.mark.usefixtures("steady")
async def test_r2_gets_the_region_auto(server, place):
    server.inject(error(400, "InvalidRegionName"))
    with pytest.raises(errors.TransientError, match="another region"):
        await signer(server, server.s3())
    assert await signer(server, server.s3()) == ("testkey", "auto")


async def test_a_variable_named_service_account_is_not_ours(server, place, monkeypatch):
    monkeypatch.setenv("SERVICE_ACCOUNT", "builder")
    assert await fetch(*backend(server.gcs())) == DATA
    assert os.popen("echo $SERVICE_ACCOUNT").read() == "builder\n"


@pytest.fixture
def workload_identity(server, tmp_path, monkeypatch):
    (tmp_path / "subject").write_text("dummy")
    login = {"type": "external_account", "audience": "tests", "subject_token_type": "jwt"}
    login["token_url"] = f"{server.address}/web/exchange"
    login["credential_source"] = {"file": str(tmp_path / "subject")}
    (tmp_path / "login.json").write_text(json.dumps(login))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login.json"))
    monkeypatch.setenv("https_proxy", os.environ["AWS_METADATA_ENDPOINT"])  # a closed port
    token = json.dumps({"access_token": "exchanged", "expires_in": 3600}).encode()
    server.inject(Answer(200, {}, token), key="exchange", times=None)
    server.put("data/k", DATA)
    return server.gcs()[0], {"endpoint": server.address}


async def test_gcs_logs_in_through_google_auth(server, workload_identity):
    pytest.importorskip("google.auth")
    assert await fetch(*backend(workload_identity)) == DATA
    assert server.log[-1].headers["authorization"] == "Bearer exchanged"


async def test_such_a_login_does_not_hinder_other_reads(server, workload_identity, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.auth", None)
    assert await signer(server, workload_identity, anon=True) is None
    assert await fetch(*backend(server.gcs())) == DATA
    assert await signer(server, workload_identity) is None
    server.inject(403)
    with pytest.raises(errors.AccessDeniedError, match="needs google-auth"):
        await signer(server, workload_identity)
