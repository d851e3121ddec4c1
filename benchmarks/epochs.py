"""What `cache_dir` saves, and how well `batches` shuffles. See benchmarks/measurements.md.

python -m benchmarks.epochs disk       reads with no cache_dir, an empty one and a full one
python -m benchmarks.epochs mixing     the classes in a batch, when rows are stored by class
"""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import shardwise
from benchmarks.clients import Remote
from benchmarks.data import Data, boxes
from benchmarks.servers import set_link, simulated

LINK = {"first_byte": 0.030, "connect": 0.005, "stream_rate": 80e6, "link_rate": 1.25e9}
VOLUME = Data((512, 512, 512), "uint8", (32, 32, 32), (256, 256, 256), "zstd")


def disk(folder: Path, rounds: int = 5) -> None:
    """Each timing opens the array anew, with no cache in memory."""
    VOLUME.prepare()
    patches, truth = boxes(VOLUME, 320, (32, 32, 32)), VOLUME.truth()
    work = {
        "The whole array": [[...]],
        "Ten batches of 32 patches": [patches[at : at + 32] for at in range(0, 320, 32)],
    }
    print("| Read | No `cache_dir` | Empty | Full | Full, with `max_age` |")
    with simulated(VOLUME.folder) as port:
        account = {"storage_options": Remote(port).options(), "cache_bytes": 0}

        def timed(batches, **options) -> tuple[float, float]:
            set_link(port, LINK)
            began = time.perf_counter()
            array = shardwise.open_array("s3://data/array", **account, **options)
            results = [array.read_many(batch) for batch in batches]
            took = time.perf_counter() - began
            for batch, got in zip(batches, results):
                assert all(np.array_equal(a, truth[at]) for at, a in zip(batch, got))
            return took, set_link(port, LINK)["bytes"] / 1e6

        for name, batches in work.items():
            runs = []
            for _ in range(rounds):
                cache = {"cache_dir": tempfile.mkdtemp(dir=folder)}
                settings = {}, cache, cache, cache | {"max_age": math.inf}
                runs.append([timed(batches, **options) for options in settings])
            cells = (f"{s * 1e3:.0f} ms, {mb:.0f} MB" for s, mb in np.median(runs, axis=0))
            print(f"| {name} | {' | '.join(cells)} |")


def mixing(folder: Path, classes: int = 100, size: int = 256) -> None:
    """The worst case. The images are never stored, as only their layout matters."""
    labels = np.arange(rows := 200_000) * classes // rows
    stored = shardwise.create_array(folder / "labels", data=labels)

    def row(name: str, found: list[np.ndarray]) -> None:
        print(
            f"| {name} | {statistics.mean(len(set(it)) for it in found if len(it) == size):.0f} |"
        )

    print(f"| Order | Classes in a batch of {size} |")
    row("As stored", np.split(labels, range(size, rows, size)))
    for depth, memory in (256, "256MiB"), (256, "1GiB"), (32, "256MiB"):
        layout = {"shape": (rows, 64, 64), "dtype": "u1", "chunks": (depth, 64, 64)}
        shardwise.create_array(folder / "images", overwrite=True, **layout)
        arrays = [
            shardwise.open_array(url, max_memory=memory) for url in (folder / "images", stored.url)
        ]
        name = f"Chunks of {depth} rows, `max_memory` of {memory}"
        row(name, [found for _, found in shardwise.batches(arrays, size)])
    shuffled = np.random.default_rng(0).permutation(labels)
    row("A full shuffle", np.split(shuffled, range(size, rows, size)))


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (disk, mixing)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", choices=benchmarks)
    chosen = benchmarks[parser.parse_args().name]
    with tempfile.TemporaryDirectory() as temporary:
        chosen(Path(temporary))
