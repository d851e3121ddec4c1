"""Time updates of a copy, and levels in place: `python -m benchmarks.conversion.growing`."""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.conversion import programs
from benchmarks.conversion.measuring import PROGRAM, measure

SHARDWISE = [sys.executable, "-m", "shardwise"]
LAYOUT = ["--chunk", "time=8,lat=180,lon=180", "--shard", "time=8,lat=-1,lon=-1"]


def versions(folder: Path) -> dict[tuple[Path, int], int]:
    """The size of each version of a file."""
    found = ((file, file.stat()) for file in folder.rglob("*") if file.is_file())
    return {(file, status.st_mtime_ns): status.st_size for file, status in found}


def step(command: list, folder: Path) -> tuple[float, float, float]:
    """Seconds, peak MiB, and the MB of the files in a folder that the command wrote."""
    before = versions(folder)
    figures = measure(command)
    return *figures, sum(size for it, size in versions(folder).items() if it not in before) / 1e6


def steps(scratch: Path, times: int) -> Iterator[tuple[str, tuple[float, float, float]]]:
    maps, copy, image = scratch / "maps.zarr", scratch / "copy.zarr", scratch / "image.zarr"
    update = [*SHARDWISE, "convert", maps, copy, "--update", "--log-level", "WARN"]
    days = 365 * times
    measure([*PROGRAM, "make_days", maps, "0", str(days)])
    os.sync()
    yield "The first copy", step([*update, *LAYOUT], copy)
    os.sync()
    yield "An update with nothing to do", step(update, copy)
    measure([*PROGRAM, "make_days", maps, str(days), str(days + 1)])
    yield "An update by one day", step(update, copy)
    measure([*PROGRAM, "check_days", maps, copy])
    shutil.rmtree(copy)
    measure([*PROGRAM, "make", image, str(times), "1024"])
    os.sync()
    levels = [*SHARDWISE, "levels", image, "--levels", str(programs.LEVELS)]
    yield "Levels in place", step(levels, image)
    measure([*PROGRAM, "check_levels", image])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=1, help="years of maps, and GiB of image")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, runs = parser.parse_args(), defaultdict(list)
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as scratch:
            for name, figures in steps(Path(scratch).resolve(), arguments.times):
                runs[name].append(figures)
    print("| Command | Seconds | Peak MiB | MB written |\n| --- | ---: | ---: | ---: |")
    for name, results in runs.items():
        seconds, memory, size = map(statistics.median, zip(*results))
        print(f"| {name} | {seconds:.2f} | {memory:,.0f} | {size:,.1f} |")


main()
