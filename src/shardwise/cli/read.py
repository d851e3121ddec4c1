"""`shardwise read`."""

import sys
from pathlib import Path

import click

from shardwise import open_array
from shardwise.cli.options import Account, account_options, token_option
from shardwise.format.summary import shape_text, size_text
from shardwise.plan.text import parse_selection


@click.command()
@click.argument("url")
@click.option("--select", default="", help="As in NumPy, such as '10:20,:,5'. Default: all.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save to this .npy file instead of printing.",
)
@click.option("--explain", is_flag=True, help="Print the plan; without -o, fetch no chunks.")
@token_option("url")
@account_options
def read(url: str, select: str, output: Path | None, explain: bool, account: Account) -> None:
    """Print a selection from an array, or save it."""
    from shardwise.tools.read import save, to_show

    selection, progress = parse_selection(select), sys.stderr.isatty()
    array = open_array(url, storage_options=account.storage_options(url))
    if explain:
        click.echo(array.explain(selection))
    if output:
        shape, stats = save(array, selection, output, progress), array.stats
        click.echo(
            f"{output}: {shape_text(shape)} {array.dtype}, "
            f"from {size_text(stats.bytes)} in {stats.requests:,} requests"
        )
    elif not explain:
        values = to_show(array, selection, progress)
        click.echo(repr(values) if isinstance(values, str | bytes) else str(values))
