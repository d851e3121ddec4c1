"""Time whole conversion commands on local disk: `python -m benchmarks.conversion`."""

import argparse
import os
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.conversion import programs
from benchmarks.conversion.measuring import PROGRAM, measure

SHARDED = ["--shard", ",".join(map(str, programs.SHARD))]


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def commands(source: Path, target: Path, ngff_python: str | None) -> dict[str, list]:
    ours = [sys.executable, "-m", "shardwise", "convert", source, target, "--log-level", "WARN"]
    found = {"cp -r": ["cp", "-r", source, target]}
    for job, flags in {"repack": [], "zstd": ["--compression", "zstd"]}.items():
        found[f"{job}: shardwise"] = [*ours, *flags, *SHARDED]
        found[f"{job}: shardwise, unsharded"] = [*ours, *flags, "--shard", "none"]
        for how in ("whole", "by shard"):
            like = target.with_name(f"{job}.json")  # which our own run leaves
            found[f"{job}: tensorstore, {how}"] = [
                *PROGRAM,
                "tensorstore",
                source,
                target,
                like,
                how,
            ]
    if ngff_python:
        found["ngff-zarr"] = [ngff_python, programs.__file__, "ngff_zarr", source, target]
    found["levels: shardwise"] = [*ours, "--levels", str(programs.LEVELS), *SHARDED]
    like = target.with_name("levels.json")
    for how in ("whole", "by shard"):
        found[f"levels: tensorstore, {how}"] = [*PROGRAM, "pyramid", source, target, like, how]
    if ngff_python:
        found["levels: ngff-zarr"] = [ngff_python, programs.__file__, "ngff_levels", source, target]
    found["series: shardwise"] = [*ours, "--chunk", "z=-1,y=32,x=32"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=1, help="multiples of 1 GiB of values")
    parser.add_argument("--tile", type=int, default=1024, help="the side of a source chunk")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern for the commands to run")
    parser.add_argument("--ngff-python", help="an interpreter that has ngff-zarr")
    parser.add_argument("--folder", type=Path, help="keep the source data here between runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        name = f"source-{arguments.times}-{arguments.tile}.zarr"
        source, target = (
            Path(arguments.folder or scratch).resolve() / name,
            Path(scratch, "out.zarr").resolve(),
        )
        if not (source / "0/.zarray").exists():
            measure([*PROGRAM, "make", source, str(arguments.times), str(arguments.tile)])
            os.sync()
        chosen = commands(source, target, arguments.ngff_python)
        runs = {name: [] for name in chosen if re.search(arguments.only, name)}
        for turn in range(arguments.rounds):
            for name, results in runs.items():
                results.append((*measure(chosen[name]), megabytes(target)))
                if turn == 0 and name != "cp -r":
                    measure([*PROGRAM, "check", source, target])
                if name.endswith(": shardwise"):
                    job = name.partition(":")[0]
                    shutil.copy(target / "0/zarr.json", target.with_name(f"{job}.json"))
                shutil.rmtree(target)
        print(f"{megabytes(source):,.0f} MB stored; medians of {arguments.rounds}\n")
    print(
        "| Command | Seconds | Range | Peak MiB | MB written |\n| --- | ---: | ---: | ---: | ---: |"
    )
    for name, results in runs.items():
        seconds, memory, size = map(statistics.median, zip(*results))
        spread = f"{min(results)[0]:.2f}-{max(results)[0]:.2f}"
        print(f"| {name} | {seconds:.2f} | {spread} | {memory:,.0f} | {size:,.0f} |")


main()
