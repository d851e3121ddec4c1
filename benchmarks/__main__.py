"""Times shardwise beside its peers, and checks every result.

    python -m benchmarks standard cpu       some suites; by default, all
    python -m benchmarks 'thin-*' standard/patches
    python -m benchmarks report             rewrite the tables, the plots and the README's table

Exits 1 if shardwise fails or gives a wrong result.
"""

import argparse
import sys
import time
from fnmatch import fnmatch

from benchmarks import results, rounds, servers
from benchmarks.cases import PRODUCT, SUITES, Case


def choose(patterns: list[str]) -> list[tuple[str, Case]]:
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
        chosen += found
    return [*dict.fromkeys(chosen)]


def show(result: dict) -> None:
    for name, runs in result["runs"].items():
        line = f"  {name:18}{results.median(runs) * 1e3:9.1f} ms"
        line += f" {results.median(runs, 'cpu') * 1e3:6.0f} ms CPU"
        if "requests" in runs[0]:
            line += f" {results.median(runs, 'requests'):6.0f} requests"
            line += f" {results.median(runs, 'bytes') / 1e6:7.1f} MB"
            line += f" {results.median(runs, 'peak_in_flight'):4.0f} at once"
            line += f" {results.median(runs, 'throttled'):5.0f} throttled"
            if loop := results.median(runs, "loop_cpu"):
                line += f"\n    loop thread: {loop * 1e3:.0f} ms CPU,"
                line += f" {loop * 1e6 / results.median(runs, 'requests'):.0f} µs a request,"
                line += f" {loop * 1e12 / results.median(runs, 'bytes'):.0f} ms a GB"
        print(line)
    for name, why in result["failed"].items():
        print(f"  {name:18}failed: {why}")
    if lead := results.lead(result):
        print(f"  {lead.rival} / {PRODUCT} = {lead}")
    if excess := results.excess(result):
        print("  {}'s bytes / {}'s = {:.2f}x".format(PRODUCT, *excess))


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help=f"{', '.join(SUITES)}; case names; or report")
    add("--rounds", type=int, default=3)
    add("--clients", help="only these, comma-separated; the results are not saved")
    add("--list", action="store_true", help="describe the cases, and run nothing")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.patterns == ["report"]:
        from benchmarks.report import rewrite

        rewrite()
        return 0
    rounds.isolate()
    began, broken = time.monotonic(), False
    for suite, case in choose(options.patterns):
        print(f"[{time.monotonic() - began:3.0f} s] {suite}/{case.name}: {case}", flush=True)
        if options.list:
            continue
        if case.place == "minio" and not servers.MINIO:
            print("  skipped: put minio on PATH, or name it in SHARDWISE_TEST_MINIO")
            continue
        only = options.clients and options.clients.split(",")
        result = rounds.compare(case, options.rounds, only)
        result |= {"machine": results.machine()} | (
            rounds.floor(case) if suite == "latency" else {}
        )
        show(result)
        broken |= not result["failed"].keys().isdisjoint((PRODUCT, "tenfold"))
        if not options.clients:
            results.save(suite, case.name, result)
    return broken


if __name__ == "__main__":
    sys.exit(main())
