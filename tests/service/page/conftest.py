"""The page in headless Chromium."""

import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.service.conftest import tool

PATIENCE = 30_000  # ms


class Viewer:
    def __init__(self, page, place):
        self.page, self.place = page, place

    def __getitem__(self, name):
        return self.page.locator(f"#{name}")

    def open(self, rest="", mount="disk", query=""):
        path = f"{mount}/{self.place.name}/{rest}".removesuffix("/")
        self.page.goto(f"{self.place.service.url}/#{path}{query}")
        expect(self["title"]).to_have_text(path)
        expect(self["opening"]).to_be_hidden()

    def shows(self, caption):
        expect(self["caption"]).to_have_text(caption)
        expect(self["busy"]).to_be_hidden()

    def slide(self, axis, index):
        self.page.get_by_role("slider", name=axis, exact=True).fill(str(index))

    def places(self, shape, rows, columns):
        """Where on the screen the middles of those values are, when the whole plane is in sight."""
        box = self["picture"].bounding_box()
        scale = min(box["height"] / shape[0], box["width"] / shape[1])
        return (
            box["y"] + box["height"] / 2 + (np.asarray(rows) + 0.5 - shape[0] / 2) * scale,
            box["x"] + box["width"] / 2 + (np.asarray(columns) + 0.5 - shape[1] / 2) * scale,
        )

    def screen(self):
        return np.asarray(Image.open(io.BytesIO(self.page.screenshot())).convert("RGB"))

    def seen(self, shape):
        """The colors on the screen of a plane that has this many even cells."""
        self.page.locator(".zoom").evaluate("buttons => buttons.hidden = true")
        y, x = self.places(shape, *map(range, shape))
        colors = self.screen()[np.ix_(y.astype(int), x.astype(int))].astype(int)
        self.page.locator(".zoom").evaluate("buttons => buttons.hidden = false")
        return colors

    def gray(self, shape):
        colors = self.seen(shape)
        assert (colors == colors[..., :1]).all()
        return colors[..., 0]

    def point(self, shape, row, column):
        y, x = self.places(shape, row, column)
        self.page.mouse.move(float(x), float(y))
        return self["pointer"]

    def copied(self):
        """What the Python on the page defines."""
        exec(self["python"].text_content(), names := {})
        return names


@pytest.fixture(scope="module")
def browser():
    # Chromium would look for its maker's hosts; no name but ours resolves.
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    chromium = tool("chromium")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(viewport={"width": 1200, "height": 800}), []
    page.set_default_timeout(PATIENCE)
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda message: "Security Policy" in message.text and faults.append(message))
    yield page
    page.close()
    assert not faults


@pytest.fixture
def viewer(page, place):
    return Viewer(page, place)
