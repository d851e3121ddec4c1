"""Input as people give it means the same as clean input, or gets a message that says why not."""

import json
import traceback
from urllib.parse import quote

import numpy as np
import pytest

import shardwise
from shardwise.errors import InvalidArgumentError, MetadataError, ShardwiseError
from shardwise.plan.text import parse_selection, parse_size
from tests.support.objects import error
from tests.trust.samples import BYTES, VALUES, codec, files_of, sharded, v2, v3

NAME = "mes données #1 100%.zarr"


def test_ways_to_name_a_folder(tmp_path, monkeypatch):
    path = tmp_path / NAME
    shardwise.create_array(path, data=VALUES)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    escaped = quote(str(path))
    for url in (
        *(path / "zarr.json", f"{path}/", f"{path}//", f"{path}/zarr.json", f"{path}/c/.."),
        *(NAME, f"./{NAME}/.", f"~/{NAME}", path.as_uri(), f" FILE://localhost{escaped}/\n"),
        f"file:{escaped}",
    ):
        assert (shardwise.open_array(url)[...] == VALUES).all(), url


@pytest.mark.parametrize("kind", ["s3", "gcs", "http"])
@pytest.mark.parametrize("document", [v3(), v2()], ids=["v3", "v2"])
def test_ways_to_write_a_url(server, kind, document):
    for key, data in (files := files_of(document)).items():
        server.put(f"{NAME}/{key}", data)
    url, options = getattr(server, kind)(quote(NAME) if kind == "http" else NAME)
    scheme, _, rest = url.partition(":")
    for typed in (f"{url}/", f"{url}/{next(iter(files))}", f"{scheme.upper()}:{rest}", f" {url}\n"):
        assert (shardwise.open_array(typed, storage_options=options)[...] == VALUES).all(), typed


def test_a_group_in_place_of_an_array_names_its_arrays(tmp_path):
    group = shardwise.create_group(tmp_path)
    for name in ("image/0", "image/1"):
        group.create_array(name, data=VALUES)
    with pytest.raises(InvalidArgumentError, match=r"is a group.*image/0, image/1"):
        shardwise.open_array(tmp_path)


def test_what_is_no_path(tmp_path):
    (tmp_path / "a.zip").write_bytes(b"PK")
    for url in (
        "",
        None,
        "a\0/..",
        "x" * 5000,
        tmp_path / "a.zip",
        tmp_path / "a.zip/a",
        "ftp://a",
    ):
        with pytest.raises(ShardwiseError):
            shardwise.open_array(url)
    with pytest.raises(ShardwiseError, match=r"a\.zip"):
        shardwise.create_array(tmp_path / "a.zip/a", data=VALUES)


@pytest.mark.parametrize("make", [v3, v2])
def test_metadata_as_editors_save_it(disk, make):
    document = make(fill_value=float("nan"), attributes={"unit": "µm", "top": float("inf")})
    document |= {"data_type": "float32"} if make is v3 else {"dtype": "<f4"}
    text = json.dumps(document | {"shape": [8.0, 8]}, indent="\t", ensure_ascii=False)
    name = "zarr.json" if make is v3 else ".zarray"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        disk.put({name: f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding)})
        assert np.isnan(disk.open()[...]).sum() == 64
        assert make is v2 or disk.open().attrs["unit"] == "µm"
    for data, cause in ((text.encode("cp1252"), "utf-8"), (b'{"shape": [8,\n8,]}', "line 2")):
        disk.put({name: data})
        with pytest.raises(MetadataError, match=cause):
            disk.open()


def test_whole_numbers_spelled_with_a_point(disk):
    files = files_of(v3([sharded([BYTES, codec("gzip", level=3)])]))
    disk.put(
        files | {"zarr.json": json.dumps(json.loads(files["zarr.json"], parse_int=float)).encode()}
    )
    assert (disk.open()[...] == VALUES).all()


def test_selections_as_typed():
    for text in (
        "1:2,:,-5",
        " 1 : 2 , : , -5 ,",
        "[1:2, :, -5]",
        "(1:2,::,\u22125)",
        "+1:2,\u00a0:,-5",
    ):
        assert parse_selection(text) == np.s_[1:2, :, -5]
    assert parse_selection("\u2026, none, [1, 2,]") == (..., None, [1, 2])
    assert parse_selection("[1, 2]") == ([1, 2],)
    for text in ("1;2", "1-5", "1..5", "1 2", "1.0", "1,,2", ",1", "::0", "[1", "__import__('os')"):
        with pytest.raises(InvalidArgumentError):
            parse_selection(text)


def test_sizes_as_typed():
    for size in (2**29, 2.0**29, "512MiB", " 512 mib ", "512Mi", ".5 GIB", "536870912 bytes"):
        assert parse_size(size, "size") == 2**29
    assert parse_size("1.5 gb", "size") == parse_size("1500M", "size") == 1_500_000_000
    for size in ("1,5 GB", "1,024", "-1", "MiB", "lots", True, float("inf")):
        with pytest.raises(InvalidArgumentError, match="such as 512MiB"):
            parse_size(size, "size")


SECRET = "hunter2hunter2"


def test_secrets_reach_no_repr_log_or_error(server, caplog):
    for key, data in files_of(v3()).items():
        server.put(f"data/{key}", data)
    (s3, keys), (gcs, token), (http, _) = server.s3(), server.gcs(), server.http()
    with_password = http.replace("://", f"://user:{SECRET}@")
    places = [
        (s3, keys | {"secret_access_key": SECRET, "session_token": SECRET}),
        (s3, keys | {"endpoint": server.address.replace("://", f"://user:{SECRET}@")}),
        (gcs, token | {"bearer_token": SECRET}),
        (f"{with_password}?signature={SECRET}", None),
        (http, {"headers": {"Authorization": f"Bearer {SECRET}"}}),
    ]
    mistakes = [
        (s3, keys | {"secret_key": SECRET}),
        (s3, keys | {"session_token": f"{SECRET}\nx"}),
        (s3.replace("://", f"://key:{SECRET}@"), keys),
        (gcs, token | {"service_account_key": json.dumps({"private_key": SECRET})}),
        (http, {"headers": {"Authorization": f"{SECRET}\nx"}}),
        (with_password.encode(), None),
        (with_password.replace("//", "/"), None),
        (f"x{with_password}", None),
        ("memory://a", {"secret": SECRET}),
    ]
    shown = []

    def failure(url, options):
        with pytest.raises(ShardwiseError) as caught:
            array = shardwise.open_array(url, storage_options=options)
            shown.extend([repr(array), array.url, array._repr_html_(), repr(array.stats)])
            array[...]
        shown.extend(traceback.format_exception(caught.value))

    caplog.set_level("DEBUG")
    for fault in (error(403, extra=f"<Token>{SECRET}</Token>"), 400, 200):
        for url, options in places:
            server.clear_faults()
            server.inject(fault, key="data/c/*", times=None)
            failure(url, options)
    for url, options in mistakes:
        failure(url, options)
    assert [text for text in (*shown, caplog.text) if SECRET in text] == []
