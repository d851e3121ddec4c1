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
    """A rival's time over the product's: the median over rounds, and its 95% interval."""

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
    ratios = [
        theirs["seconds"] / ours["seconds"] for theirs, ours in zip(runs[rival], runs[PRODUCT])
    ]
    resampled = np.median(np.random.default_rng(0).choice(ratios, (4000, len(ratios))), axis=1)
    interval = tuple(np.percentile(resampled, [2.5, 97.5])) if len(ratios) > 1 else None
    return Lead(rival, float(np.median(ratios)), interval)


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
