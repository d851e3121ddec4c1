"""The plots of results.md. A plot's docstring is its alternative text."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.cases import PRODUCT
from benchmarks.results import excess, lead, median

COLOURS = {"won": "tab:blue", "unclear": "tab:gray", "lost": "tab:red"}


def save(draw, found: dict, file: Path) -> bool:
    """False if the results hold nothing for this plot."""
    figure = Figure(figsize=(8, 3.2), dpi=90, layout="constrained")
    draw(figure, found)
    if drawn := any(axes.has_data() for axes in figure.axes):
        file.parent.mkdir(exist_ok=True)
        figure.savefig(file)
    return drawn


def leads(figure: Figure, found: dict) -> None:
    """Speed against the fastest peer, and bytes against the thriftiest, case by case"""
    rows = {name: best for name, result in found.items() if (best := lead(result))}
    if not rows:
        return
    figure.set_figheight(1 + 0.18 * len(rows))
    speed, cost = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for at, (name, best) in enumerate(rows.items()):
        speed.barh(at, best.ratio - 1, left=1, color=COLOURS[best.verdict])
        if best.interval:
            speed.plot(best.interval, [at, at], color="black", linewidth=1)
        if more := excess(found[name]):
            cost.barh(at, more[1] - 1, left=1, color=COLOURS["lost" if more[1] > 1 else "won"])
    speed.set_yticks(range(len(rows)), rows)
    speed.set_ylim(len(rows), -1)
    speed.set_xlabel("fastest peer's time / shardwise's\n(below 1x: shardwise is slower)")
    cost.set_xlabel("bytes / thriftiest peer's\n(above 1x: more bytes)")
    for axes in (speed, cost):
        low, high = axes.dataLim.intervalx if axes.has_data() else (1, 1)
        axes.set_xscale("log", base=2)
        axes.set_xlim(min(low, 0.5) / 1.1, max(high, 2) * 1.1)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.axvline(1, color="black", linewidth=0.5)
        axes.grid(axis="x", alpha=0.3)


def delays(figure: Figure, found: dict) -> None:
    """Time against the link's first-byte delay"""
    left, right = figure.subplots(1, 2)
    timed = {name: result for name, result in found.items() if "delay" in result}
    reads = [result for name, result in timed.items() if name.startswith("reads")]
    batches = [result for name, result in timed.items() if name.startswith("batch")]

    def line(axes, some: list[dict], client: str, seconds, style: str, **options) -> None:
        some = [result for result in some if client in result["runs"]]
        if some:
            x = [result["delay"] * 1e3 for result in some]
            axes.plot(x, [seconds(result) * 1e3 for result in some], style, **options)

    clients = dict.fromkeys(client for result in timed.values() for client in result["runs"])
    for at, name in enumerate(clients):
        line(right, batches, name, lambda r, n=name: median(r["runs"][n]), f"C{at}.-", label=name)
        for percent, style in ((50, ".-"), (99, ":")):

            def percentile(result, name=name, percent=percent):
                return np.percentile([run["reads"] for run in result["runs"][name]], percent)

            line(left, reads, name, percentile, f"C{at}{style}", label=f"{name} p{percent}")
    line(right, batches, PRODUCT, lambda result: result["floor"], "k--", label="the link's floor")
    for axes, title in ((left, "One read among many"), (right, "A batch, with opening")):
        axes.set(title=title, xlabel="first-byte delay, ms", ylabel="ms", ylim=(0, None))
        if axes.has_data():
            axes.legend(fontsize="x-small")


def limit(figure: Figure, found: dict) -> None:
    """The concurrency limit over the time of one batch"""
    axes = figure.subplots()
    for name, result in found.items():
        if course := result.get("course"):
            axes.step(*zip(*course), where="post", label=name)
            axes.legend()
    axes.set(xlabel="seconds since opening", ylabel="requests allowed in flight", ylim=(0, None))


BY_SUITE = {
    "standard": {"standard": leads},
    "variety": {"variety": leads},
    "latency": {"latency": delays, "limit": limit},
}
