import contextlib
import itertools
import json

import distributed
import numpy as np
import pytest
import tensorstore
import xarray
import zarr
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader
from ome_zarr_models import open_ome_zarr

import shardwise
from shardwise.conversion import downsampling
from tests.conversion.helpers import (
    assert_holds,
    by_zarr,
    counting,
    document,
    files,
    image,
    is_equal,
    multiscales,
    v2_array,
    v2_group,
)


def downsampled(values, factors, method="mean"):
    return tensorstore.downsample(tensorstore.array(values), factors, method).read().result()


def noise(shape, dtype="uint16", most=1000):
    return np.random.default_rng(0).integers(0, most, shape).astype(dtype)


def datasets(path):
    return document(path)["attributes"]["ome"]["multiscales"][0]["datasets"]


def assert_pyramid(path, values, steps, method="mean"):
    levels = datasets(path)
    assert len(levels) == len(steps) + 1
    assert_holds(path / levels[0]["path"], values)
    for level, factors in zip(levels[1:], steps):
        assert_holds(path / level["path"], values := downsampled(values, factors, method))


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8"]
)
def test_halving_is_tensorstores_bit_for_bit(dtype, monkeypatch):
    monkeypatch.setattr(downsampling, "AT_ONCE", 200)
    dice, dtype = np.random.default_rng(1), np.dtype(dtype)
    for shape, factors in itertools.product(
        [(5, 7, 9), (4, 6, 8), (1, 2, 1)], [(1, 2, 2), (2, 2, 2), (1, 1, 2)]
    ):
        if dtype.kind in "iu":
            values = dice.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
        else:
            values = (dice.normal(0, 100, shape) * dice.integers(2, size=shape)).astype(dtype)
        few = dice.choice(values.ravel()[:3], shape)
        for old, method in [(values, "mean"), (few, "mode")][: 1 if dtype.kind == "c" else 2]:
            expected = downsampled(old, factors, method)
            new = np.empty_like(expected)
            downsampling.Downsampling(factors, method == "mode").apply(old, new)
            np.testing.assert_array_equal(new, expected)


def test_a_plain_array_becomes_an_image_that_others_take(src, dst):
    values = noise((2, 3, 100, 77))
    zarr.create_array(src, data=values, chunks=(1, 2, 16, 16), attributes={"stain": "DAPI"})
    (src / "notes.txt").write_text("x")
    made = shardwise.convert(src, dst, levels="auto", shard="1,2,32,32", verify=True)
    assert [it.shape[2:] for it in made] == [(100, 77), (50, 39), (25, 20), (13, 10)]
    assert_pyramid(dst, values, [(1, 1, 2, 2)] * 3)
    assert datasets(dst)[2]["coordinateTransformations"] == [
        {"type": "scale", "scale": [1, 1, 4, 4]},
        {"type": "translation", "translation": [0, 0, 1.5, 1.5]},
    ]
    assert document(dst / "0")["attributes"] == {"stain": "DAPI"} and (dst / "notes.txt").exists()
    assert type(open_ome_zarr(zarr.open_group(dst, mode="r"))).__name__ == "Image"
    (node,) = Reader(parse_url(dst))()
    np.testing.assert_array_equal(node.data[1], downsampled(values, (1, 1, 2, 2)))


@pytest.mark.parametrize(
    ("names", "factors"),
    [
        (("z", "y", "x"), (2, 2, 2)),
        (("X", "Y", "Z"), (2, 2, 2)),
        (("time", "lat", "lon"), (1, 2, 2)),
        (("sample", "i", "j"), (1, 2, 2)),
        (("a", "b", "y", "x"), (1, 1, 2, 2)),
        (None, (1, 2, 2)),
    ],
)
def test_names_tell_the_spatial_axes(src, dst, names, factors):
    values = noise((6,) * len(factors))
    zarr.create_array(src, data=values, dimension_names=names)
    shardwise.convert(src, dst, levels=2)
    assert_pyramid(dst, values, [factors])
    open_ome_zarr(zarr.open_group(dst, mode="r"))


