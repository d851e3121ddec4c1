"""A conversion is called complete, and a hierarchy undamaged, only when that is true."""

import asyncio
import json
import shutil

import google_crc32c
import numcodecs
import numpy as np
import pytest
import zarr

import shardwise
from shardwise.conversion.convert import Conversion
from shardwise.conversion.options import ConvertOptions
from shardwise.conversion.steps import Flags
from shardwise.conversion.survey import node_at
from shardwise.nodes.claim import MARKER
from tests.conversion.helpers import (
    assert_holds,
    counting,
    document,
    files,
    image,
    inner_codecs,
    v2_array,
    v2_group,
)

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def stop(share):
    raise ZeroDivisionError


def interrupted(source, target, **options):
    """All objects are written, and no metadata."""
    conversion = Conversion(
        node_at(source, None),
        node_at(target, None),
        ConvertOptions.parse(None, options.get("shard", "auto"), options.get("compression"), False),
        Flags(),
        "64MiB",
    )
    conversion._copy_files = lambda *_: stop(1)
    with pytest.raises(ZeroDivisionError):
        conversion.run(None, bool)


@pytest.fixture
def plate(src):
    v2_group(src, {"plate": {"wells": [{"path": "A/1"}, {"path": "A/2"}]}})
    v2_group(src / "A")
    for well in ("A/1", "A/2"):
        v2_group(src / well, {"well": {"images": [{"path": "0"}]}})
        image(src / well / "0", "yx", [(4, 4), (2, 2)], (2, 2))
    v2_group(src / "A/1/0/labels", {"labels": ["cells"]})
    image(src / "A/1/0/labels/cells", "yx", [(4, 4)], (2, 2))


@pytest.mark.parametrize("path", ["A/2", "A/2/0", "A/2/0/1", "A/1/0/labels/cells"])
def test_a_member_that_is_named_but_not_there(src, tmp_path, server, plate, path):
    shutil.rmtree(src / path)
    server.load(src, "data")
    for number, url in enumerate([str(src), server.http()[0]]):
        assert shardwise.verify(url).problems == [
            f"{url}/{path}: is named in the metadata, but is not there"
        ]
        with pytest.raises(shardwise.MetadataError, match=f"{path}: is named"):
            shardwise.convert(url, tmp_path / str(number))
        assert_holds(tmp_path / f"{number}/A/1/0/0", counting((4, 4)))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_consolidated_member_that_is_not_there(src, zarr_format):
    zarr.create_group(src, zarr_format=zarr_format).create_array("a", data=counting((4,)))
    zarr.consolidate_metadata(src)
    shutil.rmtree(src / "a")
    assert "a: is named" in shardwise.verify(src).problems[0]


@pytest.mark.parametrize("key", ["member", "docs/notes.txt", "a/notes.txt", "a/0", "a/1/1"])
def test_a_broken_link_anywhere(src, dst, key):
    v2_group(src)
    v2_array(
        src / "a", counting((4, 4)), (2, 2), chunk_key_encoding={"name": "v2", "separator": "/"}
    )
    shutil.rmtree(src / key, ignore_errors=True)
    (src / key).unlink(missing_ok=True)
    (src / key).parent.mkdir(exist_ok=True)
    (src / key).symlink_to(src.with_name("unmounted"))
    assert shardwise.verify(src).problems == [
        f"{src / key}: is a link to something that is not there"
    ]
    with pytest.raises(shardwise.ShardwiseError, match=f"{key}: is a link"):
        shardwise.convert(src, dst)


def test_chunks_under_another_separator_than_the_declared_one(src, dst):
    v2_array(src, counting((4, 4)), (2, 2))
    header = document(src, ".zarray") | {"dimension_separator": "/"}
    (src / ".zarray").write_text(json.dumps(header))
    assert "such as 0.0" in shardwise.verify(src).problems[0]
    with pytest.raises(shardwise.MetadataError, match=r"such as 0\.0"):
        shardwise.convert(src, dst)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(("stored", "declared"), ["./", "/."])
