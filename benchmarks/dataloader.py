"""Samples a second through PyTorch's DataLoader, from a simulated S3 that is 30 ms away.

    pip install torch && python -m benchmarks.dataloader [patches] [rows]

Workers persist, and a first round starts them. In each later round they open the array anew, with
empty caches, and go through three epochs. Rounds are interleaved, and every sample is checked.
"""

import math
import shutil
import statistics
import sys
import time
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import shardwise
from benchmarks.clients import CLIENTS, Remote
from benchmarks.data import HOME, Data, boxes
from benchmarks.servers import set_link, simulated
from shardwise.concurrency import runtime

LINK = {"first_byte": 0.030, "connect": 0.005, "stream_rate": 80e6, "link_rate": 1.25e9}
VOLUME = Data((512, 512, 512), "uint8", (32, 32, 32), (256, 256, 256), "zstd")
IMAGES = Data((32768, 64, 64), "uint8", (256, 64, 64), (8192, 64, 64), "zstd")
PATCHES, WORKERS, EPOCHS, ROUNDS = 512, 2, 3, 3
CACHED = {"cache_bytes": "1GiB", "max_age": math.inf}  # as the tuned tensorstore is
CACHE_DIR = HOME / "loader-cache"


class Run(NamedTuple):
    client: str
    start: str = "spawn"
    cached: bool = False
    on_disk: bool = False

    def __str__(self) -> str:
        caches = ", with a cache" * self.cached + " and a cache_dir" * self.on_disk
        return f"{self.client}{caches}, {self.start}"


PEERS = [Run("tensorstore-tuned"), Run("tensorstore-wide")]
OURS = [Run("shardwise"), Run("shardwise", cached=True), Run("shardwise", "spawn", True, True)]
# Only shardwise may be forked from a parent that has read.
WORK = {
    "patches": (VOLUME, 32, [Run("shardwise", "fork"), *OURS, *PEERS, Run("zarr-tuned")]),
    "rows": (IMAGES, 256, [*OURS, *PEERS]),
}


class Opener:
    """`turn` holds the round and the epoch, in memory that the workers share."""

    def __init__(self, run: Run, port: int, turn: torch.Tensor) -> None:
        self.run, self.port, self.turn, self.round = run, port, turn, None

    def open(self):
        if self.round != int(self.turn[0]):
            self.round, self.client = int(self.turn[0]), CLIENTS[self.run.client]()
            self.client.options = CACHED if self.run.cached else {}
            if self.run.on_disk:
                self.client.options = CACHED | {"cache_dir": CACHE_DIR}
            for cache in runtime.current().budget.chunks, runtime.current().budget.indexes:
                cache.shrink_to(0)
            self.array = self.client.open(Remote(self.port), "r")
        return self.array


class Patches(Opener, Dataset):
    def __getitems__(self, selections):
        array = self.open()
        if self.run.client != "shardwise":
            return np.stack(self.client.read_many(array, selections))
        return array.read_many(selections, out=np.empty((len(selections), 32, 32, 32), "u1"))


class RandomRows(Opener, Dataset):
    def __getitems__(self, rows):
        array = self.open()
        return self.client.read(array, rows)


class ShuffledRows(Opener, IterableDataset):
    def __iter__(self):
        share = {"rank": get_worker_info().id, "world_size": WORKERS}
        return shardwise.batches(self.open(), WORK["rows"][1], epoch=int(self.turn[1]), **share)


def make_loader(work: str, run: Run, port: int, turn: torch.Tensor, order: list) -> DataLoader:
    data, batch, _ = WORK[work]
    workers = {"num_workers": WORKERS, "multiprocessing_context": run.start}
    workers["persistent_workers"] = True
    if work == "rows" and run.client == "shardwise":
        return DataLoader(ShuffledRows(run, port, turn), None, **workers)
    samples = (Patches if work == "patches" else RandomRows)(run, port, turn)
    if run.start == "fork":
        samples.__getitems__(boxes(data, 1, (32, 32, 32)))
    return DataLoader(samples, batch, sampler=order, collate_fn=torch.from_numpy, **workers)


def fingerprints(samples: np.ndarray) -> list[int]:
    return sorted(hash(sample.tobytes()) for sample in samples)


def measure(work: str) -> None:
    data, _, runs = WORK[work]
    data.prepare(filled=True)
    truth, order, turn = data.truth(), [], torch.zeros(2, dtype=torch.int64).share_memory_()
    rounds, first_batch = {run: [] for run in runs}, {}
    with simulated(data.folder) as port:
        loaders = {run: make_loader(work, run, port, turn, order) for run in runs}
        for turn[0] in range(1 + ROUNDS):
            seed = int(turn[0])
            patches = work == "patches" and boxes(data, PATCHES, (32, 32, 32), seed)
            samples = patches or range(len(truth))
            expected = fingerprints([truth[sample] for sample in samples])
            for run, loader in loaders.items():
                set_link(port, LINK)
                times = []
                shutil.rmtree(CACHE_DIR, ignore_errors=True)
                for turn[1] in range(EPOCHS if seed else 1):
                    dice = np.random.default_rng(turn.tolist())
                    order[:] = [samples[at] for at in dice.permutation(len(samples)).tolist()]
                    began, rest = time.perf_counter(), iter(loader)
                    batches = [next(rest)]
                    first_batch.setdefault(run, time.perf_counter() - began)
                    batches += rest
                    times.append(time.perf_counter() - began)
                    assert fingerprints(torch.cat(batches).numpy()) == expected, "wrong samples"
                rates = len(samples) / times[0], len(samples) * len(times) / sum(times)
                rounds[run].append((*rates, set_link(port, LINK)["bytes"] / 1e6))
    print(f"{work}: {data}")
    print("| Library | First epoch, samples/s | Three epochs | MB | First batch, s |")
    for run, (_, *counted) in rounds.items():
        first, three, megabytes = map(statistics.median, zip(*counted))
        print(f"| {run} | {first:,.0f} | {three:,.0f} | {megabytes:.0f} | {first_batch[run]:.2f} |")


if __name__ == "__main__":
    print(*(f"{name} {version(name)}" for name in ("torch", "zarr", "tensorstore")), sep="; ")
    for name in sys.argv[1:] or WORK:
        measure(name)
