"""`shardwise levels`."""

import click

from shardwise.cli.options import Account, writer_options
from shardwise.cli.reporting import byte_bar, logging_at, printable
from shardwise.format.summary import count_text, shape_text


@click.command()
@click.argument("url")
@click.option(
    "--levels",
    "count",
    metavar="auto|N",
    default="auto",
    help="N levels in all, or with auto (the default) until a plane fits one chunk.",
)
@click.option(
    "--labels",
    is_flag=True,
    help="The values are labels, so levels take the most frequent one and not the mean.",
)
@click.option("--max-memory", metavar="SIZE", default="512MiB", show_default=True)
@writer_options
def levels(url: str, count: str, labels: bool, max_memory: str, account: Account) -> None:
    """Add the levels that an OME-Zarr image or plate lacks, in place."""
    from shardwise.conversion.in_place import AddingLevels
    from shardwise.conversion.survey import node_at

    with logging_at("INFO"):
        adding = AddingLevels(node_at(url, account.storage_options(url)), count, labels, max_memory)
        with byte_bar() as advance:
            added = adding.run(lambda done: advance(done, adding.total_work))
    for level in added:
        click.echo(printable(f"{level.path}  {shape_text(level.shape)}"))
    done = f"got {count_text(len(added), 'level')}" if added else "has its levels already"
    click.echo(printable(f"{adding.target.url} {done}"))
