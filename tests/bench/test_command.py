import json
import subprocess
import sys

import numpy as np
import pytest
import zarr

from shardwise import ShardwiseError
from shardwise.tools.bench import CONCURRENCIES, measure, plotter

MIB = 1 << 20


@pytest.fixture
def stocked(server, tmp_path):
    """A group whose first array is empty, and whose second has four shards of 1 MiB."""
    group = zarr.create_group(tmp_path / "source")
    group.create_array("a-empty", shape=(10,), dtype="uint8")
    values = np.random.default_rng(0).integers(1, 255, 4 * MIB, "uint8")
    group.create_array("full", data=values, chunks=(1 << 16,), shards=(MIB,), compressors=None)
    server.load(tmp_path / "source", "data")
    return server


def run(*arguments):
    command = [sys.executable, "-m", "shardwise", "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(("kind", "path"), [("s3", "data"), ("gcs", "data"), ("http", "data/full")])
@pytest.mark.usefixtures("steady")
def test_only_reads_and_keeps_to_its_bytes(stocked, kind, path):
    found = measure(*getattr(stocked, kind)(path), 4 * MIB, 120)
    log = stocked.take_log()
    assert {request.method for request in log} <= {"GET", "HEAD"}
    counted = sum(step.bytes for step in [found.latency, *found.by_size, *found.by_concurrency])
    assert MIB < counted <= sum(request.sent for request in log) <= 4 * MIB
    assert found.objects == 4
    for step, width in zip(found.by_concurrency, CONCURRENCIES, strict=True):
        assert (step.concurrency, step.bytes) == (width, 2 * width * step.size)


def test_sees_the_delay_of_the_host(stocked):
    stocked.latency = 0.03
    found = measure(*stocked.http("data/full"), MIB, 3)
    assert found.latency.first_byte(50) >= 0.029
    assert found.conclusions.hedge_after > found.conclusions.latency >= 0.029
    assert len(found.latency.first_bytes) <= 21  # a fifth of the time holds no more


@pytest.mark.usefixtures("steady")
def test_refusals_are_counted_and_not_retried(stocked):
    stocked.inject(503, method="GET", key="*/c/*", times=7)
    latency = measure(*stocked.s3("data/full"), MIB, 120).latency
    assert (latency.failures, len(latency.first_bytes)) == (7, 193)


def test_a_bucket_that_may_not_be_listed(stocked):
    stocked.inject(lambda request: 403 if "list-type" in request.query else None, times=None)
    assert measure(*stocked.s3("data/full"), MIB, 120).objects == 4
    assert any(request.status == 403 for request in stocked.log)


@pytest.mark.parametrize(("key", "words"), [("*", "nothing to read"), ("*/c/*", "no read was")])
def test_gives_up_on_a_silent_host(stocked, key, words):
    stocked.inject(600.0, key=key, times=None)
    with pytest.raises(ShardwiseError, match=words):
        measure(*stocked.s3("data/full"), MIB, 1.5)


def test_says_what_cannot_be_measured(stocked, tmp_path):
    for place, limits, words in [
        (stocked.http("data/a-empty"), (MIB, 60), "no stored chunks"),
        ((str(tmp_path / "source"), None), (MIB, 60), "is local"),
        (stocked.s3(), (1000, 60), "at least 1MiB"),
        (stocked.s3(), (MIB, float("nan")), "above 0"),
    ]:
        with pytest.raises(ShardwiseError, match=words):
            measure(*place, *limits)
    for file in (tmp_path / "plot.txt", tmp_path / "absent" / "plot.png"):
        with pytest.raises(ShardwiseError, match="existing folder"):
            plotter(file)


def test_the_command_prints_and_plots(stocked, tmp_path):
    url, plot = stocked.http("data/full")[0], tmp_path / "link.png"
    done = run(url, "--max-bytes", "2 MiB", "--plot", plot)
    assert done.returncode == 0, done.stderr
    for words in ("p99", "By range size", "By concurrency", "merge ranges"):
        assert words in done.stdout
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_command_prints_json(stocked):
    stocked.latency = 0.02
    done = run(stocked.http("data/full")[0], "--max-bytes", "2MiB", "--seconds", 4, "--json")
    found = json.loads(done.stdout)
    assert found["objects"] == 4 and found["latency"]["first_byte_seconds"]["p50"] >= 0.019
    assert found["by_size"][0]["range_bytes"] == 4096 and found["planner"]["limit"] > 0


def test_a_data_sets_data_is_read_and_not_its_coordinates(server, tmp_path):
    group = zarr.create_group(tmp_path / "source")
    group.create_array("height", data=np.ones(()))
    group.create_array("inner/lat", data=np.ones((64, 64)))
    group.create_array("inner/tas", data=np.ones((64, 64), "f4"), attributes={"coordinates": "lat"})
    server.load(tmp_path / "source", "data")
    measure(*server.s3("data"), MIB, 120)
    assert {it.key for it in server.take_log() if "/c" in it.key} == {"data/inner/tas/c/0/0"}