def test_a_coarse_z_waits_and_labels_follow_their_image(src, dst):
    attributes = multiscales("zyx", 1)
    (described,) = attributes["multiscales"]
    for axis, unit in zip(described["axes"], ["micrometer", "nanometer", "nanometer"]):
        axis["unit"] = unit
    described["datasets"][0]["coordinateTransformations"] = [
        {"type": "scale", "scale": [1, 250, 250]},
        {"type": "translation", "translation": [7, 10, 20]},
    ]
    v2_group(src, attributes)
    v2_group(src / "labels", {"labels": ["cells"]})
    v2_group(src / "labels/cells", attributes | {"image-label": {"version": "0.4"}})
    values = v2_array(src / "0", noise((9, 64, 64)), (4, 8, 8))
    cells = v2_array(src / "labels/cells/0", noise((9, 64, 64), "uint32", 3) * 100, (9, 64, 64))
    shardwise.convert(src, dst, levels="AUTO ")
    steps = [(1, 2, 2), (1, 2, 2), (2, 2, 2)]
    assert_pyramid(dst, values, steps)
    assert_pyramid(dst / "labels/cells", cells, steps, "mode")
    assert datasets(dst)[3]["coordinateTransformations"] == [
        {"type": "scale", "scale": [2, 2000, 2000]},
        {"type": "translation", "translation": [7.5, 885, 895]},
    ]
    assert open_ome_zarr(zarr.open_group(dst, mode="r")).labels.attributes.ome.labels == ["cells"]


def test_a_plain_segmentation_invents_no_label(src, dst):
    values = v2_array(src, noise((30, 30), most=4) * 7, (8, 8))
    shardwise.convert(src, dst, levels=3, labels=True)
    assert_pyramid(dst, values, [(2, 2)] * 2, "mode")


@pytest.mark.parametrize("write_v2", [False, True])
def test_only_missing_levels_are_added(src, dst, write_v2):
    _, half = image(src, "yx", [(40, 40), (20, 20)], (8, 8))
    (src / ".zattrs").write_text(json.dumps(multiscales("yx", 3)))  # one was never written
    made = shardwise.convert(src, dst, levels=4, write_v2=write_v2, verify=True)
    assert [it.path for it in made] == ["0", "1", "2", "3"]
    assert_holds(dst / "1", half)
    assert_holds(dst / "3", downsampled(downsampled(half, (2, 2)), (2, 2)))
    open_ome_zarr(zarr.open_group(dst, mode="r"))


@pytest.mark.parametrize("stored", [True, False])
def test_a_vast_sparse_image_costs_only_what_it_holds(src, dst, stored):
    array = zarr.create_array(src, shape=(10**7, 10**7), chunks=(64, 64), dtype="u1", fill_value=3)
    if stored:
        array[640:704, 1280:1344] = 9
    shardwise.convert(src, dst, levels=4, verify=True)
    expected = np.full((10, 10), 3)
    expected[1:9, 1:9] = 9 if stored else 3
    np.testing.assert_array_equal(zarr.open_array(dst / "3")[79:89, 159:169], expected)
    assert len(files(dst)) == 5 + 4 * stored


@pytest.mark.usefixtures("steady")
def test_the_source_is_read_once_and_a_cluster_gives_the_same(src, dst, server, tmp_path):
    values = v2_array(src, noise((64, 64)), (8, 8))
    server.load(src, "data")
    shardwise.convert(server.http()[0], dst, levels="auto", shard="16,16")
    chunks = [it.key for it in server.take_log() if it.method == "GET" and it.key[-1].isdigit()]
    assert len(chunks) == len(set(chunks)) == 64
    assert_pyramid(dst, values, [(2, 2)] * 3)
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "processes": False}
    with distributed.LocalCluster(n_workers=2, protocol="tcp", **loopback) as cluster:
        address = cluster.scheduler_address
        shardwise.convert(src, tmp_path / "by", levels="auto", shard="16,16", scheduler=address)
    assert files(tmp_path / "by") == files(dst)


