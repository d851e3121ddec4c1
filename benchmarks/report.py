"""Rewrites the tables between the markers of docs/performance.md, and its plots."""

import json
import re
import statistics
from pathlib import Path

import numpy as np

from benchmarks import plots, results
from benchmarks.cases import PRODUCT, SUITES
from benchmarks.results import lead, median

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"

Results = dict[str, dict]


def rewrite(standard: Path | None, page: Path = PAGE) -> None:
    """A suite without saved results keeps its section."""
    text, images = page.read_text(), page.parent / "img"
    for suite, cases in SUITES.items():
        saved = _imported(standard) if standard and suite == "standard" else results.load(suite)
        if not (found := {case.name: saved[case.name] for case in cases() if case.name in saved}):
            print(f"{suite}: no results, left as it is")
            continue
        parts = [*SECTIONS.get(suite, comparison)(found), *_failures(found)]
        for name, draw in plots.BY_SUITE.get(suite, {}).items():
            if plots.save(draw, found, images / f"{name}.png"):
                parts.append(f"![{draw.__doc__}](img/{name}.png)")
        body = "\n\n".join([*parts, _conditions(suite, found)])
        marked = re.search(f"<!-- {suite} -->\n(.*)<!-- /{suite} -->", text, re.DOTALL)
        text = f"{text[: marked.start(1)]}{body}\n{text[marked.end(1) :]}"
        print(f"{suite}: {len(found)} cases")
    page.write_text(text)


def _imported(file: Path) -> Results:
    """From `{case: {client: {seconds, requests, bytes}}}`: one median run each, so no interval."""
    about = {case.name: str(case) for case in SUITES["standard"]()}
    return {
        name: {
            "about": about.get(name),
            "machine": results.machine(),
            "imported": True,
            "runs": {client: [run] for client, run in clients.items() if "failed" not in run},
            "failed": {client: run["failed"] for client, run in clients.items() if "failed" in run},
        }
        for name, clients in json.loads(file.read_text()).items()
    }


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


def _traffic(*sides: list[dict]) -> list[str]:
    return [
        " / ".join(filter(None, (_count(runs, *column) for runs in sides)))
        for column in (("requests",), ("bytes", 1e6, 1))
    ]


def _marked(best: results.Lead) -> str:
    return {"won": "{}", "lost": "**{}, lost**", "unclear": "{}, unclear"}[best.verdict].format(
        best
    )


def comparison(found: Results) -> list[str]:
    rows, leads = [], {}
    for name, _, best, ours, theirs in _pairs(found):
        times = _ms(median(ours)), best.rival, _ms(median(theirs))
        rows.append([name, *times, _marked(best), *_traffic(ours, theirs)])
        leads[name] = best
    if not leads:
        return []
    mean = statistics.geometric_mean(best.ratio for best in leads.values())
    summary = f"Geometric mean over {len(leads)} cases: **{mean:.2f}x** the fastest peer"
    remote = [
        best.ratio for name, best in leads.items() if "requests" in found[name]["runs"][PRODUCT][0]
    ]
    if 0 < len(remote) < len(leads):
        summary += f"; over the {len(remote)} remote ones, {statistics.geometric_mean(remote):.2f}x"
    behind = [f"{name} ({best.ratio:.2f}x)" for name, best in leads.items() if best.ratio < 1]
    head = "Case|shardwise, ms|Fastest peer|Peer, ms|Peer / shardwise|Requests, ours / peer|MB"
    if not remote:
        head, rows = head.rsplit("|", 2)[0], [row[:-2] for row in rows]
    return [
        f"{summary}. Behind on: {', '.join(behind) or 'none'}.",
        table(head, rows),
        _descriptions(found),
    ]


def latency(found: Results) -> list[str]:
    rows = []
    for name, result in found.items():
        for client, runs in result["runs"].items():
            reads = [seconds for run in runs for seconds in run["reads"]]
            spread = map(_ms, np.percentile(reads, [50, 95, 99])) if reads else [""] * 3
            traffic = _count(runs, "requests"), _count(runs, "bytes", result["needed"], 2)
            rows.append([name, client, _ms(median(runs)), *spread, *traffic])
    leads = [
        [
            name,
            _ms(result["floor"]) if "floor" in result else "",
            _ms(median(ours)),
            best.rival,
            _ms(median(theirs)),
            _marked(best),
        ]
        for name, result, best, ours, theirs in _pairs(found)
    ]
    return [
        table("Case|Link's floor, ms|shardwise, ms|Fastest peer|Peer, ms|Peer / shardwise", leads),
        table("Case|Client|All, ms|p50|p95|p99|Requests|Fetched / needed", rows),
        _descriptions(found),
    ]


def ablation(found: Results) -> list[str]:
    verdicts = {"won": "helps", "lost": "**harms**", "unclear": "**unclear**"}
    rows = [
        [name, _ms(median(on)), _ms(median(off)), best, verdicts[best.verdict], *_traffic(on, off)]
        for name, _, best, on, off in _pairs(found)
    ]
    head = "Mechanism|On, ms|Off, ms|Off / on|Verdict|Requests, on / off|MB"
    return [table(head, rows), _descriptions(found)]


def scaling(found: Results) -> list[str]:
    rows = []
    for name, _, best, base, more in _pairs(found):
        memory = [f"{median(runs, 'memory') / 1e6:.1f}" for runs in (base, more)]
        least = best.interval[0] if best.interval else best.ratio
        growth = f"**{best}, faster than the work**" if least > 10 else best
        rows.append([name, _ms(median(base)), _ms(median(more)), growth, *memory])
    head = "Case|Time, ms|At ten times|Growth of time|Peak memory, MB|At ten times"
    return [table(head, rows), _descriptions(found)]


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


def _conditions(suite: str, found: Results) -> str:
    machines = " and ".join(sorted({result["machine"] for result in found.values()}))
    if any("imported" in result for result in found.values()):
        return f"Each time is the median of interleaved rounds, on {machines}."
    counts = sorted({len(runs) for result in found.values() for runs in result["runs"].values()})
    return f"`python -m benchmarks {suite} --rounds {' or '.join(map(str, counts))}` on {machines}."


SECTIONS = {"latency": latency, "ablation": ablation, "scaling": scaling}
