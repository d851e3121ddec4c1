"""OME-Zarr 0.4 to 0.5, with ome-zarr-models as the judge."""

import json

import pytest
import zarr
from ome_zarr_models import v05

import shardwise
from tests.conversion.helpers import (
    assert_holds,
    counting,
    document,
    files,
    image,
    multiscales,
    v2_array,
    v2_group,
)

WINDOW = {"min": 0, "max": 255, "start": 0, "end": 255}


def labelled_image(path):
    image(path, "czyx", [(1, 8, 11, 9)], (1, 2, 3, 5))
    v2_group(path / "labels", {"labels": ["cells"]})
    label = {"version": "0.4", "colors": [{"label-value": 1, "rgba": [1, 2, 3, 4]}]}
    cells = path / "labels" / "cells"
    return image(cells, "czyx", [(1, 8, 11, 9)], (1, 2, 3, 5), **{"image-label": label})[0]


def test_labels(src, dst):
    values = labelled_image(src)
    shardwise.convert(src, dst)
    assert document(dst / "labels")["attributes"] == {
        "ome": {"version": "0.5", "labels": ["cells"]}
    }
    label = v05.ImageLabel.from_zarr(zarr.open_group(dst / "labels" / "cells"))
    assert label.ome_attributes.image_label.colors[0].rgba == (1, 2, 3, 4)
    assert zarr.open_array(dst / "labels/cells/0").shards == (1, 8, 12, 10)
    assert_holds(dst / "labels/cells/0", values)


def test_small_levels_are_sharded_too(src, dst):
    levels = image(src, "yx", [(n, n) for n in (120, 60, 30, 15)], (30, 30))
    made = shardwise.convert(src, dst, chunk="16,16", shard="64,64")
    assert [(a.chunks, a.shards) for a in made] == [((16, 16), (n, n)) for n in (64, 64, 32, 16)]
    for number, values in enumerate(levels):
        assert_holds(dst / str(number), values)


def test_omero_and_dimension_names(src, dst):
    omero = {"channels": [{"color": color, "window": WINDOW} for color in ("FF0000", "00FF00")]}
    image(src, "cyx", [(2, 64, 64), (2, 32, 32)], (1, 64, 64), omero=omero, mine=1)
    shardwise.convert(src, dst)
    attributes = document(dst)["attributes"]
    assert (attributes.keys(), attributes["ome"]["omero"]) == ({"ome", "mine"}, omero)
    assert [document(dst / level)["dimension_names"] for level in "01"] == [[*"cyx"]] * 2
    v05.Image.from_zarr(zarr.open_group(dst))


def test_a_plate_even_without_row_groups_or_indexes(src, dst, caplog):
    wells = [{"path": "A/1", "rowIndex": 0, "columnIndex": 0}, {"path": "A/2"}]
    lines = {"rows": [{"name": "A"}], "columns": [{"name": "1"}, {"name": "2"}]}
    v2_group(src, {"plate": {"version": "0.4", "wells": wells} | lines})
    for well in ("A/1", "A/2"):
        v2_group(src / well, {"well": {"version": "0.4", "images": [{"path": "0"}]}})
        image(src / well / "0", "cyx", [(1, 8, 8)], (1, 8, 8))
    shardwise.convert(src, dst)
    for path in ("", "A/1", "A/2", "A/1/0", "A/2/0"):
        assert document(dst / path)["attributes"]["ome"]["version"] == "0.5"
    plate = v05.HCS.from_zarr(zarr.open_group(dst)).ome_attributes.plate
    assert plate.wells[1].columnIndex == 1 and "no columnIndex" in caplog.text


@pytest.mark.parametrize(
    "axes", [{}, {"axes": ["z", "y", "x"]}, {"axes": [{"name": n} for n in "zyx"]}]
)
def test_older_and_sloppy_images_become_valid(src, dst, caplog, axes):
    old = {"version": "0.3", "datasets": [{"path": "./0"}, {"path": 1}]} | axes
    omero = {"channels": [{"color": "#FF0000", "window": {"start": 1, "end": 9}}]}
    image(src, "zyx", [(2, 8, 8), (2, 4, 4)], (1, 4, 4), multiscales=[old], omero=omero)
    shardwise.convert(src, dst)
    (new,) = v05.Image.from_zarr(zarr.open_group(dst)).ome_attributes.multiscales
    assert new.datasets[1].coordinateTransformations[0].scale == [1, 2, 2]
    assert "has no scale" in caplog.text