@pytest.mark.parametrize("share", [0.2, 0.8, 0.95])
def test_resuming_gives_the_same_files(src, dst, tmp_path, share):
    v2_array(src, noise((64, 64)), (4, 4))
    options = {"levels": "auto", "shard": "8,8"}
    shardwise.convert(src, tmp_path / "whole", **options)
    with pytest.raises(ZeroDivisionError):
        shardwise.convert(src, dst, progress=lambda done: 1 / (done < share), **options)
    with pytest.raises(ValueError, match="levels was auto, not 2"):
        shardwise.convert(src, dst, resume=True, shard="8,8", levels=2)
    for _ in "finishing", "comparing":
        shardwise.convert(src, dst, resume=True, **options)
        assert files(dst) == files(tmp_path / "whole")


def test_no_level_is_made_from_a_damaged_one(src, dst):
    values = v2_array(src, noise((32, 32)), (8, 8))
    sound = (src / "1.1").read_bytes()
    (src / "1.1").write_bytes(sound[:20])
    with pytest.raises(shardwise.CorruptDataError, match=r"1\.1"):
        shardwise.convert(src, dst, levels=3, shard="8,8")
    assert not (dst / "1").exists() and not (dst / "zarr.json").exists()
    (src / "1.1").write_bytes(sound)
    shardwise.convert(src, dst, levels=3, shard="8,8", resume=True)
    assert_pyramid(dst, values, [(2, 2)] * 2)


def test_levels_of_a_source_that_changed_before_resuming_are_made_again(src, dst):
    values = v2_array(src, noise((32, 32)), (4, 4))
    options = {"levels": 4, "shard": "8,8"}
    with pytest.raises(ZeroDivisionError):
        shardwise.convert(src, dst, progress=lambda done: 1 / (done < 0.99), **options)
    zarr.open_array(src)[:4, :4] = values[:4, :4] = 5000
    with contextlib.suppress(shardwise.CorruptDataError):
        shardwise.convert(src, dst, resume=True, **options)
    shardwise.convert(src, dst, resume=True, **options)
    assert_pyramid(dst, values, [(2, 2)] * 3)


@pytest.mark.parametrize(
    ("values", "names", "options", "cause"),
    [
        (counting((8,)), None, {}, "2 to 5 axes"),
        (counting((8, 8, 3)), None, {}, "looks like colors"),
        (counting((8, 8, 3)), ("y", "x", "c"), {}, "needs time, then one channel"),
        (counting((8, 8, 9)), ("lat", "lon", "month"), {}, "needs time, then one channel"),
        (counting((8, 8), "M8[s]"), None, {}, "cannot be averaged"),
        (counting((8, 8)), None, {"levels": 0}, "count from 1"),
        (counting((8, 8)), None, {"levels": True}, "count from 1"),
        (counting((8, 8)), None, {"levels": None, "labels": True}, "needs levels"),
    ],
)
def test_refusals(src, dst, values, names, options, cause):
    zarr.create_array(src, data=values, dimension_names=names)
    with pytest.raises(ValueError, match=cause):
        shardwise.convert(src, dst, **{"levels": "auto"} | options)
    assert not dst.exists()


def test_a_group_without_an_image_and_more_levels_than_pixels(src, dst, caplog):
    v2_group(src)
    values = v2_array(src / "a", counting((4, 3)), (4, 3))
    with pytest.raises(ValueError, match="holds no OME-Zarr image"):
        shardwise.convert(src, dst, levels=2)
    assert len(shardwise.convert(src / "a", dst, levels=9)) == 3 and "gets no more" in caplog.text
    assert by_zarr(dst / "2") == downsampled(downsampled(values, (2, 2)), (2, 2))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_mask_is_not_averaged_in(src, dst, zarr_format):
    heat = np.full((4, 4), 280.0)
    heat[0, 1] = np.nan
    packed = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 270, "_FillValue": -9999}
    data = xarray.Dataset({"t": (("lat", "lon"), heat)})
    data.to_zarr(src, zarr_format=zarr_format, encoding={"t": packed})
    shardwise.convert(src / "t", dst, levels=2)
    for level, expected in ("0", heat), ("1", [[np.nan, 280], [280, 280]]):
        read = xarray.open_zarr(dst, drop_variables=str(1 - int(level)), consolidated=False)
        np.testing.assert_array_equal(read[level], expected)


