"""`add_levels`. tensorstore gives the values, and ome-zarr-models judges the metadata."""

import importlib
import json
import shutil

import numpy as np
import pytest
import tensorstore
import zarr
from click.testing import CliRunner

import shardwise
from shardwise.cli import commands
from shardwise.conversion.runner import Runner
from shardwise.errors import InvalidArgumentError
from tests.conversion.helpers import (
    assert_holds,
    counting,
    files,
    image,
    multiscales,
    v2_array,
    v2_group,
)

SHAPE = 2, 33, 40


def halved(values, method="mean"):
    factors = [1] * (values.ndim - 2) + [2, 2]
    return tensorstore.downsample(tensorstore.array(values), factors, method).read().result()


def in_version(path, version):
    """An image of one level, and the name of ome-zarr-models' package for it."""
    (entry,) = multiscales("cyx", 1)["multiscales"]
    if version in ("0.1", "0.2", "0.3"):
        entry = {"version": version, "datasets": [{"path": "0"}]}
        entry |= {"axes": ["c", "y", "x"]} if version == "0.3" else {}
    if version < "0.5":
        v2_group(path, {"multiscales": [entry], "mine": 1})
        keys = {"name": "v2", "separator": "." if version == "0.1" else "/"}
        names = {"_ARRAY_DIMENSIONS": [*"cyx"]} if version == "0.3" else {}
        return v2_array(
            path / "0", counting(SHAPE), (1, 8, 8), chunk_key_encoding=keys, attributes=names
        )
    del entry["version"]
    if version == "0.6":
        entry["coordinateSystems"] = [{"name": "physical", "axes": entry.pop("axes")}]
        ends = {"input": {"path": "0"}, "output": {"name": "physical"}}
        entry["datasets"][0]["coordinateTransformations"][0] |= ends
    group = zarr.create_group(
        path, attributes={"ome": {"version": version, "multiscales": [entry]}, "mine": 1}
    )
    layout = {"chunks": (1, 8, 8), "shards": (1, 16, 16), "dimension_names": [*"cyx"]}
    return group.create_array("0", data=counting(SHAPE), **layout)[...]


def image_in(path, **how):
    attributes = zarr.open_group(path, mode="r", **how).attrs
    return attributes.get("ome", attributes)["multiscales"][0]


@pytest.mark.parametrize("version", ["0.1", "0.2", "0.3", "0.4", "0.5", "0.6"])
def test_levels_come_in_the_images_own_version_and_nothing_else_changes(src, version):
    values = in_version(src, version)
    before, entry = files(src / "0"), image_in(src)
    added = shardwise.add_levels(src)
    assert [(it.path, it.shape) for it in added] == [
        ("1", (2, 17, 20)),
        ("2", (2, 9, 10)),
        ("3", (2, 5, 5)),
    ]
    group = zarr.open_group(src, mode="r")
    for level in "123":
        assert_holds(src / level, values := halved(values))
        assert group[level].attrs == group["0"].attrs
        assert group[level].metadata.zarr_format == group["0"].metadata.zarr_format
    assert (src / "1/0.0.0").exists() == (version == "0.1")
    assert zarr.open_array(src / "1").shards == group["0"].shards
    now = image_in(src)
    assert now | {"datasets": now["datasets"][:1]} == entry | {"type": "mean"}
    assert [{*it} for it in now["datasets"]] == [{*entry["datasets"][0]}] * 4
    assert files(src / "0") == before and group.attrs["mine"] == 1
    if version >= "0.4" and importlib.util.find_spec(name := f"ome_zarr_models.v0{version[-1]}"):
        importlib.import_module(name).Image.from_zarr(group)
    before = files(src)
    assert shardwise.add_levels(src) == [] and files(src) == before and shardwise.verify(src).ok


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_plate_gets_them_in_every_image_label_and_consolidated_copy(src, dst, zarr_format):
    wells = [{"path": f"A/{n}", "rowIndex": 0, "columnIndex": n - 1} for n in (1, 2)]
    plate = {"version": "0.4", "rows": [{"name": "A"}], "columns": [{"name": "1"}, {"name": "2"}]}
    v2_group(src, {"plate": plate | {"wells": wells}})
    v2_group(src / "A")
    for well in "A/1", "A/2":
        v2_group(src / well, {"well": {"version": "0.4", "images": [{"path": "0"}]}})
        (values,) = image(src / well / "0", "yx", [(20, 20)], (8, 8))
    v2_group(src / "A/2/0/labels", {"labels": ["cells"]})
    image(
        src / "A/2/0/labels/cells", "yx", [(20, 20)], (8, 8), **{"image-label": {"version": "0.4"}}
    )
    zarr.consolidate_metadata(src)
    shardwise.convert(src, dst, write_v2=zarr_format == 2)
    assert len(shardwise.add_levels(dst, 2)) == 3
    group = zarr.open_group(dst, mode="r", use_consolidated=True)
    np.testing.assert_array_equal(group["A/1/0/1"], halved(values))
    np.testing.assert_array_equal(group["A/2/0/labels/cells/1"], halved(values, "mode"))
    assert "'path': '1'" in str(dict(group["A/1/0"].attrs))
    importlib.import_module(f"ome_zarr_models.v0{zarr_format + 2}").HCS.from_zarr(group)
    assert shardwise.verify(dst, against=src).problems == []


