"""What is on the screen, against the values that zarr-python and xarray stored."""

import re

import numpy as np
import pytest
import xarray as xr
import zarr
from playwright.sync_api import expect

from tests.service.running import Running

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Consolidated metadata")]
CELLS = np.arange(24, dtype="u1").reshape(4, 6) * 10


def in_cells(array, cells):
    """Fills a large plane with a few even cells."""
    height, width = np.array(array.shape) // cells.shape
    for (row, column), value in np.ndenumerate(cells):
        array[row * height : (row + 1) * height, column * width : (column + 1) * width] = value


def stretched(values, low, high):
    return np.clip(np.rint((values - low) / (high - low) * 255), 0, 255)


def multiscales(axes, scales):
    steps = [[{"type": "scale", "scale": scale}] for scale in scales]
    datasets = [{"path": str(n), "coordinateTransformations": it} for n, it in enumerate(steps)]
    return [{"axes": axes, "datasets": datasets}]


def test_a_large_image_is_shown_whole_and_zoomed_through_its_levels(viewer):
    cells, axes = CELLS[:, :4], [{"name": name, "type": "space"} for name in "yx"]
    ome = {"version": "0.5", "multiscales": multiscales(axes, [[1, 1], [4, 4], [20, 20]])}
    group = zarr.create_group(viewer.place.folder, attributes={"ome": ome})
    for level, side in enumerate([12000, 3000, 600]):
        array = group.create_array(str(level), shape=(side, side), dtype="u1", chunks=(1000, 1000))
        in_cells(array, cells + level)

    viewer.open("0")
    viewer.shows("[::16,::16]")
    assert (viewer.gray((4, 4)) == cells).all()

    viewer.open()
    viewer.shows("level 2 [:,:]")
    assert (viewer.gray((4, 4)) == cells + 2).all()
    expect(viewer.point((12000, 12000), 4500, 7500)).to_contain_text(f": {cells[1, 2]}")
    for _ in range(5):
        viewer.page.mouse.wheel(0, -300)
    viewer.shows(re.compile(r"level 0 \[4\d+:4\d+,7\d+:7\d+\]"))
    assert (viewer.gray((4, 4)) == cells[1, 2]).all()
    first = int(re.search(r",(\d+):", viewer["caption"].text_content())[1])
    viewer["picture"].press("ArrowRight")
    viewer.shows(re.compile(rf"level 0 \[4\d+:4\d+,(?!{first})7\d+:7\d+\]"))
    viewer.page.get_by_role("button", name="Show all").click()
    viewer.shows("level 2 [:,:]")


def test_a_world_map_is_whole_and_has_north_at_the_top(viewer):
    values = np.zeros((721, 1440), "u1")
    values[:720] = np.kron(CELLS, np.ones((180, 240), "u1"))
    places = {"lat": np.linspace(-90, 90, 721), "lon": np.arange(1440) / 4}
    xr.Dataset({"t": (("lat", "lon"), values)}, places).to_zarr(viewer.place.folder)
    viewer.open("t")
    viewer.shows(re.compile(r"\[:(:2)?,:(:2)?\]"))
    assert (viewer.gray((4, 8))[:, [0, -1]] == CELLS[::-1, [0, -1]]).all()


def test_the_range_follows_until_it_is_set(viewer):
    cube = np.stack([250 + CELLS / 8, 273 + CELLS / 8]).astype("f4")
    viewer.place.array(cube, dimension_names=["month", "y", "x"], attributes={"units": "K"})
    viewer.open(query="?colors=gray")
    viewer.shows("[0,:,:]")
    expect(viewer["units"]).to_have_text("K")
    expect(viewer["high"]).to_have_value("278.75")
    assert abs(viewer.gray((4, 6)) - stretched(cube[0], 250, 278.75)).max() <= 1
    viewer.slide("month", 1)
    viewer.shows("[1,:,:]")
    assert abs(viewer.gray((4, 6)) - stretched(cube[1], 273, 301.75)).max() <= 1
    expect(viewer.point((4, 6), 2, 1)).to_have_text("y [2], x [1]: 289.25 K")
    viewer["high"].fill("350")
    viewer["high"].press("Enter")
    viewer.slide("month", 0)
    viewer.shows("[0,:,:]")
    assert abs(viewer.gray((4, 6)) - stretched(cube[0], 273, 350)).max() <= 1
    expect(viewer["clipped"]).to_have_text("Clipped: 79% below the range")
    viewer["low"].fill("400")
    viewer["low"].press("Tab")
    expect(viewer["range-hint"]).to_be_visible()
    viewer.page.keyboard.type("500\n")
    assert not viewer.gray((4, 6)).any()