@pytest.mark.parametrize("given", ["", "labels/cells", "labels/cells/0"])
def test_labels_are_known_by_their_place(src, dst, given):
    image(src, "yx", [(8, 8)], (2, 2))
    v2_group(src / "labels", {"labels": ["cells", "old/cells"]})
    v2_group(src / "labels/old")
    for name in "cells", "old/cells":
        v2_group(src / "labels" / name, multiscales("yx", 1))
        values = v2_array(src / "labels" / name / "0", noise((8, 8), most=2) * 100, (2, 2))
    shardwise.convert(src / given, dst, levels="auto")
    assert_pyramid(dst if given else dst / "labels/old/cells", values, [(2, 2)] * 2, "mode")


def pyramid_of(path, shapes, scales, **attributes):
    fields = multiscales("yx", len(shapes))
    for level, scale in zip(fields["multiscales"][0]["datasets"], scales):
        level["coordinateTransformations"][0]["scale"] = [scale, scale]
    v2_group(path, fields | attributes)
    return [v2_array(path / str(n), noise(it, most=3) * 50, (8, 8)) for n, it in enumerate(shapes)]


@pytest.mark.parametrize(
    ("sides", "scales"),
    [((50, 13), (1, 4)), ((49, 24, 8), (1, 2, 6)), ((48, 32), (1, 1.5)), ((60, 2), (1, 30))],
)
def test_labels_take_the_steps_of_their_image(src, dst, sides, scales):
    pyramid_of(src, [(side, side) for side in sides], scales)
    v2_group(src / "labels", {"labels": ["cells"]})
    (cells,) = pyramid_of(src / "labels/cells", [(sides[0],) * 2], scales)
    shardwise.convert(src, dst, levels=len(sides) + 1, verify=True, max_memory="1MiB")
    for number, side in enumerate([*sides[1:], -(-sides[-1] // 2)], 1):
        step = scales[number] / scales[number - 1] if number < len(scales) else 2
        if step in (2, 3, 4):
            cells = downsampled(cells, (int(step),) * 2, "mode")[:side, :side]
        else:
            middles = ((np.arange(side) + 0.5) * step).astype(int)
            cells = cells[np.ix_(middles, middles)]
        assert_holds(dst / f"labels/cells/{number}", cells)
    steps = [it["coordinateTransformations"][0] for it in datasets(dst)]
    assert [it["coordinateTransformations"][0] for it in datasets(dst / "labels/cells")] == steps
    assert is_equal(dst, src)


@pytest.mark.parametrize("labels", [False, True])
def test_later_levels_are_made_like_the_first(src, dst, tmp_path, labels):
    if labels:
        (values,) = pyramid_of(src, [(8, 8)], [1])
    else:
        values = v2_array(src, noise((4, 8, 8)), (4, 4, 4))
    shardwise.convert(src, tmp_path / "first", levels=2, labels=labels)
    shardwise.convert(tmp_path / "first", dst, levels=3)
    assert_pyramid(dst, values, [(1, 2, 2)[labels:]] * 2, "mode" if labels else "mean")


def test_chunks_whose_sources_pass_the_budget_are_made_in_parts(src, dst):
    values = noise((65, 66, 67))
    zarr.create_array(src, data=values, chunks=(32, 32, 32), dimension_names=[*"zyx"])
    (_, level) = shardwise.convert(src, dst, levels=2, max_memory="1MiB", shard="none")
    assert level.memory < 512 << 10
    assert_pyramid(dst, values, [(2, 2, 2)])
