"""Habits of real buckets, web hosts, logins and disks, as their own documents describe them."""

import base64
import datetime
import json
import math
import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shardwise
from shardwise import errors
from shardwise.store.bucket.store import BucketStore
from shardwise.store.contract import folders_above
from shardwise.store.local import mounts
from tests.support.objects import WEB, Answer, error
from tests.writing.helpers import counting, create, reopen

VALUES = counting((8, 8))


@pytest.mark.parametrize("suffix", ["/", "", "_$folder$"])
def test_markers_of_folders_are_no_data(server, tmp_path, suffix):
    url, options = server.s3()
    shardwise.create_group(url, storage_options=options).create_array("a", data=VALUES, chunks=4)
    keys = {*server.objects}
    for folder in {folder for key in keys for folder in folders_above(key)}:
        server.put(folder + suffix, b"")
    store = shardwise.open_store(url, storage_options=options)
    assert not shardwise.verify(store).problems
    shardwise.convert(store, tmp_path / "copy", verify=True)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and not file.stat().st_size]
    del (group := shardwise.open_group(store, "r+"))["a"]
    assert group.keys() == []
    assert not group.create_array("a", shape=2, dtype="u1", chunks=1, shards=None)[...].any()


async def test_an_empty_object_is_still_listed(server):
    server.put("data/c/0", b"")
    store = shardwise.open_store(server.s3()[0], storage_options=server.s3()[1])
    assert [entry async for entry in store.list()] == [("c/0", 0)]


def test_empty_folders_on_disk_are_not_in_the_way(tmp_path):
    (tmp_path / "c/0").mkdir(parents=True)
    assert_array_equal(create(tmp_path, data=VALUES)[...], VALUES)


@pytest.fixture
def container(server):
    """Azure's requests for single blobs are close enough to S3's. It has no batches."""
    server.inject(lambda it: error(400, "BadRequest"), method="POST", times=None)
    options = {"endpoint": server.address, "account_name": "dummy", "sas_key": "sig=dummy"}
    return shardwise.open_store("az://s3-bucket/data", storage_options=options)


async def test_azure_deletes_without_batches_and_retries_when_busy(server, container):
    server.put("data/k", b"1")
    server.inject(error(503, "ServerBusy"), method="DELETE")
    await container.delete("k")
    assert not server.objects and container.stats.retries == 1


@pytest.mark.parametrize(
    ("status", "code"), [(412, "LeaseIdMissing"), (409, "SnapshotsPresent"), (409, "BlobArchived")]
)
async def test_the_state_of_a_blob_is_named_and_not_retried(server, container, status, code):
    version = server.put("data/k", b"1").etag
    server.inject(error(status, code), times=None)
    for change in container.delete("k"), container.write("k", b"2", version=version):
        with pytest.raises(errors.StoreError, match=code) as caught:
            await change
        assert not isinstance(caught.value, errors.ConflictError | errors.TransientError)


async def test_azure_deletes_with_a_key_when_its_batch_fails(azure, monkeypatch):
    async def refuse(*_):
        raise errors.StoreError("no batches")

    store = shardwise.open_store(azure[0], storage_options=azure[1])
    await store.write("k", b"1")
    monkeypatch.setattr(BucketStore, "delete", refuse)
    await store.delete("k")
    assert [entry async for entry in store.list()] == []


@pytest.mark.parametrize("url", ["az://$web/a", "abfss://$web@dummy.dfs.core.windows.net/a"])
@pytest.mark.usefixtures("steady")
async def test_the_container_of_a_static_website(server, url):
    server.inject(error(404, "BlobNotFound"))
    options = {"endpoint": server.address, "account_name": "dummy", "sas_key": "sig=dummy"}
    with pytest.raises(errors.NotFoundError):
        await shardwise.open_store(url, storage_options=options).read("k")
    assert server.log[0].target.startswith("/$web/a/k")


@pytest.mark.parametrize(
    ("status", "code"), [(404, "ResourceNotFound"), (409, "PublicAccessNotPermitted")]
)
@pytest.mark.parametrize("in_header", [False, True])
def test_a_denial_by_a_web_address_is_one_whatever_its_status(server, status, code, in_header):
    create(server.s3(), data=VALUES)
    array = reopen(server.http(), "r")
    answer = Answer(status, {"x-ms-error-code": code}) if in_header else error(status, code)
    server.inject(answer, key="data/c/*", times=None)
    with pytest.raises(PermissionError, match=code):
        array[0]


