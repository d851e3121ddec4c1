"""OME-Zarr images and plates, on the screen."""

import re

import numpy as np
import pytest
import zarr
from playwright.sync_api import expect

from tests.service.page.test_pictures import CELLS, multiscales, stretched

pytestmark = pytest.mark.slow

SPACE = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
AXES = [{"name": "c", "type": "channel"}, *SPACE]
PLANES = np.stack([CELLS, CELLS[::-1], CELLS[:, ::-1]]).astype("u2")
CHANNELS = [
    {"label": "DAPI", "color": "0000FF", "window": {"start": 0, "end": 255}},
    {"label": "GFP", "color": "00FF00", "window": {"start": 0, "end": 510}},
    {"label": "<b>RFP", "color": "FF8000", "window": {"start": 0, "end": 255}, "active": False},
]


def group_at(folder, zarr_format=3, **fields):
    attributes = {"ome": {"version": "0.5"} | fields} if zarr_format == 3 else fields
    return zarr.create_group(folder, zarr_format=zarr_format, attributes=attributes)


def image_at(folder, levels, scales, axes=AXES, zarr_format=3, **fields):
    group = group_at(folder, zarr_format, multiscales=multiscales(axes, scales), **fields)
    for name, values in enumerate(levels):
        group.create_array(str(name), data=np.ascontiguousarray(values))


def three_channels(folder, zarr_format=3, planes=PLANES):
    omero = {"channels": CHANNELS}
    image_at(folder, [planes[:, None]], [[1, 1, 5, 5]], AXES, zarr_format, omero=omero)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_channels_are_overlaid_in_their_colours(viewer, zarr_format):
    def shows(red, green, blue):
        viewer.shows("[:,0,:,:]")
        expected = np.stack(np.broadcast_arrays(red, green, blue, CELLS)[:3], -1).clip(0, 255)
        assert abs(viewer.seen((4, 6)) - expected).max() <= 1

    three_channels(viewer.place.folder, zarr_format)
    viewer.open()
    shows(0, PLANES[1] / 2, PLANES[0])
    expect(viewer.point((4, 6), 1, 2)).to_have_text("y [1], x [2]: DAPI 80, GFP 140")
    viewer.page.get_by_label("<b>RFP").check()
    viewer.page.get_by_label("DAPI").uncheck()
    viewer["high1"].fill("100")
    viewer["high1"].press("Enter")
    shows(PLANES[2], stretched(PLANES[1], 0, 100) + PLANES[2] / 2, 0)
    expect(viewer["clipped1"]).to_have_text("Clipped: 54% above the range")
    viewer["color2"].fill("#ff00ff")
    viewer.page.reload()
    shows(PLANES[2], stretched(PLANES[1], 0, 100), PLANES[2])
    assert (viewer.copied()["values"] == PLANES).all()


