"""The token, shared links and other origins, as a browser meets them."""

import re
import sys

import numpy as np
import pytest
import zarr
from playwright.sync_api import expect

from tests.service import team
from tests.service.page.conftest import Viewer
from tests.service.running import Running, until

pytestmark = pytest.mark.slow

VALUES = np.arange(8 * 4 * 6, dtype="u1").reshape(8, 4, 6)


@pytest.fixture
def guarded(tmp_path):
    group = zarr.create_group(tmp_path / "d")
    for name in "0", "private":
        group.create_array(name, data=VALUES, chunks=(1, 4, 6), shards=(4, 4, 6))
    with Running(f"rings={tmp_path}/d", "--cors=*", env={"SHARDWISE_TOKEN": "sesame"}) as service:
        yield service


def test_a_token_opens_the_page_and_a_link_shares_one_view(browser, page, guarded):
    viewer, asked = Viewer(page, None), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(guarded.url)
    viewer["token"].fill("wrong")
    viewer["token"].press("Enter")
    expect(viewer["problem"]).to_have_text("That token was refused.")
    viewer["token"].fill(" sesame ")
    viewer["token"].press("Enter")
    expect(viewer["title"]).to_have_text("rings/0")
    viewer.slide("axis 0", 6)
    viewer.shows("[6,:,:]")
    assert (viewer.copied()["values"] == VALUES[6]).all()
    viewer["share"].click()
    expect(viewer["link"]).to_be_visible()
    link = viewer["link"].input_value()
    assert "sesame" not in link + viewer["python"].text_content()
    assert all(url.startswith(guarded.url) for url in asked)

    with browser.new_context() as elsewhere:
        guest = Viewer(elsewhere.new_page(), None)
        guest.page.goto(link)
        guest.shows("[6,:,:]")
        assert (guest.gray((4, 6)) == VALUES[6]).all()
        assert (guest.copied()["values"] == VALUES[6]).all()
        expect(guest["tree"].get_by_role("link")).to_have_text(["rings/0"])
        guest.page.goto(link.replace("rings/0", "rings/private"))
        expect(guest["problem"]).to_contain_text("another path")


def test_a_link_opens_coordinates_only_if_that_is_chosen(browser, page, guarded, tmp_path):
    group, viewer = zarr.open_group(tmp_path / "d"), Viewer(page, None)
    group.create_array("t", data=VALUES, dimension_names=["depth", "y", "x"])
    group.create_array("depth", data=np.arange(8) + 100)
    page.goto(f"{guarded.url}/#rings/t")
    viewer["token"].fill("sesame")
    viewer["token"].press("Enter")
    viewer["share"].click()
    for depth, label in (2, "[0]"), (1, "100"):
        viewer["whole"].set_checked(depth == 1)
        expect(viewer["link"]).to_have_value(re.compile(rf"s=\d+\.{depth}\."))
        with browser.new_context() as elsewhere:
            (guest := elsewhere.new_page()).goto(viewer["link"].input_value())
            expect(guest.locator("output")).to_have_text(label)


def test_a_late_answer_does_not_widen_a_link(page, guarded, tmp_path):
    group, viewer, held = zarr.open_group(tmp_path / "d"), Viewer(page, None), []
    group.create_array("t", data=VALUES, dimension_names=["depth", "y", "x"])
    group.create_array("depth", data=np.arange(8))
    page.goto(f"{guarded.url}/#rings/t")
    viewer["token"].fill("sesame")
    viewer["token"].press("Enter")
    viewer["share"].click()
    page.route(re.compile(r"/share/rings\?"), lambda route: held.append(route))
    viewer["whole"].check()
    with page.expect_response(re.compile("/share/rings/t")):
        viewer["whole"].uncheck()
    held[0].fulfill(json={"prefix": "/s/1.1.abc"})
    page.wait_for_timeout(500)
    assert re.search(r"s=\d+\.2\.", viewer["link"].input_value())


def test_from_another_origin_with_the_browsers_own_preflight(tmp_path, page, guarded):
    with Running(tmp_path) as other:
        page.goto(f"{other.url}/healthz")
        read = """async url => {
            const headers = { Range: "bytes=-68", Authorization: "Bearer sesame" };
            const response = await fetch(url, { headers });
            return [response.status, response.headers.get("Content-Range")];
        }"""
        size = (tmp_path / "d/0/c/0/0/0").stat().st_size
        index = page.evaluate(read, f"{guarded.url}/raw/rings/0/c/0/0/0")
        assert index == [206, f"bytes {size - 68}-{size - 1}/{size}"]
        assert page.evaluate(read, f"{guarded.url}/raw/rings/0/c/9/0/0") == [404, None]


