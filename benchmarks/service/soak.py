"""Mixed load on the service while its store fails, its shards are replaced and it reloads.

    python -m benchmarks.service.soak [--seconds 600] [--rate 40]

Every answer is checked against arrays that zarr-python wrote. Exits with 1 on a wrong byte or
status, or if memory or descriptors grow between the second and the last quarter of the run.
"""

import argparse
import asyncio
import collections
import contextlib
import io
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path

import aiohttp
import numcodecs
import numpy as np
import psutil
import zarr

from tests.service.running import Running, multipart, s3_environment
from tests.service.team import bearer, digest, events
from tests.support.server import Server

SHAPE, SHARD, CHUNK = (4, 1024, 1024), (1, 512, 1024), (1, 64, 64)
KEYS = [f"c/{z}/{y}/0" for z in range(4) for y in range(2)]
FAULT_RATE = 0.05
LOST_RACES = 3  # after which /raw answers ranges with the whole object


class Data:
    """Two versions of an array. At any moment each shard is of one or the other."""

    def __init__(self, folder, store):
        self.folder, self.store, self.values, self.shards = folder, store, [], []
        self.replacements = collections.Counter()
        for version in range(2):
            values = np.random.default_rng(version).integers(1, 4096 << version, SHAPE, "u2")
            values[:, :64, :64] = 0  # an absent chunk
            path = folder / str(version)
            zarr.create_array(path, data=values, chunks=CHUNK, shards=SHARD, fill_value=0)
            self.values.append(values)
            self.shards.append({key: (path / key).read_bytes() for key in KEYS})
        store.load(path, "data")
        shutil.copytree(path, folder / "disk")

    def replace(self, dice):
        key = dice.choice(KEYS)
        data = dice.choice(self.shards)[key]
        self.replacements[key] += 1
        self.store.put(f"data/{key}", data)
        (self.folder / "next").write_bytes(data)
        os.replace(self.folder / "next", self.folder / "disk" / key)


def configure(file, store, turn):
    """One mount and one token come and go, so that the others are set up anew each time."""
    urls = {"s3": store.s3()[0], "web": store.http()[0], "disk": "disk"}
    urls |= {f"passing{turn}": store.http()[0]} if turn % 2 else {}
    text = "".join(f'[mounts.{name}]\nurl = "{url}"\n' for name, url in urls.items())
    for name in "soak", f"passing{turn}":
        text += f'[tokens.{name}]\nsha256 = "{digest(f"secret of {name}")}"\nmounts = ["*"]\n'
    file.with_suffix(".next").write_text(text + "[broken" * (turn % 10 == 9))
    return file.with_suffix(".next").replace(file)


class UnavailableError(Exception):
    """An honest failure: 502, 503, 504, or a body that is visibly cut short."""