def test_one_channel_has_its_name_window_and_colour(viewer):
    omero = {"channels": CHANNELS[1:2]}
    image_at(viewer.place.folder, [PLANES[:1, None]], [[1] * 4], omero=omero)
    viewer.open()
    viewer.shows("[0,0,:,:]")
    expect(viewer["layers"]).to_contain_text("GFP")
    assert (viewer.seen((4, 6)) == CELLS[..., None] // 2 * [0, 1, 0]).all()


@pytest.mark.parametrize("shrunk", [1, 2])
def test_labels_lie_on_top(viewer, shrunk):
    folder, cells = viewer.place.folder, np.array([[0, 7, 0], [2**40, 0, 7]])
    full = np.kron(cells, np.ones((2, 2), int))
    image_at(folder, [np.full((1, 1, 4, 6), 100, "u1")], [[1, 1, 5, 5]])
    group_at(folder / "labels", labels=["cells", "lost"])
    colors = {"image-label": {"colors": [{"label-value": 7, "rgba": [255, 0, 0, 255]}]}}
    stored, scale = full[None, ::shrunk, ::shrunk], [1, 5 * shrunk, 5 * shrunk]
    image_at(folder / "labels/cells", [stored], [scale], SPACE, **colors)
    viewer.open()
    viewer.shows("[0,0,:,:]")
    seen = viewer.seen((4, 6))
    assert (seen[full == 0] == 100).all() and abs(seen[full == 7] - [177, 50, 50]).max() <= 1
    assert len(np.unique(seen.reshape(-1, 3), axis=0)) == 3
    expect(viewer.point((4, 6), 3, 1)).to_have_text(f"y [3], x [1]: 100, cells {2**40}")
    expect(viewer["layers"]).to_contain_text("The labels lost are not shown")
    viewer.page.get_by_label("cells", exact=True).uncheck()
    assert (viewer.gray((4, 6)) == 100).all()


def test_labels_of_a_part_lie_where_they_belong(viewer):
    folder = viewer.place.folder
    image_at(folder, [np.full((2, 4, 6), 100, "u1")], [[1, 5, 5]], SPACE)
    group_at(folder / "labels", labels=["part"])
    (placed,) = multiscales(SPACE, [[1, 5, 5]])
    moved = {"type": "translation", "translation": [1, 10, 15]}
    placed["datasets"][0]["coordinateTransformations"].append(moved)
    group_at(folder / "labels/part", multiscales=[placed]).create_array(
        "0", data=np.ones((1, 1, 2))
    )
    viewer.open()
    viewer.shows("[1,:,:]")
    assert np.argwhere((viewer.seen((4, 6)) != 100).any(-1)).tolist() == [[2, 3], [2, 4]]
    viewer.slide("z", 0)
    viewer.shows("[0,:,:]")
    assert (viewer.gray((4, 6)) == 100).all()


def test_the_scale_bar_is_as_long_as_it_says(viewer):
    image_at(viewer.place.folder, [np.ones((1, 400, 600), "u1")], [[3, 0.1, 0.25]], SPACE)
    viewer.open()
    _, (left, right) = viewer.places((400, 600), 0, [0, 1])
    for zoom in 1, 2, 4:
        length = float(re.fullmatch("(.*) µm", viewer["scale"].text_content())[1])
        pixels = length / 0.25 * (right - left) * zoom
        assert viewer["scale"].bounding_box()["width"] == pytest.approx(pixels, abs=1)
        viewer["picture"].press("+")


def test_a_level_that_joins_planes_says_so(viewer):
    cube = np.arange(8, dtype="u1")[:, None, None] * np.full((2000, 2000), 30, "u1")
    levels = [cube, cube[::4, ::4, ::4]]
    image_at(viewer.place.folder, levels, [[1, 1, 1], [4, 4, 4]], SPACE)
    viewer.open()
    viewer.slide("z", 6)
    viewer.shows("level 1 [1,:,:]")
    expect(viewer["note"]).to_contain_text("joins z [4] to [7]. Zoom in to see z [6] alone")
    for _ in range(2):
        viewer["picture"].press("+")
    viewer.shows(re.compile(r"level 0 \[6,"))
    expect(viewer["note"]).to_be_empty()
    assert (viewer.gray((4, 4)) == 180).all()


def test_a_plate_is_a_grid_of_wells_that_open(viewer):
    folder, wells = viewer.place.folder, {"A/2": 50, "B/1": 200, "B/3": None}
    rows, columns = ([{"name": name} for name in names] for names in ("AB", "123"))
    listed = [{"path": path} for path in wells]
    group_at(folder, plate={"name": "<i>screen", "rows": rows, "columns": columns, "wells": listed})
    for path, value in [*wells.items()][:2]:
        group_at(folder / path, well={"images": [{"path": "0"}, {"path": "1"}]})
        for field in range(2):
            three_channels(
                folder / path / str(field), planes=np.full_like(PLANES, value + 20 * field)
            )
    viewer.open()
    expect(viewer["view"]).to_contain_text("<i>screen: 3 wells")
    expect(viewer["plate"].locator("[aria-busy=true]")).to_have_count(0)
    expect(viewer["plate"].locator(".failed")).to_have_text("B3")
    screen, middles = viewer.screen(), []
    for name, value in ("A2", 50), ("B1", 200):
        box = viewer.page.get_by_role("link", name=f"Well {name}").bounding_box()
        middles.append((int(box["y"] + box["height"] / 2), int(box["x"] + box["width"] / 2)))
        assert screen[middles[-1]].tolist() == [0, value // 2, value]
    assert middles[0][0] < middles[1][0] and middles[0][1] > middles[1][1]
    viewer.page.get_by_role("link", name="Well B1").click()
    viewer.shows("[:,0,:,:]")
    assert (viewer.seen((4, 6)) == [0, 100, 200]).all()
    viewer["fields"].get_by_role("link", name="1").click()
    expect(viewer["python"]).to_contain_text("B/1/1/0")
    viewer.shows("[:,0,:,:]")
    assert (viewer.seen((4, 6)) == [0, 110, 220]).all()
