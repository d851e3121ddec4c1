"""Times shardwise beside its peers, and checks every result.

    python -m benchmarks                    every suite but `standard`
    python -m benchmarks variety small      some suites
    python -m benchmarks 'thin-*' large/1e9-in-1e7-zstd-noisy-0ms
    python -m benchmarks report             rewrite the tables and plots of docs/performance.md

Exits 1 if shardwise fails or gives a wrong result.
"""

import argparse
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import results, rounds, servers
from benchmarks.cases import PRODUCT, SUITES, Case


def choose(patterns: list[str], everything: bool) -> list[tuple[str, Case]]:
    """Cases that are off by default run if asked for, or if a pattern matches no others."""
    known = [(suite, case) for suite, cases in SUITES.items() for case in cases()]
    chosen = []
    for pattern in patterns:
        found = [
            (suite, case)
            for suite, case in known
            if any(fnmatch(name, pattern) for name in (suite, case.name, f"{suite}/{case.name}"))
        ]
        if not found:
            raise SystemExit(f"no suite or case matches {pattern!r}; see --list")
        chosen += [pair for pair in found if pair[1].default or everything] or found
    return [*dict.fromkeys(chosen)]


def show(result: dict) -> None:
    for name, runs in result["runs"].items():
        line = f"  {name:18}{results.median(runs) * 1e3:9.1f} ms"
        if "requests" in runs[0]:
            line += f" {results.median(runs, 'requests'):6.0f} requests"
            line += f" {results.median(runs, 'bytes') / 1e6:7.1f} MB"
            line += f" {results.median(runs, 'peak_in_flight'):4.0f} at once"
            line += f" {results.median(runs, 'throttled'):5.0f} throttled"
        print(line)
    for name, why in result["failed"].items():
        print(f"  {name:18}failed: {why}")
    if lead := results.lead(result):
        print(f"  {lead.rival} / {PRODUCT} = {lead}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help=f"{', '.join(SUITES)}; case names; or report")
    add("--rounds", type=int, default=3)
    add("--all", action="store_true", help="with the slow cases that are off by default")
    add("--clients", help="only these, comma-separated; the results are not saved")
    add("--list", action="store_true", help="describe the cases, and run nothing")
    add("--standard", type=Path, metavar="JSON", help="report: take the standard cases from here")
    options = parser.parse_args()
    if options.patterns == ["report"]:
        from benchmarks.report import rewrite

        rewrite(options.standard)
        return 0
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    rounds.isolate()
    began, broken = time.monotonic(), False
    for suite, case in choose(options.patterns, options.all):
        print(f"[{time.monotonic() - began:3.0f} s] {suite}/{case.name}: {case}", flush=True)
        if options.list:
            continue
        if case.place == "minio" and not servers.MINIO:
            print("  skipped: put minio on PATH, or name it in SHARDWISE_TEST_MINIO")
            continue
        result = rounds.compare(
            case, options.rounds, options.clients and options.clients.split(",")
        )
        result |= {"machine": results.machine()} | (
            rounds.floor(case) if suite == "latency" else {}
        )
        show(result)
        broken |= any(
            name in (PRODUCT, "tenfold") or name[:3] == "no-" for name in result["failed"]
        )
        if not options.clients:
            results.save(suite, case.name, result)
    return broken


if __name__ == "__main__":
    sys.exit(main())