@pytest.mark.parametrize("etags", ["strong", None])
async def test_a_range_that_is_sent_in_parts(server, etags):
    server.put("data/k", data := os.urandom(1000))
    server.longest_part, server.etags = 70, etags
    store = shardwise.open_store(server.http()[0])
    for start, stop in (5, 700), (-300, None), (10, None):
        assert bytes(await (await store.read("k", start, stop)).read()) == data[start:stop]
    assert await store.read_ranges("k", [(990, None), (1, 3)]) == [data[990:], data[1:3]]


def test_a_host_that_answers_every_suffix_range_with_500(server):
    create(server.s3(), data=VALUES)
    server.suffix_status = 500
    assert_array_equal(reopen(server.http(), "r")[...], VALUES)


@pytest.mark.parametrize("etags", ["dated", "weak", None])
@pytest.mark.parametrize("read_again_at", [100, 130])
def test_a_rewrite_within_the_second_of_a_read_is_seen(server, tmp_path, etags, read_again_at):
    server.etags, server.second = etags, 100
    array = create(server.s3(), data=VALUES, compressors=None)
    reader = reopen(server.http(), "r", cache_dir=tmp_path)
    assert reader[0, 0] == 1
    array[...] = -VALUES
    server.second = read_again_at
    assert reader[0, 0] == reopen(server.http(), "r", cache_dir=tmp_path)[0, 0] == -1


def test_the_date_is_the_version_where_there_is_no_etag(server):
    server.etags, server.second = None, 100
    array = create(server.s3(), data=VALUES, compressors=None)
    server.second = 110
    assert (reader := reopen(server.http(), "r"))[0, 0] == reader[0, 0] == 1
    assert reader.stats.cache_hits
    array[...] = -VALUES
    server.second = 120
    assert reader[0, 0] == -1


@pytest.mark.parametrize("is_index", [True, False])
def test_a_groups_members_come_from_an_index_page_and_no_other(server, is_index):
    url, options = server.s3()
    shardwise.create_group(url, storage_options=options).create_array("a b", data=[1])
    links = ["../", "a%20b/", f"/{WEB}/elsewhere/", "?C=N", "zarr.json"]
    title = "<title>Index of /data/</title>" if is_index else "<title>Our data</title>"
    server.put("data/", "".join([title, *(f'<a href="{it}">x</a>' for it in links)]).encode())
    group = shardwise.open_group(server.http()[0])
    if is_index:
        assert group.keys() == ["a b"]
    else:
        with pytest.raises(errors.NotListableError):
            group.keys()


@pytest.fixture
def profile(server, tmp_path, monkeypatch):
    create(server.s3(), data=VALUES)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return server.s3()[0], {"endpoint": server.address, "region": "us-east-1", "profile": "p"}


def test_an_open_array_takes_the_keys_of_a_new_login(server, profile, tmp_path):
    keys = "[profile p]\naws_access_key_id = {}\naws_secret_access_key = secret\n".format
    (tmp_path / "config").write_text(keys("old"))
    array = reopen(profile)
    (tmp_path / "config").write_text(keys("new"))
    expired = error(400, "ExpiredToken")
    server.inject(lambda it: "=old/" in it.signature and expired, times=None)
    assert_array_equal(array[...], VALUES)


@pytest.mark.parametrize(("seconds", "renews"), [(30, True), (3600, False)])
@pytest.mark.usefixtures("steady")
def test_keys_are_renewed_by_their_own_expiry(server, profile, tmp_path, seconds, renews):
    def issue(name):
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds)
        keys = {"AccessKeyId": name, "SecretAccessKey": "secret", "Expiration": expiry.isoformat()}
        (tmp_path / "keys").write_text(json.dumps({"Version": 1} | keys))

    (tmp_path / "config").write_text(f"[profile p]\ncredential_process = cat {tmp_path}/keys\n")
    issue("old")
    array, server.latency = reopen(profile), 0.15
    issue("new")
    array[0], array[4], array[0]
    assert ("=new/" in server.log[-1].signature) == renews