def test_what_lies_at_a_levels_name_is_left_alone(src):
    values = in_version(src, "0.5")
    zarr.create_array(src / "1", data=np.arange(3))
    (src / "2").mkdir()
    (src / "2/notes.txt").write_text("mine")
    before = files(src)
    assert [it.path for it in shardwise.add_levels(src, 2, labels=True)] == ["3"]
    assert_holds(src / "3", halved(values, "mode"))
    assert {key for key in before if files(src)[key] != before[key]} == {"zarr.json"}


@pytest.mark.slow
def test_after_a_failure_at_any_write_the_image_is_whole_and_a_rerun_finishes(
    src, server, short_lease
):
    values = in_version(src, "0.5")
    zarr.consolidate_metadata(src)
    url, options = server.s3()
    for after in range(0, 100, 2):
        server.objects.clear()
        server.load(src, "data")
        for method in "PUT", "DELETE":  # so that it cannot clean up, as after a kill
            server.inject(403, method=method, after=after * (method == "PUT"), times=None)
        try:
            shardwise.add_levels(url, 3, storage_options=options)
            break
        except shardwise.StoreError:
            server.clear_faults()
        for finished in False, True:
            group = shardwise.open_group(url, storage_options=options)
            paths = [it["path"] for it in group.attrs["ome"]["multiscales"][0]["datasets"]]
            assert paths in ([[*"012"]] if finished else [["0"], [*"012"]])
            assert {*paths} <= {*group.keys()} <= {*"012"}
            expected = halved(halved(values)) if len(paths) > 1 else values
            np.testing.assert_array_equal(group[paths[-1]][...], expected)
            shardwise.add_levels(url, 3, storage_options=options)
        assert shardwise.verify(url, storage_options=options).problems == []
    assert 10 < after < 90


def test_bad_input_gets_its_cause_and_changes_nothing(src, tmp_path, server):
    in_version(src, "0.4")
    zipped = shutil.make_archive(tmp_path / "a", "zip", src)
    server.load(src, "data")
    (src / "0/1/0/0").write_bytes(b"damaged")
    before = files(tmp_path)
    for url, arguments, kind, cause in (
        (src / "0", (), InvalidArgumentError, "convert --levels"),
        (zipped, (), InvalidArgumentError, "no levels in place"),
        (server.http()[0], (), InvalidArgumentError, "no levels in place"),
        (src, (0,), InvalidArgumentError, "levels must be"),
        (tmp_path / "nothing", (), shardwise.NotFoundError, "no Zarr"),
        (src, (), shardwise.CorruptDataError, "left as it was: .*0/1/0/0"),
    ):
        with pytest.raises(kind, match=cause):
            shardwise.add_levels(url, *arguments)
        assert files(tmp_path) == before


def test_the_command_names_the_new_levels(src):
    in_version(src, "0.5")
    words = ["levels", str(src), "--levels", "2"]
    assert CliRunner().invoke(commands, words).stdout == f"1  2 x 17 x 20\n{src} got 1 level\n"
    assert CliRunner().invoke(commands, words).stdout == f"{src} has its levels already\n"
    assert (
        len(
            json.loads((src / "zarr.json").read_text())["attributes"]["ome"]["multiscales"][0][
                "datasets"
            ]
        )
        == 2
    )


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [("", "a"), ("a", "")])
def test_a_second_run_above_or_below_the_first_is_refused(src, first, second, monkeypatch):
    zarr.create_group(src)
    values = in_version(src / "a", "0.5")
    run, refusals = Runner.run, []

    def run_beside_a_rival(*arguments):
        monkeypatch.undo()
        run(*arguments)
        with pytest.raises(shardwise.ConflictError) as refusal:
            shardwise.add_levels(src / second, 2, labels=True)
        refusals.append(refusal)

    monkeypatch.setattr(Runner, "run", run_beside_a_rival)
    shardwise.add_levels(src / first, 2)
    assert refusals
    assert_holds(src / "a/1", halved(values))
