"""Finding an array, and all that is no picture."""

import io
import json
import urllib.request

import numpy as np
import pytest
import zarr
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)> #%?é\"'"
GROUP = json.dumps({"zarr_format": 3, "node_type": "group"})


def test_a_row_of_numbers_is_plotted(viewer):
    values = viewer.place.array(np.linspace(0, 10, 1001), attributes={"units": "m"})
    viewer.open()
    viewer.shows("[:]")
    expect(viewer["list"].locator("td").nth(50)).to_have_text("0.5 m")
    y, x = np.nonzero((viewer.screen() == (0x2F, 0x7D, 0xD1)).all(axis=-1))
    assert np.ptp(x) > 300 and np.ptp(y) > 150 and np.corrcoef(x, y)[0, 1] < -0.99
    assert (viewer.copied()["values"] == values).all()


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize(
    ("values", "texts"),
    [
        (np.array(2.5), ["2.5"]),
        (np.array([2**63 - 1, -3]), ["9223372036854775807", "-3"]),
        (np.array(["one", MARKUP], np.dtypes.StringDType()), ["one", MARKUP]),
        (np.array([["ab", "c"], ["d", "e"]]), ["ab", "c"]),
        (np.array(["2020-02-29", "NaT"], "M8[s]"), ["2020-02-29", "no data"]),
        (np.array([1 + 2j, 3j], "c8"), ["(1+2j)", "3j"]),
    ],
    ids=lambda it: str(getattr(it, "dtype", "")),
)
def test_values_of_every_kind_are_listed(viewer, values, texts):
    viewer.place.array(values)
    viewer.open()
    expect(viewer.page.locator("#value, #list td")).to_have_text(texts)
    in_sight = values[0] if values.ndim == 2 else values
    np.testing.assert_array_equal(viewer.copied()["values"], in_sight)
    with urllib.request.urlopen(viewer["slice"].input_value()) as answer:
        body = answer.read()
    linked = json.loads(body) if values.dtype.kind == "T" else np.load(io.BytesIO(body))
    np.testing.assert_array_equal(linked, in_sight)


def test_names_and_attributes_stay_as_they_are(viewer):
    attributes = {MARKUP: MARKUP, "odd": float("nan"), "time": 1700000000123456789}
    group = zarr.create_group(viewer.place.folder)
    values = np.arange(3)
    group.create_array(MARKUP, data=values, dimension_names=[MARKUP], attributes=attributes)
    viewer.open()
    viewer["view"].get_by_role("link", name=MARKUP).click()
    expect(viewer["title"]).to_have_text(f"disk/{viewer.place.name}/{MARKUP}")
    viewer.shows("[:]")
    assert repr(json.loads(viewer["json"].text_content())) == repr(attributes)
    assert viewer.page.locator("img").count() == 0
    assert (viewer.copied()["values"] == values).all()


def test_a_missing_or_unreadable_array_is_named_and_hides_no_other(viewer):
    group = zarr.create_group(viewer.place.folder)
    for name in "bad", "good":
        group.create_array(name, data=np.array(7))
    file = viewer.place.folder / "bad/zarr.json"
    file.write_text(file.read_text().replace("zstd", "homemade"))
    for name, told in ("absent", "no array, group or folder"), ("bad", "homemade"):
        viewer.open(name)
        expect(viewer["problem"]).to_contain_text(told)
        expect(viewer["node"]).to_be_hidden()
        viewer.page.get_by_role("link", name="good").click()
        expect(viewer["value"]).to_have_text("7")


def test_a_large_group_folds_and_is_in_natural_order(viewer):
    names = [f"well{n}" for n in range(1200)]
    for name in "", *names:
        (viewer.place.folder / name).mkdir(exist_ok=True)
        (viewer.place.folder / name / "zarr.json").write_text(GROUP)
    zarr.create_array(viewer.place.folder / "well1100/0", data=np.eye(4, dtype="u1"))
    viewer.open("well1100/0")
    wells = viewer["tree"].locator("a:text-matches('^well')")
    assert wells.all_text_contents() == names
    for part in viewer["picture"], viewer["layout"], viewer.page.locator("[aria-current]"):
        expect(part).to_be_in_viewport()
    viewer.page.get_by_role("button", name=f"Members of {viewer.place.name}").click()
    expect(wells.first).to_be_hidden()


def test_on_a_phone(viewer):
    group = zarr.create_group(viewer.place.folder)
    for name, value in ("one", 10), ("two", 20):
        group.create_array(name, data=np.full((3, 4, 6), value, "u1"))
    viewer.page.set_viewport_size({"width": 375, "height": 667})
    viewer.open("one")
    viewer["browse"].click()
    viewer.page.get_by_role("link", name="two").click()
    expect(viewer["python"]).to_contain_text("/two")
    viewer.shows("[0,:,:]")
    assert (viewer.gray((4, 6)) == 20).all()
    expect(viewer.page.get_by_role("slider")).to_be_in_viewport(ratio=1)
    assert viewer.page.locator("main").evaluate("main => main.scrollWidth <= main.clientWidth")