def test_another_separator_on_a_web_host(src, dst, server, zarr_format, stored, declared):
    values = counting((8, 8))
    values[:6] = 0
    keys = {"name": "v2" if zarr_format == 2 else "default", "separator": stored}
    zarr.create_array(
        src, data=values, chunks=(2, 2), chunk_key_encoding=keys, zarr_format=zarr_format
    )
    header = src / (".zarray" if zarr_format == 2 else "zarr.json")
    header.write_text(header.read_text().replace(f'"{stored}"', f'"{declared}"'))
    server.load(src, "data")
    assert f"3{stored}0, but its keys" in shardwise.verify(server.http()[0]).problems[0]
    with pytest.raises(shardwise.MetadataError, match="but its keys"):
        shardwise.convert(server.http()[0], dst)


@pytest.mark.parametrize("misnamed", ["c.1.1", "1.1", "c/01/1"])
def test_a_misnamed_chunk_is_a_leftover_only_beside_the_right_one(src, dst, tmp_path, misnamed):
    shardwise.create_array(src, data=counting((4, 4)), chunks=2, shards=None)
    (src / misnamed).parent.mkdir(exist_ok=True)
    shutil.copy(src / "c/1/1", src / misnamed)
    assert not shardwise.verify(src).problems
    shardwise.convert(src, tmp_path / "whole")
    (src / "c/1/1").unlink()
    assert f"such as {misnamed}" in shardwise.verify(src).problems[0]
    with pytest.raises(shardwise.MetadataError, match=f"such as {misnamed}"):
        shardwise.convert(src, dst)


@pytest.mark.parametrize("times", [1, None])
@pytest.mark.parametrize("status", [403, 404])
@pytest.mark.usefixtures("steady")
def test_a_listed_shard_that_cannot_be_had(src, dst, server, status, times):
    shardwise.create_array(src, data=counting((64,)), chunks=8, shards=32)
    server.load(src, "data")
    url, options = server.s3()
    options |= {"forbidden_as_missing": True}
    shardwise.convert(url, dst, storage_options=options)
    server.inject(status, method="GET", key="data/c/0", times=times)
    assert "c/0: is listed, but" in shardwise.verify(url, storage_options=options).problems[0]
    server.inject(status, method="GET", key="data/c/0", times=times)
    with pytest.raises(shardwise.StoreError, match="c/0: is listed, but"):
        shardwise.convert(url, dst, overwrite=True, storage_options=options)
    assert_holds(dst, counting((64,)))


def test_a_shard_with_no_chunks_in_bounds_is_sound(src, dst):
    array = shardwise.create_array(src, shape=8, dtype="u1", chunks=2, shards=4)
    array[2:] = 1
    array[4:6] = 0
    no_chunks = b"\xff" * 32
    (src / "c/0").write_bytes(no_chunks + google_crc32c.value(no_chunks).to_bytes(4, "little"))
    (src / "zarr.json").write_text(json.dumps(document(src) | {"shape": [6]}))
    assert (src / "c/0").exists() and not shardwise.verify(src).problems
    shardwise.convert(src, dst, verify=True)
    assert_holds(dst, np.zeros(6))


@pytest.mark.parametrize("key", [".zattrs", "a/.zattrs", "a/.zarray", "g/.zgroup"])
def test_listed_metadata_that_cannot_be_had(src, dst, server, key):
    v2_group(src, {"title": "x"})
    v2_group(src / "g")
    v2_array(src / "a", counting((4,)), (2,), attributes={"unit": "m"})
    server.load(src, "data")
    url, options = server.s3()
    server.inject(404, method="GET", key=f"data/{key}", times=None)
    with pytest.raises(shardwise.StoreError, match=f"{key}: is listed, but"):
        shardwise.convert(url, dst, storage_options=options)


