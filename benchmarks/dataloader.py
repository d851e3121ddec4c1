"""Samples a second through PyTorch's DataLoader, from a simulated S3 that is 30 ms away.

    pip install torch && python -m benchmarks.dataloader

Every library reads the same patches, a batch at a time and concurrently, in workers that persist.
Rounds are interleaved, and every sample is checked. The first round starts the workers, and gives
only the time to the first batch. To run some libraries only, name them as arguments.
"""

import statistics
import sys
import time
from importlib.metadata import version

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.clients import CLIENTS, Remote
from benchmarks.data import Data, boxes
from benchmarks.servers import set_link, simulated

DATA = Data((512, 512, 512), "uint8", (32, 32, 32), (256, 256, 256), "zstd")
LINK = {"first_byte": 0.030, "connect": 0.005, "stream_rate": 80e6, "link_rate": 1.25e9}
PATCH, BATCH, WORKERS = (32, 32, 32), 32, 2
SAMPLES, ROUNDS = 256, 5
# Only shardwise may be forked from a parent that has read.
RUNS = [("shardwise", "fork")] + [
    (name, "spawn")
    for name in ("shardwise", "zarr", "zarr-tuned", "tensorstore", "tensorstore-tuned")
]


class Patches(Dataset):
    def __init__(self, name: str, port: int) -> None:
        self.name, self.port, self.array = name, port, None

    def __getitems__(self, selections):
        if self.array is None:
            self.client = CLIENTS[self.name]()
            self.array = self.client.open(Remote(self.port), "r")
        return self.client.read_many(self.array, selections)


def make_loader(name: str, start: str, port: int, selections: list) -> DataLoader:
    patches = Patches(name, port)
    if start == "fork":
        patches.__getitems__(boxes(DATA, 1, PATCH))
    return DataLoader(
        patches,
        BATCH,
        sampler=selections,
        num_workers=WORKERS,
        multiprocessing_context=start,
        persistent_workers=True,
    )


def main(names: list[str]) -> None:
    runs = [run for run in RUNS if not names or run[0] in names]
    DATA.prepare(filled=True)
    truth, selections, rates = DATA.truth(), [], {run: [] for run in runs}
    traffic, first = {}, {}
    with simulated(DATA.folder) as port:
        set_link(port, LINK)
        loaders = {run: make_loader(*run, port, selections) for run in runs}
        for seed in range(1 + ROUNDS):
            selections[:] = boxes(DATA, SAMPLES, PATCH, seed)
            expected = np.stack([truth[selection] for selection in selections])
            for run, loader in loaders.items():
                start = time.perf_counter()
                rest = iter(loader)
                batches = [next(rest)]
                first.setdefault(run, time.perf_counter() - start)
                batches += rest
                rates[run].append(SAMPLES / (time.perf_counter() - start))
                traffic[run] = set_link(port, LINK)
                np.testing.assert_array_equal(torch.cat(batches).numpy(), expected)
    print(DATA, *(f"{name} {version(name)}" for name in ("torch", "zarr", "tensorstore")), sep="; ")
    for (name, start), (_, *counted) in rates.items():
        spread = f"{min(counted):.0f} to {max(counted):.0f}"
        last = traffic[name, start]
        print(
            f"{name:<20}{start:<8}{statistics.median(counted):6.0f} samples/s ({spread}); each "
            f"{last['requests'] / SAMPLES:.1f} requests, {last['bytes'] / SAMPLES / 1e3:.0f} kB; "
            f"first batch after {first[name, start]:.2f} s"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
