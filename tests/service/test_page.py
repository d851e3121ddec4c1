"""The page, in headless Chromium."""

import numpy as np
import pytest
import zarr
from playwright.sync_api import expect, sync_playwright

from tests.service.conftest import tool
from tests.service.running import Running

MARKUP = "<img src=x onerror=alert(1)> #%é"
PIXELS = """async picture => {
    await picture.decode();
    const [width, height] = [picture.naturalWidth, picture.naturalHeight];
    const canvas = new OffscreenCanvas(width, height).getContext("2d");
    canvas.drawImage(picture, 0, 0);
    return [...canvas.getImageData(0, 0, width, height).data].filter((_, at) => at % 4 == 0);
}"""


@pytest.fixture
def page():
    # Chromium would look for its maker's hosts; no name but ours resolves.
    flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    chromium = tool("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser.new_page(viewport={"width": 1200, "height": 720})
        browser.close()


def test_browsing(tmp_path, page):
    z, y, x = np.ogrid[:8, :96, :96]
    values = np.rint(127.5 + 127.5 * np.cos(np.hypot(y - 48, x - 48) / 3 + z)).astype("u1")
    values[:, 0, :2] = 0, 255  # so that stretching the contrast changes nothing
    group = zarr.create_group(tmp_path / "d")
    layout = {"chunks": (1, 32, 32), "shards": (4, 96, 96), "dimension_names": "zyx"}
    group.create_array("0", data=values, attributes={"unit": "nm"}, **layout)
    attributes = {MARKUP: MARKUP, "odd": float("nan")}
    group.create_array(
        f"more/{MARKUP}", data=x[0, 0], dimension_names=[MARKUP], attributes=attributes
    )
    asked, errors = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.set_default_timeout(30_000)
    expect.set_options(timeout=30_000)
    with Running(f"rings={tmp_path}/d", "--cors=*", env={"SHARDWISE_TOKEN": "sesame"}) as service:
        page.goto(service.url)
        page.fill("#token", "wrong")
        page.click("button")
        expect(page.get_by_role("alert")).to_have_text("That token was refused.")
        page.fill("#token", "sesame")
        page.click("button")
        expect(page.locator("#caption")).to_have_text("[3,:,:]")
        expect(page.locator("#layout")).to_contain_text(
            " \N{MULTIPLICATION SIGN} ".join(["4", "96", "96"])
        )
        expect(page.locator("#flat")).to_have_value(f"{service.url}/flat/rings/0")
        page.get_by_role("slider").fill("6")
        expect(page.locator("#caption")).to_have_text("[6,:,:]")
        assert page.locator("#picture").evaluate(PIXELS) == values[6].ravel().tolist()
        page.screenshot(path=tmp_path / "page.png")

        page.get_by_role("link", name="more").click()
        page.get_by_role("link", name=MARKUP).click()
        expect(page.locator("#title")).to_have_text(f"rings/more/{MARKUP}")
        expect(page.locator("#caption")).to_have_text("[None,:]")
        assert page.locator("img").count() == 1
        assert all(url.removeprefix("blob:").startswith(service.url) for url in asked)
        assert not errors

        # From another origin, with the browser's own preflight.
        with Running(tmp_path) as other:
            page.goto(f"{other.url}/healthz")
            read = """async url => {
                const headers = { Range: "bytes=-260", Authorization: "Bearer sesame" };
                const response = await fetch(url, { headers });
                return [response.status, response.headers.get("Content-Range")];
            }"""
            size = (tmp_path / "d/0/c/0/0/0").stat().st_size
            index = page.evaluate(read, f"{service.url}/raw/rings/0/c/0/0/0")
            assert index == [206, f"bytes {size - 260}-{size - 1}/{size}"]
            assert page.evaluate(read, f"{service.url}/raw/rings/0/c/9/0/0") == [404, None]
