"""One service for most tests, in front of a folder ("disk") and of the test server ("s3", "web").

`place` is a fresh folder in all three.
"""

import os
import shutil
import sys
import uuid

import numpy as np
import pytest
import zarr

from tests.service.running import Running, s3_environment
from tests.support import tuning
from tests.support.server import Server

ORIGIN = "https://viewer.example"
STEADY = sys.executable, tuning.__file__, "serve"


def need(found, what):
    """CI installs every tool, so there a missing one is a failure."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")
    return found


def tool(name):
    return need(shutil.which(name), name)


class Place:
    def __init__(self, service, upstream, root):
        self.service, self.upstream, self.name = service, upstream, uuid.uuid4().hex
        self.folder, self.prefix = root / self.name, f"data/{self.name}"
        self.folder.mkdir()

    def put(self, key, data):
        (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / "next").write_bytes(data)
        os.replace(self.folder / "next", self.folder / key)
        self.upstream.put(f"{self.prefix}/{key}", data)

    def upload(self):
        for key in [key for key in self.upstream.objects if key.startswith(self.prefix)]:
            del self.upstream.objects[key]
        self.upstream.load(self.folder, self.prefix)

    def array(self, values=None, **layout):
        """By zarr-python. Without arguments, (8,8) uint8 in (2,2) chunks and one shard."""
        if values is None:
            values = np.arange(1, 65, dtype="u1").reshape(8, 8)
            layout = {"chunks": (2, 2), "shards": (8, 8), "compressors": None} | layout
        zarr.create_array(self.folder, data=values, overwrite=True, **layout)
        self.upload()
        return values

    def path(self, route, mount, rest=""):
        return f"/{route}/{mount}/{self.name}/{rest}"

    def get(self, route, mount, rest="", method="GET", **headers):
        return self.service.get(self.path(route, mount, rest), method, **headers)

    def requests(self):
        """For this place's objects, since the last call."""
        return [r for r in self.upstream.take_log() if r.key.startswith(self.prefix)]


@pytest.fixture(scope="session")
def _shared(tmp_path_factory):
    upstream, root = Server(), tmp_path_factory.mktemp("served")
    mounts = f"disk={root}", f"s3={upstream.s3()[0]}", f"web={upstream.http()[0]}"
    upstream.put("data/", b"an index of the folder, by which a web host is ready")
    flags = "--cors", "HTTPS://Viewer.example:443/"
    try:
        with Running(
            *mounts, *flags, command=STEADY, env=s3_environment(upstream.address)
        ) as service:
            yield service, upstream, root
    finally:
        upstream.close()


@pytest.fixture
def place(_shared):
    place = Place(*_shared)
    yield place
    place.upstream.clear_faults()
    place.upstream.latency = 0.0


@pytest.fixture(params=["disk", "s3", "web"])
def mount(request):
    return request.param