@pytest.mark.parametrize("source", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "profile"])
def test_the_certificate_authorities_of_the_aws_cli(tls_server, tmp_path, monkeypatch, source):
    for name in "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE":
        monkeypatch.delenv(name, raising=False)
    (bundle := tmp_path / "bundle.pem").write_bytes(os.fsencode(tls_server.certificate))
    with pytest.raises(errors.StoreError, match="not trusted"):
        create(tls_server.s3(), data=VALUES)
    (tmp_path / "config").write_text(f"[default]\nca_bundle = {bundle}\n")
    variable = ("AWS_CONFIG_FILE", tmp_path / "config") if source == "profile" else (source, bundle)
    monkeypatch.setenv(*map(str, variable))
    assert_array_equal(create(tls_server.s3(), data=VALUES)[...], VALUES)


@pytest.mark.parametrize("option", ["sse_kms_key_id", "sse_customer_key_base64"])
def test_an_encryption_key_goes_with_every_write(server, option):
    (url, options), key = server.s3(), base64.b64encode(bytes(32)).decode()
    for overwrite in False, True:
        create((url, options | {option: key}), data=VALUES, overwrite=overwrite)
    assert all(key in it.headers.values() for it in server.log if it.method == "PUT")


@pytest.mark.parametrize(
    ("url", "options", "named"),
    [
        ("s3://b", {"sse_kms_key_id": "k", "server_side_encryption": "AES256"}, "sse_kms_key_id"),
        ("s3://b", {"role_arn": "arn"}, "web_identity_token_file"),
        ("s3://b", {"session_token": "t"}, "access_key_id"),
        ("az://b", {"account_name": "a", "client_secret": "s"}, "client_id and tenant_id"),
        ("http://127.0.0.1:1", {"client_options": {"allow_http": False}}, "allow_http"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(url, options, named):
    with pytest.raises(errors.InvalidArgumentError, match=named):
        shardwise.open_store(url, storage_options=options)


def test_ignored_conditions_are_noticed_by_a_role_that_may_not_delete(server):
    create(server.gcs(), data=VALUES)
    server.conditions, server.probe_fault = "ignored", lambda it: it.method == "DELETE" and 403
    with pytest.raises(errors.StoreError, match="ignores the condition"):
        reopen(server.s3())[0, 0] = 7


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("system", ["nfs4 host:/data rw", "lustre host:/data rw,localflock"])
def test_locks_that_hold_on_one_machine_only_are_not_relied_on(tmp_path, monkeypatch, system):
    device = tmp_path.stat().st_dev
    (table := tmp_path / "mounts").write_text(
        f"1 0 {os.major(device)}:{os.minor(device)} / /data rw - {system}\n"
    )
    monkeypatch.setattr(mounts, "MOUNTS", table)
    monkeypatch.setattr(mounts, "with_local_locks", mounts.with_local_locks.__wrapped__)
    create(tmp_path / "a", data=-VALUES)
    array = create(tmp_path / "a", data=VALUES, overwrite=True)
    with pytest.raises(errors.StoreError, match=r"one machine only.*single_writer"):
        array[0, 0] = 7
    reopen(tmp_path / "a", single_writer=True)[0, 0] = 7
    assert array[0, :2].tolist() == [7, 2]


@pytest.mark.parametrize("cap", [1, math.inf])
def test_a_cap_on_needless_bytes_leaves_no_room_for_hedges(server, cap):
    create(server.s3(), data=VALUES)
    array = reopen(server.s3(), max_overfetch=cap, cache_bytes=0)
    [array[0, 0] for _ in range(8)]
    server.inject(0.5, key="data/c/*")
    assert array[4, 4] == np.int32(37) and bool(array.stats.hedges) == (cap > 1)


def test_a_new_size_under_the_same_date_is_a_new_version(server):
    server.etags, server.second = None, 100
    array = create(server.s3(), data=VALUES * 0 + 1)
    server.second = 200
    assert reopen(server.http(), "r")[0, 1] == 1
    server.second = 100
    array[...] = VALUES * 77777
    server.second = 200
    assert reopen(server.http(), "r")[0, 1] == 2 * 77777


@pytest.mark.parametrize("second", [None, 100])
@pytest.mark.usefixtures("steady")
def test_a_shard_whose_chunks_move_during_a_read_without_a_settled_version(server, second):
    server.etags, server.second = None, second
    create(server.s3(), data=VALUES, compressors=None, subchunk_write_order="colexicographic")
    moved = server.get("data/c/0/0")
    create(server.s3(), data=VALUES, compressors=None, overwrite=True)
    server.inject(lambda it: server.put(it.key, moved) and None, key="data/c/0/0", after=1)
    assert reopen(server.http(), "r", max_overfetch=1)[0, 2] == 3
