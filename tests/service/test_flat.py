import asyncio
import json

import aiohttp
import numpy as np
import pytest
import zarr
from zarr import codecs

from tests.service.running import until

VALUES = np.arange(1, 1 + 5 * 6 * 7, dtype="u2").reshape(5, 6, 7)


def sharding(chunks, *inner, **more):
    return codecs.ShardingCodec(chunk_shape=chunks, codecs=inner or [codecs.BytesCodec()], **more)


LAYOUTS = {
    "dots": {"shards": (4, 4, 4), "chunk_key_encoding": {"name": "default", "separator": "."}},
    "v2 keys": {"shards": (4, 4, 4), "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "unsharded": {},
    "zarr v2": {"zarr_format": 2},
    "index first": {"shards": {"shape": (4, 4, 4), "index_location": "start"}},
    "compressed shard": {"chunks": (4, 4, 4), "serializer": sharding((2, 2, 2))},
    "transposed shard": {
        "chunks": (4, 4, 4),
        "filters": [codecs.TransposeCodec(order=(2, 0, 1))],
        "serializer": sharding((1, 2, 4)),
        "compressors": None,
    },
}


@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`")
@pytest.mark.parametrize("mount", ["disk", "s3"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(place, mount, layout):
    place.array(VALUES, **{"chunks": (2, 2, 2)} | LAYOUTS[layout])
    flat = zarr.open_array(place.service.url + place.path("flat", mount), mode="r")
    assert "sharding" not in json.dumps(flat.metadata.to_dict(), default=str)
    np.testing.assert_array_equal(flat[...], VALUES)


def test_chunks_are_the_stored_bytes(place, mount):
    place.array(VALUES, chunks=(2, 2, 2), shards=(4, 4, 4), compressors=codecs.GzipCodec(level=9))
    got = place.get("flat", mount, "c/0/1/3")
    assert got.status == 200
    assert got.body[:2] == b"\x1f\x8b"
    assert got.body in (place.folder / "c/0/0/1").read_bytes()
    assert place.get("flat", mount, "c/0/1/3", Range="bytes=-4").body == got.body[-4:]
    assert place.get("flat", mount, "c/0/1/3", If_None_Match=got.headers["ETag"]).status == 304
    for key in ("c/3/0/0", "c/0/0", "c/0/0/0/0", "c/00/0/0", "c/0/0/-1", "c", "c/0/0/" + "9" * 30):
        assert place.get("flat", mount, key).status == 404, key


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_consolidated_image_keeps_its_groups_and_attributes(place, mount):
    ome = {"ome": {"version": "0.5", "multiscales": [{"datasets": [{"path": "0"}]}]}}
    group = zarr.create_group(place.folder, attributes=ome)
    for path in ("0", "labels/c/1"):
        group.create_array(path, data=VALUES, chunks=(2, 3, 7), shards=(4, 6, 7))
    zarr.consolidate_metadata(place.folder)
    place.upload()
    flat = zarr.open_group(
        place.service.url + place.path("flat", mount), use_consolidated=True, mode="r"
    )
    assert flat.attrs.asdict() == ome
    for path in ("0", "labels/c/1"):
        assert (flat[path].chunks, flat[path].shards) == ((2, 3, 7), None)
        np.testing.assert_array_equal(flat[path][...], VALUES)


async def test_neighbours_share_the_index_and_are_merged(place):
    place.upstream.latency = 0.02
    values = await asyncio.to_thread(place.array)
    async with aiohttp.ClientSession(place.service.url) as session:

        async def chunk(y, x):
            async with session.get(place.path("flat", "s3", f"c/{y}/{x}")) as response:
                assert (
                    await response.read() == values[2 * y : 2 * y + 2, 2 * x : 2 * x + 2].tobytes()
                )

        await asyncio.gather(*(chunk(y, x) for y in range(4) for x in range(4)))
    asked = [request for request in place.requests() if request.key.endswith("c/0/0")]
    assert len([r for r in asked if r.if_version is None]) == 1  # the index
    assert len(asked) <= 6


def test_changes_show(place, mount):
    place.array()
    assert place.get("flat", mount, "c/0/0").body == bytes([1, 2, 9, 10])
    stored = zarr.open_array(place.folder)
    stored[:2, :2] = 0
    stored.append(np.full((2, 8), 7, "u1"))
    place.upload()
    assert place.get("flat", mount, "c/0/0").status == 404
    assert place.get("flat", mount, "c/4/0").body == bytes([7] * 4)
    place.array(chunks=(1, 4))  # the index has the same size, so only the metadata tells
    assert place.get("flat", mount, "zarr.json").status == 200
    assert place.get("flat", mount, "c/0/0").body == bytes([1, 2, 3, 4])
    place.array(chunks=(4, 1))
    until(lambda: place.get("flat", mount, "c/1/0").body == bytes([33, 41, 49, 57]), 10)


def test_the_search_for_a_keys_array_is_short(place):
    zarr.create_group(place.folder).create_array("1/2/3", data=VALUES, shards=(5, 6, 7))
    place.upload()
    assert place.get("flat", "s3", "1/2/3/c/0/0/0").status == 200
    assert {r.key.removeprefix(place.prefix) for r in place.requests()} == {
        "/1/2/3/zarr.json",
        "/1/2/3/c/0/0/0",
    }
    assert place.get("flat", "s3", "7/" * 50 + "7").status == 400
    assert len({r.key for r in place.requests()}) <= 12 * 5
