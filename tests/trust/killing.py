"""Kills real processes at random moments while they create, replace, delete, grow and shrink.

python -m tests.trust.killing FIRST_SEED STOP_SEED

The seed picks the operation, the place (the disk or MinIO) and the moment. zarr-python judges what
is left, from a copy of the objects.
"""

import concurrent.futures
import contextlib
import multiprocessing
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import dask.array
import numpy as np
import zarr

import shardwise
from shardwise.conversion.survey import LEDGER
from tests.support.s3_servers import BUCKET, S3Server, minio_binary

OLD = np.arange(1, 1 + 24 * 64 * 64, dtype="i4").reshape(24, 64, 64)
NEW = -OLD[:20].astype("f4")
MORE = OLD[:11] + OLD.size
LAYOUT = {"chunks": (2, 32, 32), "shards": (10, 32, 64)}


class Place:
    """A folder on disk, or with a `server` a prefix in its bucket."""

    def __init__(self, folder, server=None):
        self.folder, self._server = Path(folder), server
        self.url = f"s3://{BUCKET}/{self.folder.name}/a" if server else f"{folder}/root/a"
        self.options = {"storage_options": server.options if server else None}

    def open(self):
        return shardwise.open_array(self.url, "r+", **self.options)

    def create(self, data, **arguments):
        shardwise.create_array(self.url, data=data, **LAYOUT, **self.options, **arguments)

    def convert(self, **arguments):
        source = self.folder / "source"
        shardwise.convert(source, self.url, shard="4,64,64", **self.options, **arguments)

    def copy(self):
        if not self._server:
            return Path(self.url)
        client, copy = self._server.client(), Path(tempfile.mkdtemp(dir=self.folder))
        prefix = f"{self.folder.name}/a/"
        for entry in client.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", []):
            (path := copy / entry["Key"].removeprefix(prefix)).parent.mkdir(0o777, True, True)
            path.write_bytes(client.get_object(Bucket=BUCKET, Key=entry["Key"])["Body"].read())
        return copy

    def values(self):
        """Of the array, or of a pyramid's first level. None if nothing opens."""
        if not ((copy := self.copy()) / "zarr.json").exists():
            return None
        if isinstance(node := zarr.open(copy, mode="r"), zarr.Array):
            return node[...]
        assert all(level[...].all() for _, level in node.arrays()), "a level has values missing"
        return node["0"][...]


def stream(place):
    with place.open().appender() as frames:
        for number in range(len(MORE)):
            frames.append(MORE[number : number + 1])
            if number % 4 == 3:
                frames.flush()


def from_dask(place):
    lazy = dask.array.from_array(NEW, chunks=(10, 64, 64))
    with dask.config.set(pool=concurrent.futures.ThreadPoolExecutor(2)):  # its own is the parent's
        shardwise.from_dask(lazy, place.url, overwrite=True, **LAYOUT, **place.options)


def delete(place):
    del shardwise.open_group(place.url[:-2], "r+", **place.options)["a"]


GROWN = np.concatenate([OLD, MORE])
OPERATIONS = {
    # The values before, the call, and all values that may be found afterwards.
    "create": (None, lambda it: it.create(NEW), [None, NEW]),
    "convert": (None, Place.convert, [None, NEW]),
    "levels": (None, lambda it: it.convert(levels=3), [None, NEW]),
    "replace": (OLD, lambda it: it.create(NEW, overwrite=True), [OLD, NEW]),
    "from_dask": (OLD, from_dask, [OLD, NEW]),
    "convert over": (OLD, lambda it: it.convert(overwrite=True), [OLD, NEW]),
    "delete": (OLD, delete, [OLD, None]),
    "append": (OLD, lambda it: it.open().append(MORE), [OLD, GROWN]),
    "appender": (OLD, stream, [GROWN[:length] for length in range(len(OLD), len(GROWN) + 1)]),
    "shrink": (OLD, lambda it: it.open().resize((5, 64, 64)), [OLD, OLD[:5]]),
}


