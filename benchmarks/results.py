"""Saved results, and the statistics on them."""

import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.cases import PRODUCT
from benchmarks.data import HOME

FOLDER = HOME / "results"


class Lead(NamedTuple):
    """A rival's median time over the product's, and the 95% interval of that ratio."""

    rival: str
    ratio: float
    interval: tuple[float, float] | None

    def __str__(self) -> str:
        text = f"{self.ratio:.2f}x"
        return "{} ({:.2f} to {:.2f})".format(text, *self.interval) if self.interval else text

    @property
    def verdict(self) -> str:
        low, high = self.interval or (self.ratio, self.ratio)
        return "won" if low > 1 else "lost" if high < 1 else "unclear"


def median(runs: list[dict], field: str = "seconds") -> float:
    return float(np.median([run.get(field, 0) for run in runs]))


def lead(result: dict) -> Lead | None:
    """Over the fastest rival. Rounds are resampled whole, so each pair stays together."""
    runs = result["runs"]
    rivals = [name for name in runs if name != PRODUCT]
    if PRODUCT not in runs or not rivals:
        return None
    rival = min(rivals, key=lambda name: median(runs[name]))
    theirs, ours = (np.array([run["seconds"] for run in runs[name]]) for name in (rival, PRODUCT))
    picks = np.random.default_rng(0).integers(len(ours), size=(4000, len(ours)))
    resampled = np.median(theirs[picks], axis=1) / np.median(ours[picks], axis=1)
    interval = tuple(np.percentile(resampled, [2.5, 97.5])) if len(ours) > 1 else None
    return Lead(rival, float(np.median(theirs) / np.median(ours)), interval)


def excess(result: dict) -> tuple[str, float] | None:
    """The rival that moved the fewest bytes, and the product's bytes over that rival's."""
    runs = result["runs"]
    rivals = [name for name in runs if name != PRODUCT and "bytes" in runs[name][0]]
    if PRODUCT not in runs or not rivals:
        return None
    rival = min(rivals, key=lambda name: [median(runs[name], of) for of in ("bytes", "requests")])
    return rival, median(runs[PRODUCT], "bytes") / median(runs[rival], "bytes")


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    packages = (PRODUCT, "zarr", "tensorstore", "zarrista", "zarrs")
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"{memory / 2**30:.0f} GiB, {platform.system()}, Python {platform.python_version()}; "
        + ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    )


def load(suite: str) -> dict[str, dict]:
    file = FOLDER / f"{suite}.json"
    return json.loads(file.read_text()) if file.exists() else {}


def save(suite: str, name: str, result: dict) -> None:
    """The suite's other cases keep their last results."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{suite}.json").write_text(json.dumps(load(suite) | {name: result}))