def test_even_planes_differ_and_small_numbers_keep_their_exponent(viewer):
    cube = np.array([270, 293, 250], "f4")[:, None, None] * np.full((4, 6), 1e-9, "f4")
    viewer.place.array(cube, dimension_names="tyx")
    viewer.open(query="?colors=gray")
    shades = []
    for t in range(3):
        viewer.slide("t", t)
        viewer.shows(f"[{t},:,:]")
        shades.append(viewer.gray((4, 6))[0, 0])
    assert shades[2] + 50 < shades[0] < shades[1] - 50
    expect(viewer["high"]).to_have_value("2.97e-7")


def test_a_mask_is_not_black(viewer):
    viewer.place.array(mask := CELLS % 3, attributes={"plate": "P0123"})
    viewer.open()
    viewer.shows("[:,:]")
    assert abs(viewer.gray((4, 6)) - stretched(mask, 0, 2)).max() <= 1


@pytest.mark.parametrize(
    ("stored", "layout", "told"),
    [
        (np.uint16(0), {"zarr_format": 2, "attributes": {"_ARRAY_DIMENSIONS": ["y", "x"]}}, "0"),
        (np.float32(1e20), {"fill_value": 1e20}, "no data"),
        (np.int8(-120), {"attributes": {"_Unsigned": "true", "scale_factor": 0.5}}, "68"),
    ],
)
def test_what_a_value_stands_for(viewer, stored, layout, told):
    viewer.place.array(np.full((4, 6), stored), **layout)
    viewer.open()
    viewer.shows("[:,:]")
    expect(viewer.point((4, 6), 1, 1)).to_have_text(re.compile(f": {told}$"))


def test_long_axes_have_coordinates_and_only_maps_are_flipped(viewer):
    places = {"lat": np.arange(21600) / 256, "y": np.arange(4) * 0.3}
    planes = {"map": (("lat", "x"), np.zeros((21600, 6), "u1")), "cells": (("y", "x"), CELLS)}
    xr.Dataset(planes, places).to_zarr(viewer.place.folder)
    viewer.open("map")
    expect(viewer["flip"]).to_be_checked()
    viewer.open("cells")
    viewer.shows("[:,:]")
    assert (viewer.gray((4, 6)) == CELLS).all()
    expect(viewer.point((4, 6), 0, 0)).to_have_text("y 0.0, x [0]: 0")


def test_the_value_under_a_still_pointer_follows_a_zoom(viewer):
    viewer.place.array(np.kron(CELLS, np.ones((100, 100), "u1")))
    viewer.open()
    viewer.shows("[:,:]")
    expect(viewer.point((4, 6), 0, 0)).to_have_text(re.compile(": 0$"))
    viewer["picture"].press("+")
    expect(viewer["pointer"]).to_have_text(re.compile(": 70$"))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_plane_of_one_high_value_is_white(viewer, dtype):
    viewer.place.array(np.full((4, 6), 255, dtype))
    viewer.open()
    viewer.shows("[:,:]")
    assert (viewer.gray((4, 6)) == 255).all()


@pytest.mark.parametrize(
    ("zarr_format", "encoding"),
    [
        (3, {}),
        (3, {"_FillValue": 1e20}),
        (2, {"_FillValue": 1e20}),
        (2, {"_FillValue": -999, "dtype": "i2", "scale_factor": 0.25, "add_offset": 200.0}),
    ],
)
def test_gaps_scales_and_dates(viewer, zarr_format, encoding):
    cube = np.stack([250 + CELLS / 8] * 2).astype("f4")
    cube[:, 1, 2] = np.nan
    cube = np.rint(cube)
    times = np.array(["2020-01-31", "2020-02-29"], "M8[ns]")
    data = xr.Dataset({"t": (("time", "row", "column"), cube, {"units": "K"})}, {"time": times})
    data.to_zarr(viewer.place.folder, zarr_format=zarr_format, encoding={"t": encoding})
    viewer.open("t", query="?colors=gray")
    viewer.slide("time", 1)
    viewer.shows("[1,:,:]")
    expect(viewer.page.locator("output")).to_have_text("2020-02-29")
    seen, is_gap = viewer.seen((4, 6)), np.isnan(cube[1])
    assert ((np.ptp(seen, axis=-1) > 0) == is_gap).all()  # no gray, so no value's color
    assert abs(seen[..., 0] - stretched(cube[1], 250, 279))[~is_gap].max() <= 1
    expect(viewer.point((4, 6), 1, 2)).to_have_text("row [1], column [2]: no data")
    expect(viewer.point((4, 6), 3, 5)).to_have_text("row [3], column [5]: 279 K")


