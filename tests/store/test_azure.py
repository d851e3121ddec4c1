"""What is particular to Azure: its addresses, its credentials, and its lack of suffix ranges."""

import datetime
import http.server
import json
import os
import pickle
import threading
import traceback
import uuid

import numpy as np
import pytest
from azure.storage.blob import generate_container_sas
from numpy.testing import assert_array_equal

import shardwise
from shardwise.errors import AccessDeniedError, InvalidArgumentError, StoreError
from shardwise.store.registry import open_backend
from tests.support.azurite import ACCOUNT, KEY
from tests.writing.helpers import counting, create, reopen, with_tensorstore

VALUES = counting((8, 8))


def sas(permission="rl", hours=1):
    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=hours)
    return generate_container_sas(ACCOUNT, "tests", KEY, permission=permission, expiry=expiry)


def test_what_we_write_is_what_microsofts_client_finds(azure, azurite, tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (24, 1 << 20), "u1")  # goes in blocks
    array = create(azure, data=values, shape=None, dtype=None, chunks=(1, 1 << 14), shards=-1)
    array[3, :5] = values[3, :5] = 7
    container, prefix = azurite.client().get_container_client("tests"), azure[0].split("/")[-1]
    for blob in container.list_blobs(prefix):
        (tmp_path / blob.name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / blob.name).write_bytes(container.download_blob(blob).readall())
    assert_array_equal(with_tensorstore(tmp_path / prefix), values)
    array = pickle.loads(pickle.dumps(reopen(azure)))
    assert_array_equal(array[5, :9], values[5, :9])
    assert array.stats.requests - array.stats.hedges in (4, 5)  # size, index, chunk and checks


def test_a_small_shard_takes_one_request(azure):
    create(azure, data=VALUES)
    array = reopen(azure)
    assert_array_equal(array[:4, :4], VALUES[:4, :4])
    assert array.stats.requests - array.stats.hedges == 3  # with opening, and the check


@pytest.mark.parametrize(
    ("url", "options", "endpoint"),
    [
        ("abfss://c@acc.dfs.core.windows.net/a/b", {}, "https://acc.blob.core.windows.net"),
        (
            "abfs://c@acc.blob.core.usgovcloudapi.net/a/b",
            {},
            "https://acc.blob.core.usgovcloudapi.net",
        ),
        ("AZ://c/a/b/", {"azure_storage_account_name": "acc"}, "https://acc.blob.core.windows.net"),
        (
            "az://c/a/b",
            {"account_url": "https://acc.blob.core.windows.net/"},
            "https://acc.blob.core.windows.net",
        ),
        (
            "az://c/a/b",
            {"connection_string": "AccountName=acc;EndpointSuffix=example.invalid;"},
            "https://acc.blob.example.invalid",
        ),
    ],
)
def test_addresses(url, options, endpoint):
    store, prefix = open_backend(url, options)
    assert (store.endpoint, store.locate(prefix)) == (f"{endpoint}/c", "az://c/a/b")


def test_an_account_must_be_named():
    with pytest.raises(InvalidArgumentError, match="account_name"):
        shardwise.open("az://container/a")


def test_credentials_from_options_the_url_and_the_environment(azure, azurite, monkeypatch):
    create(azure, data=VALUES)
    url, at = azure[0], {"endpoint": azurite.address}
    text = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={azurite.address};"
    for place in (
        (url, at | {"sas_token": f"?{sas()}"}),
        (f"{url}?{sas()}", at),
        (url, {"connection_string": text}),
    ):
        assert reopen(place, "r")[0, 0] == 1
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    reopen(url)[0, 0] = 2
    with pytest.raises(AccessDeniedError):  # an option wins over the environment's key
        reopen((url, {"sas_key": sas()}))[0, 0] = 3
    assert reopen(url)[0, 0] == 2


@pytest.mark.parametrize("fault", ["expired", "key", "unreachable"])
def test_a_refusal_shows_no_secret_and_is_never_the_fill_value(azure, server, fault):
    create(azure, data=VALUES)
    url, options = azure
    token = sas(hours=-1)
    options = {"endpoint": options["endpoint"], "sas_key": token}
    if fault == "key":
        options = azure[1] | {"account_key": "d3Jvbmc="}
    elif fault == "unreachable":
        server.inject("reset", times=None)
        options["endpoint"] = f"{server.address}/{ACCOUNT}"
    with pytest.raises(StoreError if fault == "unreachable" else AccessDeniedError) as caught:
        reopen((url, options | {"forbidden_as_missing": True}))
    told = "".join(traceback.format_exception(caught.value))
    assert token.partition("sig=")[2][:8] not in told and "d3Jvbmc" not in told


def test_without_credentials_a_public_container_is_read(azurite):
    name = uuid.uuid4().hex
    azurite.client().create_container(name, public_access="container")
    create((f"az://{name}/a", azurite.options), data=VALUES)
    assert reopen((f"az://{name}/a", {"endpoint": azurite.address}), "r")[7, 7] == 64
    with pytest.raises(AccessDeniedError, match="anonymous"):
        reopen(("az://tests/a", {"endpoint": azurite.address}), "r")
    with pytest.raises(StoreError, match="does not exist"):
        reopen(("az://absent/a", azurite.options), "r")


def token_sent_to(server):
    server.inject(404, times=None)
    with pytest.raises(shardwise.NotFoundError):
        shardwise.open("az://c/a", storage_options={"endpoint": f"{server.address}/{ACCOUNT}"})
    return {request.headers.get("authorization") for request in server.log}


def test_the_login_of_the_cli(server, tmp_path, monkeypatch):
    token = {
        "accessToken": "mine",
        "expiresOn": "2099-01-01 00:00:00.000000",
        "tokenType": "Bearer",
    }
    (tmp_path / "az").write_text(f"#!/bin/sh\necho '{json.dumps(token)}'\n")
    (tmp_path / "az").chmod(0o755)
    (tmp_path / "azureProfile.json").write_text('{"subscriptions": [{}]}', "utf-8-sig")
    monkeypatch.setenv("AZURE_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert token_sent_to(server) == {"Bearer mine"}


def test_a_managed_identity(server, monkeypatch):
    class Identity(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["Metadata"] == "true" else 400)
            self.end_headers()
            self.wfile.write(b'{"access_token": "machine", "expires_on": "4000000000"}')

    with http.server.HTTPServer(("127.0.0.1", 0), Identity) as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{service.server_port}"
        monkeypatch.setenv("AZURE_POD_IDENTITY_AUTHORITY_HOST", address)
        try:
            assert token_sent_to(server) == {"Bearer machine"}
        finally:
            service.shutdown()
