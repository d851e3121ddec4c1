"""`shardwise bench`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from shardwise.cli.options import Account, account_options, token_option
from shardwise.plan.text import parse_size

if TYPE_CHECKING:
    from shardwise.tools.bench import Measurement


@click.command()
@click.argument("url")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Save a plot, as .png, .svg or .pdf.",
)
@click.option("--max-bytes", default="256MiB", show_default=True, help="Read no more than this.")
@click.option("--seconds", default=20.0, show_default=True, help="Take no longer than this.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@token_option("url")
@account_options
def bench(
    url: str, plot: Path | None, max_bytes: str, seconds: float, as_json: bool, account: Account
) -> None:
    """Measure the link to an array: latency and throughput. Only reads."""
    from shardwise.tools.bench import measure, plotter

    save = plotter(plot) if plot else None
    most = parse_size(max_bytes, "--max-bytes")
    found = measure(url, account.storage_options(url), most, seconds)
    if as_json:
        click.echo(json.dumps(found.to_json(), indent=2, allow_nan=False))
    else:
        _show(found)
    if save:
        save(found)


def _show(found: "Measurement") -> None:
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Column, Table

    console = Console(markup=False, highlight=False)
    latency, plan = found.latency, found.conclusions
    spread = ", ".join(f"p{p} {_ms(latency.first_byte(p))}" for p in (50, 95, 99))
    click.echo(f"{found.url}, reading from {found.objects} of its objects\n")
    click.echo(
        f"First byte: {spread} ({len(latency.first_bytes)} answered, {latency.failures} failed)"
    )
    for title, steps in (("range size", found.by_size), ("concurrency", found.by_concurrency)):
        names = "Range", "At once", "Throughput", "First byte, p50", "Answered", "Failed"
        table = Table(*(Column(name, justify="right") for name in names), box=None)
        for step in steps:
            speed = f"{decimal(int(step.rate))}/s", _ms(step.first_byte(50))
            table.add_row(
                decimal(step.size),
                str(step.concurrency),
                *(speed if step.first_bytes else ("-", "-")),
                str(len(step.first_bytes)),
                str(step.failures),
            )
        click.echo(f"\nBy {title}")
        console.print(table if steps else "Time ran out; raise --seconds.")
    rate = f"{decimal(int(plan.rate))}/s" if plan.rate else "a rate not yet known"
    click.echo(
        f"\nThe planner takes the link for {_ms(plan.latency)} and {rate}, and so will\n"
        f"  merge ranges across gaps of up to {decimal(plan.gap)}\n"
        f"  split a long read into requests of about {decimal(plan.longest)}\n"
        f"  send a read again after {_ms(plan.hedge_after)} without a first byte\n"
        f"  allow {plan.limit} requests at once, and adapt from there"
    )


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms"
