import json
import shutil

import numpy as np
import pytest
import xarray
import zarr

import shardwise
from shardwise.concurrency import runtime
from tests.conversion.helpers import against, counting, image, is_equal, v2_array


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_conversions_are_equal_to_their_source(src, tmp_path, zarr_format):
    data = xarray.Dataset(
        {
            "tas": (("time", "lat"), np.where(counting((9, 7)) % 5, 1.5, np.nan), {"unit": "K"}),
            "packed": ("time", np.linspace(0, 1, 9)),
            "name": ("lat", np.array(list("abcdefg"), object)),
            "crs": 0,
        }
    )
    packed = {"dtype": "i2", "scale_factor": 0.1, "_FillValue": -99}
    data.to_zarr(src, zarr_format=zarr_format, encoding={"packed": packed})
    for name, options in {"a": {"chunk": "time=2"}, "b.zip": {}, "c": {"write_v2": True}}.items():
        for source in src, src / "tas", src / "packed":
            shardwise.convert(source, copy := tmp_path / (source.name + name), **options)
            assert is_equal(copy, source) and (source != src or is_equal(source, copy))


def test_each_kind_of_difference_is_named(src, dst):
    image(src, "yx", [(40, 40), (20, 20), (10, 10)], (8, 8), note="old")
    for name in "lost", "longer", "wider", "torn":
        v2_array(src / name, counting((8,)), (4,))
    (src / "table.csv").write_text("1")
    shardwise.convert(src, dst, chunk="5,5")
    assert is_equal(dst, src)
    group = zarr.open_group(dst)
    group["0"][33, 17] = 9999
    group.attrs["note"] = "new"
    group["longer"].resize((9,))
    group.create_array("wider", data=counting((8,), "uint32"), overwrite=True)
    group.create_group("more/below")
    shutil.rmtree(dst / "lost")
    (dst / "1/c/0/0").unlink()
    (dst / "torn/c/0").write_bytes(b"x")
    (dst / "table.csv").write_text("2")
    found = against(dst, src)
    assert found.pop(6).startswith("COPY/torn/c/0: ")
    assert found == [
        "COPY/0: values differ, such as at [33, 17]: 9999, but 83 in the source",
        "COPY/1: values differ, such as at [0, 0]: 0, but 1 in the source",
        "COPY/longer: shape is [9], but [8] in the source",
        "COPY/lost: is missing",
        "COPY/more: is not in the source",
        "COPY/table.csv: differs from the source",
        'COPY/wider: data type is "uint32", but "uint16" in the source',
        """COPY: attribute 'note' is "new", but "old" in the source""",
    ]


def test_absent_chunks_count_as_their_fill_value(src, dst):
    vast = {"shape": (10**8, 10**8), "dtype": "f4", "overwrite": True}
    zarr.create_array(src, chunks=(10, 10), fill_value=np.nan, **vast)[5, 5] = 1
    zarr.create_array(dst, chunks=(7, 7), fill_value=np.nan, **vast)[5, 5] = 1
    assert is_equal(dst, src)
    zarr.open_array(dst)[10**7, 3] = 2
    assert "at [10000000, 3]: 2.0, but nan" in against(dst, src)[0]
    zarr.create_array(dst, chunks=(7, 7), fill_value=0, **vast)
    assert "values differ" in against(dst, src)[0]


@pytest.mark.usefixtures("steady")
def test_maps_and_series_are_each_read_once(src, dst, server, monkeypatch):
    monkeypatch.setattr(runtime, "DEFAULT_MEMORY", 1 << 20)
    values = v2_array(src, counting((100, 90, 70), "uint32"), (1, 90, 70))
    zarr.create_array(dst, data=values, chunks=(100, 7, 7))
    server.load(src, "data")
    assert is_equal(dst, url := server.http()[0])
    read = [it.key for it in server.take_log() if it.method == "GET" and it.key.endswith(".0.0")]
    assert len(read) == 100
    for at in (0, 0, 0), (57, 89, 33):
        zarr.open_array(dst)[at] = 0
        assert f"at {[*at]}: 0, but {values[at]}" in against(dst, url)[0]
        zarr.open_array(dst)[at] = values[at]


def test_what_cannot_be_read_is_never_equal(src, dst):
    image(src, "yx", [(40, 40)], (8, 8))
    with pytest.raises(ZeroDivisionError):
        shardwise.convert(src, dst, progress=lambda _: 1 / 0)
    assert against(dst, src)[0].startswith("COPY: holds an unfinished conversion; --resume")
    header = src / "0/.zarray"
    header.write_text(header.read_text().replace('"blosc"', '"pickle"'))
    assert "pickle" in against(src, src)[0]


