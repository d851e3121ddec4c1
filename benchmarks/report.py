"""Rewrites the plots, and what stands between `<!-- name -->` and `<!-- /name -->` in `PAGES`."""

import re
import textwrap
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import plots, results
from benchmarks.cases import PRODUCT, SUITES
from benchmarks.results import excess, lead, median

ROOT = Path(__file__).resolve().parents[1]
PAGES = ("README.md", "benchmarks/results.md")

Results = dict[str, dict]


def rewrite(root: Path = ROOT) -> None:
    """A suite without saved results keeps its tables and plots."""
    blocks = {}
    for suite, cases in SUITES.items():
        saved, names = results.load(suite), [case.name for case in cases()]
        found = {name: saved[name] for name in names if name in saved}
        print(f"{suite}: {len(found)} of {len(names)} cases" + ", left as it is" * (not found))
        if not found:
            continue
        parts = [*SECTIONS[suite](found), *_failures(found), _descriptions(found)]
        blocks[suite] = "\n\n".join([*parts, _conditions(suite, found)])
        if suite == "standard":
            blocks["headline"] = headline(found)
        for name, draw in plots.BY_SUITE.get(suite, {}).items():
            drawn = plots.save(draw, found, root / "benchmarks" / "img" / f"{name}.png")
            blocks[f"{name}.png"] = f"![{draw.__doc__}](img/{name}.png)" if drawn else ""

    def fill(marked: re.Match) -> str:
        name = marked[1]
        return f"<!-- {name} -->\n{blocks[name]}\n<!-- /{name} -->" if name in blocks else marked[0]

    for page in (root / name for name in PAGES):
        text = re.sub(r"(?s)<!-- (\S+) -->\n.*?<!-- /\1 -->", fill, page.read_text("utf-8"))
        page.write_text(text, "utf-8")


