"""Viewers draw a 404 as empty, so neither damage nor a failing store may ever give one."""

import json
import shutil
import struct

import google_crc32c
import pytest
import zarr

from tests.service.running import Running, s3_environment, until
from tests.support.objects import error
from tests.support.server import ACCESS_KEY, SECRET_KEY


def first_entry(offset, length):
    def damage(shard):
        index = struct.pack("<QQ", offset, length) + shard[-244:-4]
        return shard[:-260] + index + struct.pack("<I", google_crc32c.value(index))

    return damage


DAMAGE = {
    "empty": lambda shard: b"",
    "cut": lambda shard: shard[:-7],
    "zeroed": lambda shard: bytes(len(shard)),
    "all absent, with a bad checksum": lambda shard: b"\xff" * len(shard),
    "outside": first_entry(10_000, 4),
    "in the index": first_entry(70, 4),
    "half absent": first_entry(2**64 - 1, 4),
    "endless": first_entry(0, 2**63),
    "too short": first_entry(0, 3),
    "too long": first_entry(0, 5),
    "of no length": first_entry(0, 0),
}


def test_damaged_shards(place, mount):
    place.array()
    shard = (place.folder / "c/0/0").read_bytes()
    for name, damage in DAMAGE.items():
        place.put("c/0/0", shard)
        assert place.get("flat", mount, "c/0/0").status == 200  # so a good index is remembered
        place.put("c/0/0", damage(shard))
        for got in (place.get("flat", mount, "c/0/0"), place.get("slice", mount)):
            assert got.status == 502, name
            assert f": {mount}/{place.name}/c/0/0: damaged shard" in got.json()["error"]
            assert got.headers["Cache-Control"] == "no-store"
        assert place.get("raw", mount, "c/0/0").body == damage(shard)


def test_a_chunk_that_fails_its_checksum(place, mount):
    place.array(compressors=zarr.codecs.Crc32cCodec())
    place.put("c/0/0", b"\xee" + (place.folder / "c/0/0").read_bytes()[1:])
    assert place.get("slice", mount, "?select=0,0").status == 502
    assert place.get("slice", mount, "?select=7,7&format=json").json() == 64
    with pytest.raises(ValueError, match="checksum"):  # /flat hands the checksum on
        zarr.open_array(place.service.url + place.path("flat", mount), mode="r")[0, 0]


def test_damaged_metadata(place, mount):
    place.array()
    good = json.loads((place.folder / "zarr.json").read_text())
    changes = [{"shape": "8"}, {"codecs": ["pickle"]}, {"new": {"must_understand": True}}]
    for text in ["", "{", "[]", "{}", *(json.dumps(good | change) for change in changes)]:
        place.put("zarr.json", text.encode())
        for route, key in [("flat", "zarr.json"), ("flat", "c/1/1"), ("slice", "")]:
            assert place.get(route, mount, key).status == 502, (text, route, key)


def test_a_failing_store(server, tmp_path):
    zarr.create_array(tmp_path / "a", shape=(8,), dtype="u1", chunks=(2,), shards=(4,))[:] = 1
    server.load(tmp_path / "a", "data")
    web = server.http()[0].replace("//", "//user:hunter2@") + "?signature=hunter3"
    mounts = f"s3={server.s3()[0]}", f"web={web}", tmp_path / "a"
    paths = ["/raw/%s/c/0", "/flat/%s/c/0", "/slice/%s"]
    with Running(*mounts, "--timeout=1", env=s3_environment(server.address)) as service:
        told = ""
        for refusal in (400, 401, error(403, "SignatureDoesNotMatch", SECRET_KEY)):
            server.clear_faults()
            server.inject(refusal, key="data/c/0", times=None)
            for got in [service.get(path % mount) for path in paths for mount in ("s3", "web")]:
                assert got.status == 502
                told += got.body.decode()
        for fault in (500, 503, "reset", "short", 60.0):
            server.clear_faults()
            server.inject(fault, key="data/c/0", times=None)
            connections = []
            for path in [path % mount for path in paths for mount in ("s3", "web")]:
                connections.append(service.connect())
                connections[-1].request("GET", path)
            for connection in connections:
                assert connection.getresponse().status in (502, 504), fault
                connection.close()
        shutil.rmtree(tmp_path / "a")
        assert [service.get(path % "a").status for path in paths] == [502] * 3
        until(lambda: "the folder is gone" in str(service.log()))
        assert not [word for word in (ACCESS_KEY, "127.0.0.1", "bucket") if word in told]
        for secret in (SECRET_KEY, "hunter2", "hunter3"):
            assert secret not in told + str(service.log()) + service.errors()