class Client:
    """Each kind of request raises AssertionError for a wrong answer."""

    def __init__(self, session, data, dice):
        self.session, self.data, self.dice, self.checked = session, data, dice, 0

    async def get(self, path, *statuses, **headers):
        try:
            async with self.session.get(path, headers=headers) as response:
                body = await response.read()
        except aiohttp.ClientPayloadError:
            raise UnavailableError("cut short") from None
        if response.status in (502, 503, 504):
            raise UnavailableError(response.status)
        assert response.status in statuses, (path, response.status, body[:200])
        self.checked += len(body)
        return response, body

    async def whole(self, mount):
        key = self.dice.choice(KEYS)
        _, body = await self.get(f"/raw/{mount}/{key}", 200)
        assert body in [shards[key] for shards in self.data.shards]

    async def ranges(self, mount):
        key, count = self.dice.choice(KEYS), self.dice.choice((1, 1, 1, 6))
        edges = sorted(self.dice.sample(range(700_000), 2 * count))
        spans = [(a, min(b, a + 400_000 // count)) for a, b in zip(edges[::2], edges[1::2])]
        asked = "bytes=" + ",".join(f"{a}-{b - 1}" for a, b in spans)
        before = self.data.replacements[key]
        response, body = await self.get(f"/raw/{mount}/{key}", 206, 200, Range=asked)
        if response.status == 200:
            assert count > 1 and self.data.replacements[key] - before >= LOST_RACES, (key, asked)
            assert body in [shards[key] for shards in self.data.shards]
            return
        if count == 1:
            got = [(response.headers["Content-Range"], body)]
        else:
            got = multipart(response.headers["Content-Type"], body)
        assert got in [
            [(f"bytes {a}-{b - 1}/{len(shards[key])}", shards[key][a:b]) for a, b in spans]
            for shards in self.data.shards
        ]

    async def chunk(self, mount):
        z, y, x = (self.dice.randrange(n) for n in (4, 16, 16))
        _, body = await self.get(f"/flat/{mount}/c/{z}/{y}/{x}", 200 if x or y else 404)
        if x or y:
            box = z, slice(64 * y, 64 * y + 64), slice(64 * x, 64 * x + 64)
            assert numcodecs.Zstd().decode(body) in [v[box].tobytes() for v in self.data.values]

    async def values(self, mount):
        z, y, x = (self.dice.randrange(n) for n in (4, 500, 800))
        _, body = await self.get(f"/slice/{mount}?select={z},{y}:{y + 200},{x}:{x + 200}", 200)
        got = np.load(io.BytesIO(body))
        wanted = [values[z, y : y + 200, x : x + 200] for values in self.data.values]
        assert got.shape == (200, 200)
        for in_one_shard in (slice(512 - y), slice(512 - y, None)):
            assert any(np.array_equal(got[in_one_shard], one[in_one_shard]) for one in wanted)

    async def absent(self, mount):
        await self.get(f"/raw/{mount}/c/9/{self.dice.getrandbits(40)}/0", 404)

    async def hang_up(self, mount):
        route = self.dice.choice(("raw/%s/c/0/0/0", "flat/%s/c/1/2/3", "slice/%s?select=2,:256"))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.dice.uniform(0.001, 0.03)):
                (await self.session.get("/" + route % mount)).close()


async def soak(service, store, data, seconds, rate):
    dice, outcomes, samples = random.Random(0), collections.Counter(), []
    process, began = psutil.Process(service.process.pid), time.monotonic()
    session = aiohttp.ClientSession(
        service.url,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(45),
        headers=bearer("soak"),
    )
    async with session, asyncio.TaskGroup() as group:
        client, room = Client(session, data, dice), asyncio.Semaphore(64)
        kinds = [client.whole, client.absent, client.hang_up, client.values]
        kinds += [client.ranges] * 6 + [client.chunk] * 8

        async def one(kind, mount):
            try:
                await kind(mount)
                outcomes["hung up" if kind == client.hang_up else "right"] += 1
            except UnavailableError as error:
                outcomes[f"unavailable ({error})"] += 1
            except Exception:
                outcomes["WRONG"] += 1
                print(kind.__name__, mount, traceback.format_exc(), flush=True)
            room.release()

        sent = 0
        while (elapsed := time.monotonic() - began) < seconds and not outcomes["WRONG"]:
            await room.acquire()
            group.create_task(one(dice.choice(kinds), dice.choice(("s3", "s3", "web", "disk"))))
            if (sent := sent + 1) % rate == 0:
                data.replace(dice)
                store.take_log()
                samples.append((elapsed, process.memory_info().rss / 2**20, process.num_fds()))
            if sent % (3 * rate) == 0:
                configure(data.folder / "service.toml", store, sent // (3 * rate))
                process.send_signal(signal.SIGHUP)
            if sent % 2400 == 1200:  # one shard is out for longer than retries last
                store.inject(500, key=f"data/{dice.choice(KEYS)}", times=200)
            await asyncio.sleep(max(0, sent / rate - (time.monotonic() - began)))
    return outcomes, samples, client.checked


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rate", type=int, default=40, help="requests a second")
    options, store = parser.parse_args(), Server()
    with tempfile.TemporaryDirectory() as folder:
        data = Data(Path(folder), store)
        store.latency = 0.005
        store.inject_randomly(0, FAULT_RATE, (503, 500, "reset", "short", 0.3))
        config = configure(data.folder / "service.toml", store, 0)
        with Running(f"--config={config}", env=s3_environment(store.address)) as service:
            run = soak(service, store, data, options.seconds, options.rate)
            outcomes, samples, checked = asyncio.run(run)
            names = (f'upstream_retries_total{{mount="{m}"}}' for m in ("s3", "web"))
            retries = [service.metric(name, **bearer("soak")) for name in names]
            print(dict(collections.Counter(line["event"] for line in events(service))))
    store.close()
    print(dict(outcomes), f"{checked / 2**20:,.0f} MiB checked, {sum(retries):.0f} retries")
    if outcomes["WRONG"]:
        sys.exit(1)
    memory, descriptors = [], []
    for quarter in range(4):
        some = [s for s in samples if int(4 * s[0] / options.seconds) == quarter]
        memory.append(statistics.median(s[1] for s in some))
        descriptors.append(statistics.median(s[2] for s in some))
        print(f"quarter {quarter + 1}: {memory[-1]:.1f} MiB, {descriptors[-1]:.0f} descriptors")
    grew = memory[3] > 1.15 * memory[1] or descriptors[3] > descriptors[1] + 32
    sys.exit(bool(grew or outcomes["right"] < outcomes.total() / 2))


if __name__ == "__main__":
    main()
