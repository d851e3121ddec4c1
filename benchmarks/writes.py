"""What writing costs. The figures are in benchmarks/measurements.md.

python -m benchmarks.writes memory    resident memory for a 2 GiB local shard (Linux)
python -m benchmarks.writes fill      the fill-value check's share of an uncompressed write
python -m benchmarks.writes orders    requests of typical reads, by write order
python -m benchmarks.writes partial   bytes moved to change one cell, by size of shard
python -m benchmarks.writes appender  a stream of frames beside one whole write
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

import shardwise
from benchmarks import servers
from benchmarks.clients import Remote
from benchmarks.data import Data
from shardwise.format.empty import all_fill
from shardwise.plan import edit

MIB = 1 << 20
LINK = {"first_byte": 0.02, "stream_rate": 80e6, "link_rate": 1.25e9}
READS = {
    "cube `[:128, :128, :128]`": np.s_[:128, :128, :128],
    "cube `[200:328, 200:328, 200:328]`": np.s_[200:328, 200:328, 200:328],
    "plane `[256]`": np.s_[256],
    "plane `[:, 256]`": np.s_[:, 256],
    "plane `[:, :, 256]`": np.s_[:, :, 256],
    "line `[256, 256, :]`": np.s_[256, 256, :],
    "line `[:, 256, 256]`": np.s_[:, 256, 256],
}


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def memory(folder: Path) -> None:
    """All of the process counts, the interpreter too; only the input is subtracted."""
    values = np.random.default_rng(0).integers(0, 2**32, (512, 1024, 1024), np.uint32)
    cells = [0, 300, 511], [0, 500, 1023], [0, 7, 1023]
    print("| Compressor | Index | Shard, MiB | Whole write, MiB | Three cells, MiB |")
    print("| --- | --- | --: | --: | --: |")
    for compressors, location in ("zstd", "end"), (None, "end"), (None, "start"):
        layout = {"shape": values.shape, "dtype": values.dtype, "shards": values.shape}
        array = shardwise.create_array(
            folder, compressors=compressors, index_location=location, overwrite=True, **layout
        )
        peaks = []
        for index, new in (..., values), (cells, 7):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            array[index] = new
            peaks.append((resident("VmHWM") - values.nbytes) // MIB)
        assert np.argwhere(array[300] != values[300]).tolist() == [[500, 7]]
        size = (folder / "c/0/0/0").stat().st_size // MIB
        print(f"| {compressors} | {location} | {size} | {peaks[0]} | {peaks[1]} |")


def fill(folder: Path, rounds: int = 7) -> None:
    """The check's processor time in all threads, over the write's elapsed time."""
    values = np.random.default_rng(0).random((256, 512, 512), np.float32)
    spent = []

    def timed(*arguments):
        began = time.thread_time()
        try:
            return all_fill(*arguments)
        finally:
            spent.append(time.thread_time() - began)

    print("| Fill value | Write, ms | Check, ms | Share |\n| --- | --: | --: | --: |")
    for fill_value in 0, np.nan:
        results = []
        for _ in range(rounds):
            layout = {"shape": values.shape, "dtype": values.dtype, "fill_value": fill_value}
            array = shardwise.create_array(folder, compressors=None, overwrite=True, **layout)
            spent.clear()
            with mock.patch.object(edit, "all_fill", timed):
                began = time.perf_counter()
                array[...] = values
                took = time.perf_counter() - began
            assert spent, "the check was never called"
            results.append((took, sum(spent), sum(spent) / took))
        assert np.array_equal(array[...], values)
        took, check, share = map(statistics.median, zip(*results))
        print(f"| {fill_value} | {took * 1e3:.0f} | {check * 1e3:.1f} | {share:.1%} |")


@contextlib.contextmanager
def served(folder: Path) -> Iterator[shardwise.Array]:
    with servers.simulated(folder) as port:
        servers.set_link(port, LINK)
        options = {
            "endpoint": f"http://127.0.0.1:{port}",
            "region": "us-east-1",
            "access_key_id": servers.ACCESS_KEY,
            "secret_access_key": servers.SECRET_KEY,
        }
        yield shardwise.open_array("s3://data", "r+", storage_options=options)


def traffic(array: shardwise.Array, action, *arguments) -> tuple[int, float, float]:
    """Requests other than hedges, megabytes read and megabytes written."""
    before = array.stats
    action(*arguments)
    after = array.stats
    requests = after.requests - after.hedges - before.requests + before.hedges
    written = after.bytes_written - before.bytes_written
    return requests, (after.bytes - before.bytes) / 1e6, written / 1e6


def orders(folder: Path, rounds: int = 5) -> None:
    """One shard of 16 x 16 x 16 chunks of 32 KiB, its index already fetched."""
    values = np.random.default_rng(0).integers(0, 256, (512, 512, 512), np.uint8)
    names, rows = ["morton", "lexicographic", "colexicographic"], {name: [] for name in READS}
    for order in names:
        layout = {"chunks": 32, "shards": 512, "compressors": None, "subchunk_write_order": order}
        shardwise.create_array(folder, data=values, overwrite=True, **layout)
        with served(folder) as array:
            for index in READS.values():  # also lets it learn the link
                assert np.array_equal(array[index], values[index])
            for name, index in READS.items():
                found = sorted(traffic(array, array.read, index) for _ in range(rounds))
                requests, megabytes, _ = found[rounds // 2]
                rows[name].append(f"{requests} ({megabytes:.1f} MB)")
    print(f"| Read | {' | '.join(names)} |\n| --- | --: | --: | --: |")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


def partial(folder: Path) -> None:
    values = np.random.default_rng(0).integers(0, 256, (256, 1024, 1024), np.uint8)

    def in_a_batch(array):
        with array.batch():
            for column in range(100):
                array[0, 1, column] = 1

    print("| Shard | One cell | 100 cells in a batch |\n| --- | --- | --- |")
    for depth in 1, 16, 256:
        layout = {"chunks": (1, 1024, 1024), "shards": (depth, 1024, 1024), "compressors": None}
        shardwise.create_array(folder, data=values[:depth], overwrite=True, **layout)
        with served(folder) as array:
            costs = traffic(array, array.write, (0, 0, 0), 1), traffic(array, in_a_batch, array)
        cells = [f"{n} requests, {down:.0f} MB down, {up:.0f} MB up" for n, down, up in costs]
        print(f"| {depth} MiB | {' | '.join(cells)} |")


def appender(folder: Path, rounds: int = 5) -> None:
    """Frames of 1024 x 1024 uint16, one at a time, in chunks of 8 frames and shards of 32."""
    values = Data((256, 1024, 1024), "uint16", (8, 256, 256), None, "zstd").values()

    def whole(array, frames):
        array[...] = frames

    def streamed(array, frames):
        with array.appender() as stream:
            for at in range(len(frames)):
                stream.append(frames[at : at + 1])

    def timed(write, frames, url, **account):
        shape = len(frames) * (write is whole), *frames.shape[1:]
        layout = {"dtype": frames.dtype, "chunks": (8, 256, 256), "shards": (32, 512, 512)}
        array = shardwise.create_array(url, shape=shape, **layout, **account)
        began = time.perf_counter()
        write(array, frames)
        took, stats = time.perf_counter() - began, array.stats
        assert np.array_equal(array[...], frames)
        return took, stats.requests, (stats.bytes + stats.bytes_written) / 1e6

    print("| Store | Frames | Whole write | Appender | Its speed |")
    for remote, count in (False, 256), (True, 256), (True, 32):
        runs = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory(dir=folder) as url, servers.simulated(url) as port:
                servers.set_link(port, LINK | {"first_byte": 0.03})
                account = {"storage_options": Remote(port).options()} if remote else {}
                url, ways = "s3://data" if remote else url, (whole, streamed)
                runs.append(
                    [timed(w, values[:count], f"{url}/{w.__name__}", **account) for w in ways]
                )
        medians = np.median(runs, axis=0)
        cells = [
            f"{s * 1e3:,.0f} ms" + remote * f", {n:.0f} requests, {mb:.0f} MB"
            for s, n, mb in medians
        ]
        where, speed = "S3, 30 ms away" if remote else "Local disk", medians[0, 0] / medians[1, 0]
        print(f"| {where} | {count} | {' | '.join(cells)} | {speed:.2f}x |")


if __name__ == "__main__":
    benchmarks = {
        function.__name__: function for function in (memory, fill, orders, partial, appender)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", choices=benchmarks)
    chosen = benchmarks[parser.parse_args().name]
    with tempfile.TemporaryDirectory() as temporary:
        chosen(Path(temporary))