def run_in_child(call, place, seconds=None):
    """Kills it after so many seconds. Returns how long it ran, and whether it was killed."""
    context = multiprocessing.get_context("fork")
    begun = context.Event()
    child = context.Process(target=lambda: (begun.set(), call(place)))
    child.start()
    begun.wait()
    began = time.monotonic()
    child.join(seconds)
    child.kill()
    child.join()
    assert child.exitcode <= 0, "the call failed by itself"
    return time.monotonic() - began, child.exitcode < 0


def prepare(stack, before, server):
    place = Place(stack.enter_context(tempfile.TemporaryDirectory()), server)
    source = {"chunks": (2, 32, 32), "dimension_names": ["z", "y", "x"]}
    zarr.create_array(place.folder / "source", data=NEW, **source)
    shardwise.create_group(place.url[:-2], **place.options)
    if before is not None:
        place.create(before)
    return place


def is_one_of(values, allowed):
    return any(np.array_equal(values, one) for one in allowed)


def carry_on(name, place, allowed):
    """The next ordinary calls. Returns what the kill had left."""
    found = place.values()
    state = "nothing opened" if found is None else "an array opened"
    if found is None and not is_one_of(None, allowed):
        try:
            shardwise.open(place.url, **place.options)
        except FileNotFoundError as error:
            assert "to finish it" in str(error)
        else:
            raise AssertionError("it opened, but not for zarr-python")
        state, found = "a replacement was finished", place.open()[...]
    assert is_one_of(found, allowed), f"{name} left {found}"
    if name in ("convert", "levels") or (name == "convert over" and found[0, 0, 0] > 0):
        way = {"overwrite": True} if name == "convert over" else {"resume": True}
        place.convert(**way, levels=3 if name == "levels" else None)
        found = NEW
    elif found is None:
        place.create(found := NEW)
    if name != "levels":
        place.open().resize((50, 64, 64))
        found = np.concatenate([found, np.zeros((50 - len(found), 64, 64))])
    assert np.array_equal(place.values(), found), "values showed that nobody had stored there"
    # Where the disk has no files without a name, a killed writer leaves its temporary one.
    left = [it for it in place.copy().rglob(".*") if it.is_dir() or it.suffix == ".json"]
    left = [it for it in left if it.name != LEDGER]
    assert not left, f"{left} is still there"
    return state


def kill_once(seed, server=None):
    """Returns the operation, and what its kill left."""
    dice, name = random.Random(seed), [*OPERATIONS][seed % len(OPERATIONS)]
    before, call, allowed = OPERATIONS[name]
    with contextlib.ExitStack() as stack:
        seconds, _ = run_in_child(call, prepare(stack, before, server))
        while True:
            place = prepare(stack, before, server)
            if run_in_child(call, place, seconds := seconds * dice.uniform(0.1, 1))[1]:
                time.sleep(0.1 * bool(server))  # for the requests that it had sent
                return name, carry_on(name, place, allowed)


def main(first, stop):
    assert minio_binary(), "it needs MinIO: put it on PATH, or set SHARDWISE_TEST_MINIO"
    seen, violations = Counter(), []
    with contextlib.ExitStack() as stack:
        server = S3Server(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        server.start()
        stack.callback(server.stop)
        # Most of the time goes on waiting for a dead writer's claim.
        pool = stack.enter_context(concurrent.futures.ProcessPoolExecutor(6))
        remote = {seed: seed // len(OPERATIONS) % 2 for seed in range(int(first), int(stop))}
        runs = {s: pool.submit(kill_once, s, server if remote[s] else None) for s in remote}
        for seed, run in runs.items():
            try:
                seen["MinIO" if remote[seed] else "disk", *run.result()] += 1
            except Exception:
                traceback.print_exc()
                violations.append(seed)
    for key, count in sorted(seen.items()):
        print(count, *key, sep="\t")
    print(f"seeds with a violation: {violations or 'none'}")
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
