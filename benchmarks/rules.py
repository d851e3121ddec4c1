"""What each traffic rule gains: its case is timed with it and without it, in turns.

    python -m benchmarks.rules [RULE...] [--rounds N] [--case NAME]...

A rule stays only while switching it off makes its case at least 5% slower. With `--case`, the rules
are tried on other cases, as one must before removing a rule.
"""

import argparse
import statistics

from benchmarks.cases import PRODUCT, SUITES
from benchmarks.rounds import compare, isolate
from shardwise.concurrency.tuning import Rule

CASES = {case.name: case for suite in SUITES.values() for case in suite()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rules", nargs="*", type=str.upper, metavar="RULE")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--case", action="append", choices=CASES, metavar="NAME")
    options = parser.parse_args()
    isolate()
    print(
        "| Rule | Case | With, ms | Without, ms | Without / with |\n| --- | --- | --: | --: | --: |"
    )
    for rule in [Rule[name] for name in options.rules] or Rule:
        for name in options.case or [rule.case]:
            arms = PRODUCT, f"{PRODUCT} without {rule.name}"
            result = compare(CASES[name], options.rounds, [*arms])
            if result["failed"]:
                raise SystemExit(f"{name}: {result['failed']}")
            on, off = (statistics.median(it["seconds"] for it in result["runs"][a]) for a in arms)
            row = f"{rule.name} | {name} | {on * 1e3:,.0f} | {off * 1e3:,.0f} | {off / on:.2f}"
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
