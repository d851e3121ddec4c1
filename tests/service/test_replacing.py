"""An array that is being replaced gives 503. A 404 would read as the fill value."""

import json
import shutil
import uuid

import numpy as np
import pytest
import zarr

import shardwise
from shardwise.nodes.claim import MARKER
from tests.service.running import Running, s3_environment
from tests.support.server import Server

OLD = np.arange(1, 65, dtype="u1").reshape(8, 8)
LAYOUTS = {
    "sharded": ({"shards": (8, 8)}, "c/0/0"),
    "unsharded": ({}, "c/0/0"),
    "v2": ({"zarr_format": 2}, "0.0"),
}


def begin_replacing(place, path):
    place.put(f"{path}{MARKER}", json.dumps({"staged": ".0.shardwise-partial"}).encode())


@pytest.mark.parametrize(("replaced", "was_open"), [("a/", True), ("a/", False), ("", False)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_while_it_is_replaced_and_after(place, mount, layout, replaced, was_open):
    options, key = LAYOUTS[layout]

    def store(values, chunks):
        zarr.create_array(
            place.folder, name="a", data=values, chunks=chunks, compressors=None, **options
        )

    def answers():
        return place.get("flat", mount, f"a/{key}"), place.get("slice", mount, "a?format=raw")

    store(OLD, (2, 4))
    place.upload()
    begin_replacing(place, replaced)
    if was_open:  # while the new one is made, the old one is served
        assert [got.body for got in answers()] == [OLD[:2, :4].tobytes(), OLD.tobytes()]
        assert place.get("flat", mount, "a/zarr.json").status == (404 if layout == "v2" else 200)

    for name in "zarr.json", ".zgroup", ".zarray":
        for folder in replaced, "a":
            (place.folder / folder / name).unlink(missing_ok=True)
    (place.folder / "a" / key).unlink()
    place.upload()
    for _ in range(2):
        assert [got.status for got in answers()] == [503, 503]
    assert place.get("flat", mount, "a/zarr.json").status == 503
    assert place.get("catalog", mount, "a").status == 503

    shutil.rmtree(place.folder)
    store(OLD + 100, (4, 2))  # a chunk and an index have the same sizes as before
    place.upload()
    assert [got.body for got in answers()] == [(OLD + 100)[:4, :2].tobytes(), (OLD + 100).tobytes()]


def test_the_layout_of_a_replaced_array_is_never_used(place, mount):
    for step, chunks in enumerate([(2, 4), (4, 2), (1, 8)]):
        values, layout = OLD + step, {"chunks": chunks, "shards": (8, 8), "compressors": None}
        shardwise.create_array(place.folder, data=values, overwrite=True, **layout)
        place.upload()
        rows, columns = chunks
        assert place.get("flat", mount, "c/1/0").body == values[rows : 2 * rows, :columns].tobytes()
        assert place.get("slice", mount, "?format=raw").body == values.tobytes()


def test_the_chunks_of_a_deleted_array_are_not_merely_absent(place, mount):
    place.array()
    assert place.get("flat", mount, "c/0/0").status == 200
    (place.folder / "zarr.json").unlink()  # as another tool begins, which leaves no marker
    place.upload()
    for key in "c/0/0", "c/0/0", "c/1/1":
        assert place.get("flat", mount, key).status == 503
    assert place.get("flat", mount, "never/c/0/0").status == 404


@pytest.mark.parametrize("size", [0, 8, 1 << 20], ids=["absent", "small", "streamed"])
def test_an_unsharded_chunk_that_comes_late_is_checked_again(place, size):
    def withdraw(_):
        place.upstream.objects.pop(f"{place.prefix}/zarr.json", None)
        return 0.5

    place.array(np.full(size or 8, bool(size), "u1"), chunks=(size or 8,), compressors=None)
    place.upstream.inject(withdraw, key=f"{place.prefix}/c/0")
    assert place.get("flat", "s3", "c/0").status == 503


def test_a_shard_whose_metadata_is_yet_to_come_is_not_sent_as_a_chunk(place, mount):
    zarr.create_group(place.folder).create_array("1", data=OLD, chunks=(2, 2), shards=(8, 8))
    (place.folder / "1/zarr.json").unlink()  # as while levels are added
    place.upload()
    assert place.get("flat", mount, "1/c/0/0").status == 503


@pytest.fixture(scope="module")
def _trusting():
    upstream = Server()
    upstream.put("data/zarr.json", b"{}")
    arguments = f"d={upstream.s3()[0]}", "--max-age=600"
    try:
        with Running(*arguments, env=s3_environment(upstream.address)) as service:
            yield service, upstream
    finally:
        upstream.close()


@pytest.fixture
def trusted(_trusting, tmp_path):
    """Functions to store an array and to ask for one, behind a long `--max-age`."""
    (service, upstream), group = _trusting, uuid.uuid4().hex

    def store(name, values, **layout):
        zarr.create_array(tmp_path / name, data=np.asarray(values), overwrite=True, **layout)
        upstream.load(tmp_path / name, f"data/{group}/{name}")

    return store, lambda route, rest: service.get(f"/{route}/d/{group}/{rest}").json()


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("route", ["slice", "catalog"])
def test_values_are_never_scaled_with_another_packing(trusted, route, zarr_format):
    store, ask = trusted
    query = "decode=cf&format=json" if route == "slice" else "text"
    for scale, select in (2, ":1"), (4, "1:"), (4, ":"):
        layout = {"chunks": (1,), "zarr_format": zarr_format, "compressors": None}
        if select != ":":
            store("a", [8 // scale] * 2, attributes={"scale_factor": scale}, **layout)
        assert {*map(float, ask(route, f"a?select={select}&{query}"))} == {8}


def test_the_viewer_follows_a_replaced_array(trusted):
    store, ask = trusted
    store("a", [1, 2], chunks=(1,))
    assert ask("catalog", "a?select=0&text") == ["1"]
    store("a", [3.5, 4.5], chunks=(1,))
    assert ask("catalog", "a?select=1&text") == ["4.5"]


def test_an_array_and_its_coordinates_that_have_grown_are_seen_together(trusted):
    store, ask = trusted
    store("a", [10, 20], dimension_names=["x"])
    assert ask("slice", "a?format=json") == [10, 20]
    store("a", [10, 20, 30], dimension_names=["x"])
    store("x", [1, 2, 3], dimension_names=["x"])
    assert ask("slice", "a?sel=x=3&format=json") == 30