def test_a_scratch_folder_is_not_data(src, dst, tmp_path, server, pair):
    shardwise.convert(src, tmp_path / "clean")
    for folder in (src, src / "a"):
        shardwise.create_array(folder / ".1f.shardwise-partial", data=counting((4,)))
    server.load(src, "data")
    for url, options in ((src, None), server.s3()):
        shardwise.convert(url, dst, overwrite=True, storage_options=options)
        assert files(dst) == files(tmp_path / "clean")
        assert shardwise.verify(url, storage_options=options).arrays == 2


@pytest.mark.parametrize(("key", "end"), [("c", "."), ("c/1", "."), ("c/1", ".."), ("c/1/1", "..")])
def test_chunks_replaced_by_a_link_to_a_folder_above(src, dst, key, end):
    shardwise.create_array(src, data=counting((4, 4)), chunks=2, shards=None)
    (src / "latest").symlink_to(".")
    assert not shardwise.verify(src).problems
    (src / key).rename(src.with_name("aside"))
    (src / key).symlink_to(end)
    assert shardwise.verify(src).problems == [f"{src / key}: is a link to a folder that holds it"]
    with pytest.raises(shardwise.StoreError, match="is a link to a folder"):
        shardwise.convert(src, dst)


def test_an_unfinished_conversion_inside_a_hierarchy(src, dst):
    v2_array(src, counting((4,)), (2,))
    shardwise.create_group(dst)
    interrupted(src, dst / "inner")
    assert f"{dst}/inner: is unfinished" in shardwise.verify(dst).problems


def test_a_web_host_with_a_blank_array_and_undeclared_nesting(src, dst, server):
    nested = {"name": "v2", "separator": "/"}
    image(src, "yx", [(4, 4), (2, 2)], (2, 2))
    values = v2_array(
        src / "0", counting((4, 4)), (2, 2), chunk_key_encoding=nested, overwrite=True
    )
    (src / "0/.zarray").write_text((src / "0/.zarray").read_text().replace("dimension_sep", "x"))
    (src / "1/0.0").unlink()
    server.load(src, "data")
    shardwise.convert(server.http()[0], dst, verify=True)
    assert_holds(dst / "0", values)
    assert_holds(dst / "1", np.zeros((2, 2)))
    assert shardwise.verify(server.http()[0]).chunks == 4


def test_a_scene_on_a_web_host_names_no_members(src, dst, server):
    scene = shardwise.create_group(src, attributes={"ome": {"version": "0.6", "scene": {}}})
    scene.create_array("A/s0", data=counting((4, 4)))
    server.load(src, "data")
    with pytest.raises(shardwise.StoreError, match="cannot be listed"):
        shardwise.convert(server.http()[0], dst)


CHANGES = {
    "rewritten": lambda src: (src / "a/0").write_bytes((src / "a/1").read_bytes()),
    "one chunk lost": lambda src: (src / "a/0").unlink(),
    "a shard's chunks lost": lambda src: [(src / f"a/{n}").unlink() for n in (0, 1)],
    "file": lambda src: (src / "notes.txt").write_text("new"),
    "array lost": lambda src: shutil.rmtree(src / "b"),
}


@pytest.fixture
def pair(src):
    v2_group(src)
    (src / "notes.txt").write_text("old")
    for name in "ab":
        v2_array(src / name, counting((8,)), (2,), compressors=None)


@pytest.mark.parametrize("change", CHANGES)
def test_resuming_a_finished_destination_of_a_changed_source(src, dst, pair, change):
    shardwise.convert(src, dst, shard="4")
    before = files(dst)
    CHANGES[change](src)
    with pytest.raises(shardwise.ShardwiseError, match="--overwrite"):
        shardwise.convert(src, dst, shard="4", resume=True)
    assert files(dst) == before


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("key", ["notes.txt", "a/notes.txt", "docs/1"])
def test_resuming_names_a_file_that_the_source_has_lost(src, dst, pair, key, finished):
    (src / "docs").mkdir()
    for name in ("docs/kept.txt", key):
        (src / name).write_text("old")
    (shardwise.convert if finished else interrupted)(src, dst)
    (dst / key).parent.mkdir(exist_ok=True)
    shutil.move(src / key, dst / key)
    with pytest.raises(shardwise.CorruptDataError, match=f"{key}: is not in the source"):
        shardwise.convert(src, dst, resume=True)
    (dst / key).unlink()
    shardwise.convert(src, dst, resume=True)
    assert not shardwise.verify(dst).problems