def test_metadata_that_readers_would_get_wrong(src, dst):
    def edit(file, change):
        change(document := json.loads(before := file.read_text()))
        file.write_text(json.dumps(document))
        found = against(dst, src)
        file.write_text(before)
        return found[0]

    image(src, "yx", [(40, 40)], (8, 8))
    zarr.consolidate_metadata(src)
    shardwise.convert(src, dst)
    assert is_equal(dst, src)
    swapped = edit(dst / "0/zarr.json", lambda it: it["dimension_names"].reverse())
    assert 'dimension names is ["x", "y"]' in swapped
    stale = edit(
        dst / "zarr.json",
        lambda it: it["consolidated_metadata"]["metadata"]["0"]["shape"].__setitem__(0, 8),
    )
    assert "consolidated metadata for '0'" in stale


def test_an_image_against_its_array_and_a_type_that_only_v2_has(src, dst, tmp_path):
    v2_array(src, counting((40, 40)), (8, 8))
    shardwise.convert(src, tmp_path / "a.ozx", levels="auto")
    assert is_equal(tmp_path / "a.ozx", src)
    header = src / ".zarray"
    records = {"dtype": [["pair", "|u1", [2]]], "fill_value": None}
    header.write_text(json.dumps(json.loads(header.read_text()) | records))
    shardwise.convert(src, dst, write_v2=True, chunk="5,5")
    assert is_equal(dst, src)


def test_the_files_of_an_array_are_found_beside_its_levels(src, dst):
    v2_array(src, counting((40, 40)), (8, 8))
    (src / "notes.txt").write_text("1")
    shardwise.convert(src, dst, levels="auto")
    assert is_equal(dst, src)
    (dst / "notes.txt").write_text("2")
    assert against(dst, src) == ["COPY/notes.txt: differs from the source"]
    (dst / "notes.txt").unlink()
    assert against(dst, src) == ["COPY/0/notes.txt: is missing"]


@pytest.mark.parametrize("write_v2", [False, True])
def test_a_member_that_consolidated_metadata_hides(src, dst, write_v2):
    image(src, "yx", [(40, 40)], (8, 8))
    zarr.consolidate_metadata(src)
    shardwise.convert(src, dst, write_v2=write_v2)
    v2_array(src / "late", counting((8,)), (4,))
    shardwise.convert(src / "late", aside := dst.with_name("aside"), write_v2=write_v2)
    aside.rename(dst / "late")
    assert against(dst, src) == ["COPY: its consolidated metadata leaves out 'late'"]


def test_long_attributes_are_shown_where_they_differ(src, dst):
    for path, word in (src, "old"), (dst, "new"):
        long = {"n" * 90 + "1": word, "n" * 90 + "2": 0, "log": "a" * 500 + word + "b" * 500}
        zarr.create_group(path, attributes=long)
    log, name = against(dst, src)
    assert "aanewbb" in log and "aaoldbb" in log and len(log) < 300
    assert name.endswith("""n1' is "new", but "old" in the source""")


@pytest.mark.parametrize("options", [{"write_v2": True}, {"levels": 2}])
@pytest.mark.parametrize("names", [["y", None], [None, None]])
def test_axes_without_names(src, dst, names, options):
    zarr.create_array(src, data=counting((4, 4)), dimension_names=names)
    shardwise.convert(src, dst, **options)
    assert is_equal(dst, src)


def test_plain_copies_are_equal(src, dst, server):
    image(src, "yx", [(8, 8)], (4, 4))
    zarr.create_group(src / "labels", zarr_format=2, attributes={"labels": []})
    zarr.consolidate_metadata(src)
    v2_array(src / "unnamed", counting((8,)), (4,))
    (src / "table.csv").write_text("1")
    assert is_equal(shutil.copytree(src / "labels", dst / "other name"), src / "labels")
    server.load(src, "data")
    for pair in (src, server.http()[0]), (server.http()[0], src):
        verdict, limit = against(*pair)
        assert verdict.startswith("Equal") and limit.startswith("Not compared: what no metadata")


def test_added_levels_are_checked_and_those_of_other_tools_are_named(src, dst, tmp_path):
    image(src, "yx", [(40, 40)], (8, 8))
    shardwise.convert(src, dst, levels=3)
    assert against(dst, src) == [
        "Equal: the members, their attributes, and every value of 3 arrays."
    ]
    (dst / "2/c/0/0").unlink()
    assert against(dst, src)[0].startswith("COPY/2: values differ")
    image(foreign := tmp_path / "foreign", "yx", [(40, 40), (20, 20)], (8, 8))
    assert "Not compared: the levels after the first" in against(foreign, src / "0")[1]
    assert against(foreign, src)[0].startswith("COPY/1: ")