def sign_in(viewer, token):
    viewer["token"].fill(token)
    viewer["token"].press("Enter")


@pytest.mark.parametrize("token", ["“sesame”", "сезам", "a\x7fb"])
def test_an_odd_token_is_refused_and_the_form_stays(page, guarded, token):
    viewer = Viewer(page, None)
    page.goto(guarded.url)
    sign_in(viewer, token)
    expect(viewer["problem"]).to_have_text("That token was refused.")
    page.reload()
    sign_in(viewer, "sesame")
    expect(viewer["title"]).to_have_text("rings/0")


def test_the_link_follows_the_view_and_addresses_are_signed_anew(page, guarded):
    viewer = Viewer(page, None)
    page.goto(guarded.url)
    sign_in(viewer, "sesame")
    viewer["share"].click()
    expect(viewer["link"]).to_be_visible()
    viewer.slide("axis 0", 5)
    expect(viewer["link"]).to_have_value(re.compile(r"at=5,0,0.*s=\d+"))
    viewer["unshare"].click()
    expect(viewer["link"]).to_be_hidden()
    before = viewer["raw"].input_value()
    page.wait_for_timeout(1100)
    viewer["copy"].click()
    expect(viewer["raw"]).not_to_have_value(before)
    assert (viewer.copied()["values"] == VALUES[5]).all()


def test_an_expired_link_leads_to_the_form(page, guarded):
    viewer = Viewer(page, None)
    prefix = guarded.get("/share/rings/0?expires=1", Authorization="Bearer sesame").json()["prefix"]
    until(lambda: guarded.get(f"{prefix}/raw/rings/0/zarr.json").status == 403)
    page.goto(f"{guarded.url}/#rings/0?at=3,0,0&s={prefix[3:]}")
    expect(viewer["problem"]).to_contain_text("expired")
    sign_in(viewer, "sesame")
    viewer.shows("[3,:,:]")


def test_each_sees_their_own_mounts_until_their_token_ends(page, tmp_path):
    viewer = Viewer(page, None)
    mounts = viewer["tree"].locator("> li > div > a")
    team.write_config(tmp_path)
    zarr.create_array(tmp_path / "brain/a", data=VALUES, overwrite=True)
    with team.serve(tmp_path) as service:
        page.goto(service.url)
        expect(mounts).to_have_text(["atlas"])
        for name, own in ("climate", "ocean"), ("imaging", "brain"):
            if name == "imaging":
                page.get_by_role("button", name="Sign out").click()
                expect(mounts).to_have_text(["atlas"])
            page.get_by_role("button", name="Sign in").click()
            sign_in(viewer, f"secret of {name}")
            expect(mounts).to_have_text(["atlas", own])
        page.goto(f"{service.url}/#brain/a")
        viewer.shows("[0,:,:]")
        team.write_config(tmp_path, tokens={"other": ["brain"]})
        team.reload(service)
        viewer.slide("axis 0", 2)
        expect(viewer["problem"]).to_have_text("That token was refused.")
        expect(mounts).to_have_count(0)
        sign_in(viewer, "secret of other")
        expect(viewer["title"]).to_have_text("brain/a")


HOST = """
import socket, sys, shardwise
from aiohttp import web

app, listener = web.Application(), socket.create_server(("127.0.0.1", 0))
app.add_subapp("/lab/data", shardwise.service.application({"rings": sys.argv[1]}, token="sesame"))
print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr)
web.run_app(app, sock=listener, print=None)
"""


def test_below_a_prefix_in_another_server(browser, page, tmp_path):
    viewer = Viewer(page, None)
    zarr.create_array(tmp_path, data=VALUES)
    with Running(tmp_path, command=(sys.executable, "-c", HOST), probe="/lab/data/healthz") as host:
        page.goto(f"{host.url}/lab/data")
        sign_in(viewer, "sesame")
        viewer.slide("axis 0", 6)
        viewer["share"].click()
        expect(viewer["link"]).to_be_visible()
        with browser.new_context() as elsewhere:
            guest = Viewer(elsewhere.new_page(), None)
            guest.page.goto(viewer["link"].input_value())
            guest.shows("[6,:,:]")
            assert (guest.gray((4, 6)) == VALUES[6]).all()
            assert (guest.copied()["values"] == VALUES[6]).all()