@pytest.mark.parametrize("change", [*CHANGES][:4])
def test_resuming_keeps_nothing_of_an_earlier_source(src, dst, tmp_path, pair, change):
    interrupted(src, dst, shard="4")
    CHANGES[change](src)
    if change in ("rewritten", "one chunk lost"):
        with pytest.raises(shardwise.CorruptDataError, match="a/c/0"):
            shardwise.convert(src, dst, shard="4", resume=True)
    shardwise.convert(src, dst, shard="4", resume=True)
    shardwise.convert(src, tmp_path / "fresh", shard="4")
    assert files(dst) == files(tmp_path / "fresh")


@pytest.mark.parametrize("fault", ["chunk", "metadata", "link"])
def test_nothing_is_erased_for_a_source_that_cannot_be_read(src, dst, pair, fault):
    shardwise.convert(src, dst)
    before = files(dst)
    if fault == "link":
        (src / "more").symlink_to(src.with_name("unmounted"))
    else:
        (src / ("b/3" if fault == "chunk" else "b/.zarray")).write_text("{")
    with pytest.raises(shardwise.ShardwiseError, match="left as it was"):
        shardwise.convert(src, dst, overwrite=True)
    assert files(dst) == before


@pytest.mark.parametrize("conditions", ["honoured", "ignored", "unimplemented"])
@pytest.mark.parametrize("finished", [False, True])
def test_of_two_that_found_the_destination_empty_one_loses(src, server, pair, conditions, finished):
    server.conditions = conditions
    url, options = server.s3("out")
    late = planned(src / "b", url, options)
    if not finished:
        server.inject(403, method="PUT", key="out/zarr.json")
        with pytest.raises(PermissionError):
            shardwise.convert(src, url, storage_options=options)
    else:
        shardwise.convert(src, url, storage_options=options)
    before = {key: server.get(key) for key in server.objects}
    with pytest.raises(shardwise.ConflictError, match="another writer"):
        late.run(None, bool)
    assert {key: server.get(key) for key in server.objects} == before


def planned(source, url, options=None):
    stores = node_at(source, None), node_at(url, options)
    return Conversion(*stores, ConvertOptions.parse(None, "2", None, False), Flags(), "8MiB")


def midway(conversion, other):
    """Calls `other` once the conversion has its destination, before it writes an object."""
    begin = conversion._destination.begin

    async def begin_and_wait(plan):
        await begin(plan)
        await asyncio.to_thread(other)

    conversion._destination.begin = begin_and_wait
    conversion.run(None, bool)


@pytest.mark.parametrize("flag", ["resume", "overwrite"])
def test_a_running_conversion_keeps_its_place(src, writable, pair, flag, short_lease):
    url, options = writable

    def intrude():
        with pytest.raises(shardwise.ConflictError, match="another writer"):
            shardwise.convert(src / "a", url, shard="2", storage_options=options, **{flag: True})

    midway(planned(src / "a", url, options), intrude)
    assert (shardwise.open_array(url, storage_options=options)[...] == counting((8,))).all()


def test_a_run_that_was_superseded_stops_and_harms_nothing(
    src, server, tmp_path, pair, short_lease
):
    url, options = server.s3("out")
    values = v2_array(tmp_path / "other", counting((8,)) + 100, (2,), compressors=None)
    stalled = planned(src / "a", url, options)

    def other():
        stalled._destination.commit.claim.renews_until = 0
        shardwise.convert(tmp_path / "other", url, overwrite=True, storage_options=options)
        before.update(server.objects)

    before = {}
    with pytest.raises(shardwise.StoreError, match="another writer has taken over"):
        midway(stalled, other)
    assert server.objects == before
    assert (shardwise.open_array(url, storage_options=options)[...] == values).all()