def table(head: str, rows: list[list]) -> str:
    lines = [head.split("|"), ["---"] * (head.count("|") + 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f}"


def _count(runs: list[dict], field: str, unit: float = 1, digits: int = 0) -> str:
    return f"{median(runs, field) / unit:,.{digits}f}" if "requests" in runs[0] else ""


def _pairs(found: Results):
    """Name, result, lead, our runs and the rival's, of the cases that have both."""
    for name, result in found.items():
        if best := lead(result):
            yield name, result, best, result["runs"][PRODUCT], result["runs"][best.rival]


def _marked(best: results.Lead) -> str:
    return {"won": "{}", "lost": "**{}, lost**", "unclear": "{}, unclear"}[best.verdict].format(
        best
    )


def headline(found: Results) -> str:
    """A row for each kind of work. A case that failed or was not run is named, not passed over."""
    cases, rows = SUITES["standard"](), []
    leads = {name: best.ratio for name, _, best, _, _ in _pairs(found)}
    for kind in dict.fromkeys(case.kind for case in cases):
        if not (names := [case.name for case in cases if case.kind == kind and case.name in leads]):
            continue
        speeds = [leads[name] for name in names]
        mean, lost = geometric_mean(speeds), sum(speed < 1 for speed in speeds)
        costs = [more[1] for name in names if (more := excess(found[name]))]
        rows.append(
            [
                kind,
                f"**{mean:.2f}x, {'slower' if mean < 1 else 'faster'}**",
                f"{min(speeds):.2f} to {max(speeds):.2f}x",
                f"{lost} of {len(names)}",
                f"{geometric_mean(costs):.2f}x, at most {max(costs):.2f}x" if costs else "",
            ]
        )
    head = "Work|Speed against the fastest peer|Range|Cases lost|Bytes against the thriftiest peer"
    notes = [f"Medians of {_rounds(found)}, on {_machines(found, versions=False)}."]
    gaps = {
        "Not in the means, since they failed or were not run": [
            case.name for case in cases if case.name not in leads
        ],
        "Measured without some of the peers": [
            case.name
            for case in cases
            if case.name in leads and set(case.rivals) - set(found[case.name]["runs"])
        ],
    }
    notes += [f"**{what}:** {', '.join(names)}." for what, names in gaps.items() if names]
    return f"{table(head, rows)}\n\n{_wrapped(' '.join(notes))}"


def comparison(found: Results) -> list[str]:
    times, traffic = [], []
    for name, result, best, ours, theirs in _pairs(found):
        speed = _ms(median(ours)), best.rival, _ms(median(theirs)), _marked(best)
        times.append([name, *speed, f"{median(ours, 'cpu') / median(theirs, 'cpu'):.2f}x"])
        if more := excess(result):
            sides = ours, result["runs"][more[0]]
            megabytes, requests = (
                " / ".join(_count(runs, *column) for runs in sides)
                for column in (("bytes", 1e6, 1), ("requests",))
            )
            traffic.append([name, more[0], f"{more[1]:.2f}x", megabytes, requests])
    return [
        table("Case|shardwise, ms|Fastest peer|Peer, ms|Peer / shardwise|CPU time", times),
        table("Case|Thriftiest peer|Bytes, shardwise / peer|MB|Requests", traffic),
    ]


def cpu(found: Results) -> list[str]:
    units = {"request": ("requests", 1e6, "µs"), "GB": ("bytes", 1e12, "ms")}
    rows = []
    for case in SUITES["cpu"]():
        if runs := found.get(case.name, {}).get("runs", {}).get(PRODUCT):
            field, scale, unit = units[case.kind]
            costs = [
                f"{np.median([run[whose] / run[field] for run in runs]) * scale:,.0f} {unit}"
                for whose in ("loop_cpu", "cpu")
            ]
            traffic = _count(runs, "requests"), _count(runs, "bytes", 1e6, 1)
            rows.append([case.name, *traffic, f"a {case.kind}", *costs])
    return [table("Case|Requests|MB|CPU for|Loop thread|Whole process", rows)]


def latency(found: Results) -> list[str]:
    leads, spreads = [], []
    for name, result, best, ours, theirs in _pairs(found):
        floor = _ms(result["floor"]) if "floor" in result else ""
        times = _ms(median(ours)), best.rival, _ms(median(theirs)), _marked(best)
        leads.append([name, floor, *times, _count(ours, "bytes", result["needed"], 2)])
        if ours[0]["reads"]:
            spreads.append([name, _percentiles(ours), _percentiles(theirs)])
    head = "Case|Link's floor, ms|shardwise, ms|Fastest peer|Peer, ms|Peer / shardwise"
    return [
        table(f"{head}|Fetched / needed", leads),
        table("Case|shardwise: p50, p95, p99|Fastest peer: p50, p95, p99", spreads),
    ]


def _percentiles(runs: list[dict]) -> str:
    reads = [seconds for run in runs for seconds in run["reads"]]
    return ", ".join(map(_ms, np.percentile(reads, [50, 95, 99])))


def scaling(found: Results) -> list[str]:
    rows = []
    for name, _, best, base, more in _pairs(found):
        memory = [f"{median(runs, 'memory') / 1e6:.1f}" for runs in (base, more)]
        least = best.interval[0] if best.interval else best.ratio
        growth = f"**{best}, faster than the work**" if least > 10 else best
        rows.append([name, _ms(median(base)), _ms(median(more)), growth, *memory])
    head = "Case|Time, ms|At ten times|Growth of time|Peak memory, MB|At ten times"
    return [table(head, rows)]


def _descriptions(found: Results) -> str:
    rows = [[name, *result["about"].split("; ")] for name, result in found.items()]
    listing = table("Case|Work|Array|Where", rows)
    return f"<details><summary>What each case does</summary>\n\n{listing}\n\n</details>"


def _failures(found: Results) -> list[str]:
    return [
        f"**{client} failed** on {name}: `{why.replace('`', '')}`"
        for name, result in found.items()
        for client, why in result["failed"].items()
    ]


def _rounds(found: Results) -> str:
    counts = sorted({result["rounds"] for result in found.values()})
    return f"{' or '.join(map(str, counts))} round{'s' * (counts != [1])}"


def _machines(found: Results, versions: bool = True) -> str:
    machines = {result["machine"] for result in found.values()}
    return " and ".join(sorted({text if versions else text.split(";")[0] for text in machines}))


def _conditions(suite: str, found: Results) -> str:
    return _wrapped(
        f"From `python -m benchmarks {suite}` with {_rounds(found)}, on {_machines(found)}."
    )


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 110, break_on_hyphens=False)


SECTIONS = {
    "standard": comparison,
    "loops": comparison,
    "pipeline": comparison,
    "cpu": cpu,
    "variety": comparison,
    "latency": latency,
    "scaling": scaling,
}