def test_the_address_holds_the_view(viewer):
    group = zarr.create_group(viewer.place.folder)
    cube = np.kron(np.stack([CELLS, CELLS + 1, CELLS + 2]), np.ones((50, 50), "u2"))
    group.create_array("cube", data=cube, dimension_names=["t", "y", "x"])
    group.create_array("other", data=CELLS)
    viewer.open("cube")
    viewer.shows("[0,:,:]")
    viewer.slide("t", 2)
    viewer["colors"].select_option("blue-red")
    viewer.page.get_by_role("button", name="Zoom in").click()
    viewer.shows(re.compile(r"\[2,\d+:\d+,\d+:\d+\]"))
    caption, before = viewer["caption"].text_content(), viewer.seen((20, 20))

    viewer.page.get_by_role("link", name="other").click()
    viewer.shows("[:,:]")
    for come_again in viewer.page.go_back, viewer.page.reload:
        come_again()
        viewer.shows(caption)
        expect(viewer.page.get_by_role("slider")).to_have_value("2")
        assert (viewer.seen((20, 20)) == before).all()
    names = viewer.copied()
    assert (names["values"] == eval(f"cube{caption}")).all()


def test_axes_and_channels_of_ome_zarr_v2(viewer):
    axes = [{"name": "c", "type": "channel"}, *({"name": it, "type": "space"} for it in "zyx")]
    channels = [
        {"label": "DAPI", "window": {"start": 0, "end": 255}},
        {"label": "GFP", "window": {"start": 0, "end": 510}},
    ]
    attributes = {"multiscales": multiscales(axes, [[1] * 4]), "omero": {"channels": channels}}
    group = zarr.create_group(viewer.place.folder, zarr_format=2, attributes=attributes)
    group.create_array("0", data=np.broadcast_to(CELLS.astype("u2"), (2, 3, 4, 6)).copy())
    for path in "", "0":
        viewer.open(path)
        viewer["overlay"].uncheck()
        viewer.shows("[0,1,:,:]")
        expect(viewer["layout"]).to_contain_text("c, z, y, x")
        assert (viewer.gray((4, 6)) == CELLS).all()
        viewer.slide("c", 1)
        viewer.shows("[1,1,:,:]")
        expect(viewer.page.locator("output").first).to_have_text("GFP")
        assert (viewer.gray((4, 6)) == CELLS // 2).all()


def test_only_colors_are_shown_as_colors(viewer):
    values = np.random.default_rng(0).integers(0, 256, (5, 6, 4), "u1")
    values[..., 3] = 255
    group = zarr.create_group(viewer.place.folder)
    group.create_array("photo", data=values)
    group.create_array("cube", data=values, dimension_names=["time", "y", "x"])
    viewer.open("photo")
    viewer.shows("[:,:,:]")
    assert (viewer.seen((5, 6)) == values[..., :3]).all()
    viewer["rgb"].uncheck()
    viewer.slide("axis 0", 2)
    viewer.shows("[2,:,:]")
    assert (viewer.gray((6, 4)) == values[2]).all()
    viewer.open("cube")
    viewer.slide("time", 3)
    viewer.shows("[3,:,:]")
    assert (viewer.gray((6, 4)) == values[3]).all()
    viewer["columns"].select_option("time")
    viewer.shows("[:,:,0]")
    assert (viewer.gray((6, 5)) == values[..., 0].T).all()


def test_a_cube_chunked_along_time_shows_a_window(viewer):
    layout = {"shape": (8760, 721, 1440), "chunks": (8760, 10, 10), "fill_value": 200}
    zarr.create_array(viewer.place.folder, dtype="u1", dimension_names="tyx", **layout)
    viewer.open()
    viewer.shows(re.compile(r"\[0,\d+:\d+,\d+:\d+\]"))
    expect(viewer["note"]).to_contain_text("Only a window")
    expect(viewer["problem"]).to_be_hidden()
    assert (viewer.gray((4, 4)) == 200).all()


def test_a_slow_or_failing_store(viewer):
    place, held = viewer.place, []
    place.array(np.stack([CELLS, CELLS + 1, CELLS + 2]), chunks=(1, 4, 6), dimension_names="tyx")
    viewer.open(mount="s3")
    viewer.shows("[0,:,:]")
    viewer.page.route(re.compile("select=1"), lambda route: held.append(route))
    viewer.slide("t", 1)
    expect(viewer["busy"]).to_be_visible()
    expect(viewer["caption"]).to_have_text("[1,:,:]")
    expect(viewer["slice"]).to_have_value(re.compile(r"select=1,:,:$"))
    expect(viewer["picture"]).to_have_css("opacity", "0.3")
    held[0].continue_()
    viewer.shows("[1,:,:]")
    assert (viewer.gray((4, 6)) == CELLS + 1).all()

    place.upstream.inject(403, key=f"{place.prefix}/c/2/*", times=None)
    viewer.slide("t", 2)
    expect(viewer["problem"]).to_contain_text("[2,:,:] could not be loaded")
    assert (np.ptp(viewer.seen((4, 6)), axis=-1) > 40).all()  # red stripes, and no value's gray
    viewer.slide("t", 0)
    expect(viewer["problem"]).to_be_hidden()


def test_auto_fits_what_is_in_sight(viewer):
    viewer.place.array(np.add.outer(np.arange(400.0) * 400, np.arange(400)))
    viewer.open(query="?colors=gray&view=200,200,40")
    viewer.shows(re.compile(r"\[19\d:20\d,19\d:20\d\]"))
    viewer["high"].fill("1e6")
    viewer["high"].press("Enter")
    viewer["fit-range"].click()
    in_sight = viewer.copied()["values"]
    assert [float(viewer[it].input_value()) for it in ("low", "high")] == [
        in_sight.min(),
        in_sight.max(),
    ]
    assert np.ptp(viewer.gray((4, 4))) > 150


def test_the_bar_has_ticks_where_their_colours_are(viewer):
    viewer.place.array(250 + CELLS / 8)
    viewer.open()
    viewer.shows("[:,:]")
    ticks, bar = viewer["ticks"].locator("span"), viewer["bar"].bounding_box()
    expect(ticks).to_have_text(["250", "260", "270"])
    box = ticks.nth(1).bounding_box()
    assert box["x"] + box["width"] / 2 == pytest.approx(
        bar["x"] + bar["width"] * 10 / 28.75, abs=1.5
    )


@pytest.mark.parametrize(("count", "side"), [(2, 200), (8, 50), (8, 200)])
def test_a_damaged_shard_is_marked_and_the_rest_is_drawn(viewer, count, side):
    cells = np.arange(count**2, dtype="u1").reshape(count, count) + 100
    values = np.kron(cells, np.ones((side, side), "u1"))
    viewer.place.array(values, chunks=(side // 2, side // 2), shards=(side, side))
    (viewer.place.folder / "c/1/0").write_bytes(b"damaged" * 100)
    viewer.open()
    viewer.shows(re.compile(r"\[:.*"))
    seen, is_sound = viewer.seen(cells.shape), cells != cells[1, 0]
    assert (seen[is_sound] == cells[is_sound][:, None]).all() and np.ptp(seen[1, 0]) > 40
    blamed = re.match(
        r"\[(\d+):(\d+).*,(\d+):(\d+).*\] could not", viewer["problem"].text_content()
    )
    top, bottom, left, right = map(int, blamed.groups())
    assert side <= top < bottom <= 2 * side and 0 <= left < right <= side
    expect(viewer["problem"]).to_contain_text("c/1/0")


def test_a_climate_data_set_opens_on_its_first_picture(page, tmp_path):
    flat = ("lat", "lon"), CELLS
    data = {"lat_bnds": (("lat", "ends"), np.zeros((4, 2))), "tas": flat, "crs": ((), 0)}
    xr.Dataset(data, {"lat": range(4), "lon": range(6), "area": flat}).to_zarr(tmp_path)
    with Running(f"d={tmp_path}") as service:
        page.goto(service.url)
        expect(page.locator("#title")).to_have_text("d/tas")