def test_what_only_looks_like_ome_is_left_alone(src, dst):
    attributes = {"plate": "P7", "well": {"depth": 3}, "labels": ["cat"], "series": ["a"]}
    v2_group(src, attributes)
    shardwise.convert(src, dst)
    assert document(dst)["attributes"] == attributes


@pytest.mark.parametrize("junk", [None, 3, "x", [], [None], {}, [{}], [[1]], {"path": {}}])
def test_no_field_of_the_wrong_type_stops_it(src, tmp_path, junk):
    (values,) = image(src, "yx", [(2, 2)], (2, 2))
    for number, field in enumerate(["axes", "datasets", "version", "coordinateTransformations"]):
        attributes = multiscales("yx", 1) | {"omero": {"channels": junk}, "plate": {"wells": junk}}
        attributes["multiscales"][0]["datasets"][0][field] = junk
        attributes["multiscales"][0][field] = junk
        (src / ".zattrs").write_text(json.dumps(attributes))
        shardwise.convert(src, tmp_path / str(number))
        assert (shardwise.open_array(tmp_path / f"{number}/0")[...] == values).all()


def test_a_web_host_is_walked_through_the_metadata(src, dst, server, tmp_path):
    labelled_image(src)
    (src / "0" / "0.1.1.1").unlink()
    server.load(src, "data")
    shardwise.convert(src, tmp_path / "listed")
    shardwise.convert(server.http()[0], dst, verify=True)
    assert files(dst) == files(tmp_path / "listed")


@pytest.mark.filterwarnings("ignore")
def test_a_plain_group_on_a_web_host_needs_consolidated_metadata(src, dst, server):
    v2_group(src)
    v2_group(src / "inner")
    values = v2_array(src / "inner" / "a", counting((4,)), (2,))
    server.load(src, "data")
    with pytest.raises(shardwise.StoreError, match="cannot be listed"):
        shardwise.convert(server.http()[0], dst)
    zarr.consolidate_metadata(src)
    server.load(src, "data")
    shardwise.convert(server.http()[0], dst)
    assert (zarr.open_consolidated(dst)["inner/a"][...] == values).all()


def test_members_that_a_web_host_hides_are_named(src, dst, server):
    image(src, "yx", [(2, 2)], (2, 2))
    v2_group(src / "tables", {"tables": ["rois"]})
    v2_group(src / "tables" / "rois")
    server.load(src, "data")
    with pytest.raises(shardwise.MetadataError, match="tables/rois: cannot be listed"):
        shardwise.convert(server.http()[0], dst)


@pytest.mark.parametrize("sign", ["root", "element", "transformation", "version"])
def test_spatialdata_keeps_its_attributes(src, dst, sign):
    own = {"spatialdata_attrs": {"version": "0.1"}}
    attributes = multiscales("yx", 1) | (own if sign == "element" else {})
    attributes["multiscales"][0] |= {
        "transformation": {"coordinateTransformations": [{"type": "identity", "output": {}}]},
        "version": {"version": "0.4-dev-spatialdata"},
    }.get(sign, {})
    v2_group(src, own if sign == "root" else {})
    v2_group(src / "labels", {"labels": ["cells"]})
    image(src / "labels/cells", "yx", [(2, 2)], (2, 2), **attributes)
    shardwise.convert(src, dst)
    assert document(dst / "labels")["attributes"] == {"labels": ["cells"]}
    assert document(dst / "labels/cells")["attributes"] == attributes


def test_a_pyramid_of_data_sets_is_no_image(src, dst):
    attributes = {"multiscales": [{"datasets": [{"path": "0"}], "type": "reduce"}], "omero": 1}
    v2_group(src, attributes)
    v2_group(src / "0", {"omero": {"id": 3}})
    shardwise.convert(src, dst)
    assert document(dst)["attributes"] == attributes
    assert document(dst / "0")["attributes"] == {"omero": {"id": 3}}


def test_an_image_of_version_0_6_gets_no_warning(src, dst, caplog):
    systems = [{"name": "physical", "axes": [{"name": "y"}, {"name": "x"}]}]
    images = [{"coordinateSystems": systems, "datasets": [{"path": "s0"}]}]
    group = zarr.create_group(src, attributes={"ome": {"version": "0.6", "multiscales": images}})
    group.create_array("s0", data=counting((2, 2)), dimension_names="yx")
    shardwise.convert(src, dst)
    assert not caplog.text and document(dst / "s0")["dimension_names"] == ["y", "x"]
