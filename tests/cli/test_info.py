import json

import numpy as np
import pytest
import zarr

from shardwise.tools import info

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture
def tree(tmp_path):
    """Of the image's four shards, one is full, and one at the edge has one of its two chunks."""
    group = zarr.create_group(tmp_path / "tree", attributes={"title": "Zürich"})
    image = group.create_array(
        "a/image", shape=(8, 6), dtype="u2", chunks=(2, 2), shards=(4, 4), dimension_names="yx"
    )
    image[:4, :4] = image[:2, 4:] = 7
    group.create_array("plain", shape=(5,), dtype="f4", chunks=(2,), fill_value=np.nan)[0] = 1
    return tmp_path / "tree"


def test_the_tree_as_text(cli, tree):
    size = sum(file.stat().st_size for file in tree.glob("a/image/c/*/*"))
    lines = cli("info", tree).out.splitlines()
    assert lines[:12] == [
        f"{tree}  (group, Zarr v3)",
        '  attributes  {"title": "Zürich"}',
        "  a  (group, Zarr v3)",
        "    image  (array, Zarr v3)",
        "      shape       8 x 6 (96 B)",
        "      dimensions  y, x",
        "      type        uint16, fill value 0",
        "      shards      4 x 4",
        "      chunks      2 x 2",
        "      codecs      bytes, zstd",
        f"      stored      {size} B in 2 of 4 shards",
        "      fullness    the stored shards hold 83.3% of their chunks",
    ]
    assert lines[-1].endswith("in 1 of 3 chunks")


def test_json_is_strict(cli, tree):
    zarr.open_array(tree / "plain").attrs["missing"] = float("nan")
    report = json.loads(cli("info", tree, "--json").out, parse_constant=pytest.fail)
    plain, image = report["members"]["plain"], report["members"]["a"]["members"]["image"]
    assert (plain["fill_value"], plain["attributes"]) == ("NaN", {"missing": "NaN"})
    assert (image["shape"], image["shards"], image["chunks"]) == ([8, 6], [4, 4], [2, 2])
    assert image["stored"]["shard_fullness"] == 5 / 6


def test_version_2_and_odd_shapes(cli, tmp_path):
    group = zarr.create_group(tmp_path, zarr_format=2)
    group.create_array("one", shape=(), dtype=">i2", compressors={"id": "zlib"})[...] = 3
    group.create_array("none", shape=(0, 3), dtype="f4")
    members = json.loads(cli("info", tmp_path, "--json").out)["members"]
    assert (members["one"]["codecs"], members["one"]["stored"]["objects"]) == (["zlib"], 1)
    assert members["none"]["stored"]["possible_objects"] == 0
    assert "scalar (2 B)" in cli("info", tmp_path).out


def test_a_web_host_cannot_list(cli, tree, server, monkeypatch):
    server.load(tree, "data")
    assert "problem" in cli("info", server.http()[0]).out
    zarr.consolidate_metadata(tree)
    server.load(tree, "data")
    assert (
        cli("info", server.http()[0]).out.split("\n")[1:] == cli("info", tree).out.split("\n")[1:]
    )
    monkeypatch.setattr(info, "MOST_PROBES", 3)
    report = json.loads(cli("info", server.http("data/a/image")[0], "--json").out)
    assert report["stored"] is None and report["problem"]


def test_many_shards_are_sampled(cli, tree, monkeypatch):
    monkeypatch.setattr(info, "MOST_PROBES", 1)
    assert "1 sampled shards hold" in cli("info", tree).out


@pytest.mark.usefixtures("steady")
def test_without_sizes_only_metadata_is_read(cli, tree, server):
    server.load(tree, "data")
    url = server.s3("data/a/image")[0]
    done = cli("info", url, "--no-sizes", "--anonymous", "--endpoint", server.address)
    assert "8 x 6" in done.out and "stored" not in done.out
    assert [request.key for request in server.log] == ["data/a/image/zarr.json"]


def test_one_bad_member_does_not_hide_the_others(cli, tree):
    (tree / "a/image/c/0/0").write_bytes(b"short")
    document = json.loads((tree / "plain/zarr.json").read_text())
    (tree / "plain/zarr.json").write_text(json.dumps(document | {"data_type": "int3"}))
    done = cli("info", tree)
    assert done.status == 0
    assert "8 x 6" in done.out and "c/0/0: damaged shard" in done.out and "'int3'" in done.out


def test_stored_text_stays_text(cli, tmp_path):
    names = ["\x1b[2J", "[red]a\nb"]
    zarr.create_array(tmp_path, shape=(1, 1), dtype="u1", dimension_names=names)
    assert r"\x1b[2J, [red]a\nb" in cli("info", tmp_path).out


def test_mistakes(cli, tmp_path):
    cli("info", "nowhere").refused("no Zarr array or group")
    cli("info").refused("URL")
    (tmp_path / "zarr.json").write_text("{")
    cli("info", ".").refused("not valid JSON")


@pytest.mark.parametrize(
    "command", ["verify a", "verify a --against b", "convert a c --dry-run", "convert a c --verify"]
)
def test_the_other_commands_escape_stored_names_too(cli, tmp_path, command):
    zarr.create_group(tmp_path / "b")
    zarr.create_group(tmp_path / "a").create_array("\x1bc", shape=1, dtype="u1")[0] = 1
    (tmp_path / "a" / "\x1bc" / "c" / "0").write_bytes(b"damaged")
    _, out, err = cli(*command.split())
    assert r"\x1bc" in out + err and "\x1b" not in out + err
