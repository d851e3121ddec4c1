import os
from pathlib import Path

import pytest

from shardwise.errors import InvalidArgumentError
from shardwise.store.registry import open_backend, scheme_of


@pytest.mark.parametrize(
    ("url", "root", "prefix"),
    [
        ("s3://bucket", "s3://bucket", ""),
        (" S3://bucket/a b//é/\n", "s3://bucket", "a b/é"),
        ("s3://bucket/100%25?#", "s3://bucket", "100%25?#"),
        ("s3://tenant:My_Bucket/a:b", "s3://tenant:My_Bucket", "a:b"),
        ("gs://bucket/a/", "gs://bucket", "a"),
        ("GCS://bucket/a", "gs://bucket", "a"),
        ("HTTPS://Host.example/a%20b/é/?sig=1#part", "https://host.example", "a b/é"),
        ("http://me:p@ss@host.example:8080?sig=1", "http://host.example:8080", ""),
        ("memory://name/a/b/", "memory://name", "a/b"),
    ],
)
def test_urls(url, root, prefix):
    store, found = open_backend(url)
    assert (store.url.rstrip("/"), found) == (root, prefix)


@pytest.mark.parametrize(
    ("url", "scheme"),
    [
        (" S3://bucket", "s3"),
        ("GCS://bucket", "gs"),
        ("https://host.example", "https"),
        ("file:/data", "file"),
        ("ftp://host", "ftp"),
        ("data/s3://bucket", None),
        (Path("/data"), None),
    ],
)
def test_schemes_have_one_spelling(url, scheme):
    assert scheme_of(url) == scheme


def test_spellings_of_one_folder(tmp_path, monkeypatch):
    folder = tmp_path / "a é"
    (folder / "inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to(folder / "inner")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    spellings = [folder, f"{folder}/", "~/a é", "a é", "./a é/.", "link/..", folder.as_uri()]
    for url in [*spellings, f"FILE://localhost{folder}"]:
        assert open_backend(url)[1] == os.fspath(folder).lstrip("/")


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("ftp://host/a", None, "ftp:// is not supported"),
        ("simplecache::s3://bucket", None, "not supported"),
        ("", None, "URL or a path"),
        (3, None, "URL or a path"),
        ("s3:///a", None, "bucket's name"),
        ("s3://key:hush@bucket/a", None, "go in storage_options"),
        ("s3://key:hush/more@bucket/a", None, "go in storage_options"),
        ("s3://localhost:9000/bucket", None, "go in storage_options"),
        ("s3://bucket/a/../b", None, "no valid key"),
        (Path("s3://bucket/a"), None, "pass a URL as a str"),
        ("file://relative/a", None, "file:///"),
        ("https://me:hush@/a", None, "valid host"),
        ("https://host.example:port/a?hush", None, "valid host"),
        ("s3://bucket", {"secrte": "hush"}, "unknown storage option 'secrte'"),
        ("s3://bucket", {"endpoint": "localhost:9000"}, "must start with http"),
        ("s3://bucket", {"client_options": "hush"}, "must be a dict"),
        ("s3://bucket", "hush", "must be a dict"),
        ("gs://bucket", {"region": "x"}, "unknown storage option 'region'"),
        ("https://host.example", {"anon": True}, "unknown storage option 'anon'"),
        ("https://host.example", {"headers": {"A": "hush\r\nB: c"}}, "one line of text"),
        ("/data", {"secret": "hush"}, "takes no storage_options"),
    ],
)
def test_mistakes_are_named_and_secrets_are_not(url, options, message):
    with pytest.raises(InvalidArgumentError, match=message) as caught:
        open_backend(url, options)
    assert "hush" not in str(caught.value)


def test_the_endpoint_is_scheme_host_and_bucket():
    store, _ = open_backend("s3://bucket/a", {"endpoint_url": "http://me:hush@127.0.0.1:9/"})
    assert store.endpoint == "http://127.0.0.1:9/bucket"
    assert open_backend("s3://bucket/b")[0].endpoint == "s3://bucket"
