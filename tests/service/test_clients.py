"""Four Zarr libraries read through /raw and /flat, in front of a disk and of S3."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import zarr

import shardwise
from tests.service.conftest import need, tool
from tests.service.running import Running, s3_environment
from tests.support.s3_servers import BUCKET

VALUES = np.random.default_rng(0).integers(0, 4096, (5, 20, 30), "u2")
VALUES[:2, :16, :16] = VALUES[4, :8, :8] = 7  # an absent shard, and an absent chunk


@pytest.fixture(scope="module")
def urls(s3_server, tmp_path_factory):
    folder, client = tmp_path_factory.mktemp("image"), s3_server.client()
    layout = {"chunks": (1, 8, 8), "shards": (2, 16, 16), "fill_value": 7}
    zarr.create_group(folder).create_array("0", data=VALUES, **layout)
    for file in filter(Path.is_file, folder.rglob("*")):
        key = f"served/{file.relative_to(folder)}"
        client.put_object(Bucket=BUCKET, Key=key, Body=file.read_bytes())
    env = s3_environment(s3_server.options["endpoint"])
    with Running(f"disk={folder}", f"s3=s3://{BUCKET}/served", env=env) as service:
        yield [f"{service.url}/{r}/{mount}/0" for r in ("raw", "flat") for mount in ("disk", "s3")]


def open_tensorstore(url):
    return tensorstore.open({"driver": "zarr3", "kvstore": f"{url}/"}, read=True).result()


def test_clients_in_python(urls):
    for url in urls:
        for array in (
            zarr.open_array(url, mode="r"),
            open_tensorstore(url),
            shardwise.open_array(url),
        ):
            for part in (..., np.s_[3, 9:12, 17:]):
                np.testing.assert_array_equal(np.asarray(array[part]), VALUES[part], strict=True)


def test_zarrita(urls):
    zarrita = need(os.environ.get("SHARDWISE_TEST_ZARRITA"), "SHARDWISE_TEST_ZARRITA")
    command = [tool("node"), Path(__file__).with_name("read.mjs"), zarrita, *urls]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [*map(json.loads, lines)] == [VALUES.ravel().tolist()] * 4
