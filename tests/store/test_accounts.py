"""Finding credentials and regions. Every bucket and metadata service here is the test server."""

import json
import sys
import traceback

import pytest

from shardwise import errors
from shardwise.store.urls import open_backend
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
    header = server.log[-1].headers.get("authorization")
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


async def test_a_silent_metadata_service_means_anonymous(server, place, instance):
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


@pytest.mark.parametrize(
    ("options", "skipped"),
    [
        ({"endpoint": "http://127.0.0.1", "anon": True}, True),
        ({"endpoint": "http://127.0.0.1", "key": "k", "secret": "s"}, True),
        ({"endpoint": "https://127.0.0.1", "anon": True}, False),
        ({"anon": True}, False),
        ({"endpoint": "http://127.0.0.1", "credential_provider": dict}, False),
        (
            {
                "endpoint": "http://127.0.0.1",
                "anon": True,
                "client_options": {"proxy_url": "https://127.0.0.1"},
            },
            False,
        ),
    ],
)
async def test_certificates_are_skipped_only_without_tls(options, skipped):
    client = await open_backend("s3://bucket", options)[0]._client("read")  # sends nothing
    assert ("allow_invalid_certificates" in client.client_options) == skipped