@pytest.mark.parametrize("write_v2", [False, True])
def test_consolidated_metadata_above_follows(src, dst, pair, write_v2):
    parent = zarr.create_group(dst, zarr_format=2 if write_v2 else 3)
    parent.create_array("g/old", data=counting((3,)))
    zarr.consolidate_metadata(dst)
    shardwise.convert(src, dst / "g", overwrite=True, write_v2=write_v2)
    seen = zarr.open_consolidated(dst)
    assert sorted(seen["g"]) == ["a", "b"] and (seen["g/a"][...] == counting((8,))).all()


@pytest.mark.parametrize("flags", [{}, {"resume": True}, {"overwrite": True}])
@pytest.mark.parametrize("end", ["dst.zarr", "dst.zarr/a/c", "holder"])
def test_a_source_link_that_leads_to_the_destination(src, tmp_path, pair, end, flags):
    (tmp_path / "holder").mkdir()
    (tmp_path / "aside").mkdir()
    (src / "a/aside").symlink_to(tmp_path / "aside")
    (tmp_path / "aside/deep").symlink_to(tmp_path / end)
    target = tmp_path / ("holder/new" if end == "holder" else "dst.zarr")
    with pytest.raises(ValueError, match="overlaps"):
        shardwise.convert(src, target, **flags)
    assert not target.exists()


def test_a_source_that_is_reached_through_the_destination(src, dst, pair):
    shardwise.create_group(dst)
    (dst / "way").symlink_to(src)
    with pytest.raises(ValueError, match="overlaps"):
        shardwise.convert(dst / "way", dst, overwrite=True)
    assert (dst / "way").exists()


def test_resuming_writes_through_no_link_into_the_source(src, dst, pair):
    interrupted(src, dst)
    shutil.rmtree(dst / "a/c")
    (dst / "a/c").symlink_to(src / "b")
    before = files(src)
    with pytest.raises(ValueError, match="overlaps"):
        shardwise.convert(src, dst, resume=True)
    assert files(src) == before


def test_a_new_folder_in_the_source_under_another_address(src, server, pair):
    server.load(src, "in")
    url, options = server.s3("in/a/new")
    with pytest.raises(ValueError, match="overlaps"):
        shardwise.convert(server.http("in/a")[0], url, storage_options=options)
    assert not [key for key in server.objects if "new" in key]


@pytest.mark.parametrize(
    ("options", "checked"),
    [
        ({}, False),
        ({"compression": "zstd"}, False),
        ({"compression": "zstd,crc32"}, True),
        ({"chunk": "32"}, True),
        ({"chunk": "32", "write_v2": True}, True),
    ],
)
def test_what_is_encoded_to_zstd_gets_a_checksum(src, dst, options, checked):
    values = v2_array(src, counting((64,)), (64,), compressors=numcodecs.Zstd())
    shardwise.convert(src, dst, shard="none", **options)
    frame = files(dst)["0" if "write_v2" in options else "c/0"]
    assert bool(frame[4] & 4) == checked  # the flag in the frame's header
    assert_holds(dst, values)


def test_a_conversion_that_began_without_checksums_ends_without(src, dst):
    values = v2_array(src, counting((8,)), (2,))
    interrupted(src, dst, compression="zstd")
    marker = document(dst, MARKER) | {"metadata": "of another plan"}
    old = {k: v for k, v in marker.items() if k not in ("run", "versions", "checksum")}
    (dst / MARKER).write_text(json.dumps(old))
    shutil.rmtree(dst / "c")
    for _ in range(2):  # the second finds it finished
        shardwise.convert(src, dst, compression="zstd", resume=True)
    assert inner_codecs(dst)[1]["configuration"]["checksum"] is False
    assert_holds(dst, values)


def test_an_attribute_that_json_cannot_hold_is_named(src, dst, caplog):
    v2_array(src, counting((2,)), (2,), attributes={"range": [0, float("nan")], "unit": "m"})
    shardwise.convert(src, dst)
    assert "'range'" in caplog.text and "tensorstore" in caplog.text and "unit" not in caplog.text
