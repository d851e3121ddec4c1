"""`shardwise convert`. It takes the flags of zarr2zarr."""

import math
import time
from typing import TYPE_CHECKING

import click

from shardwise.cli.options import Account, account_options, token_option
from shardwise.cli.reporting import LOG_LEVELS, byte_bar, logging_at, printable

if TYPE_CHECKING:
    from shardwise.conversion.convert import ConvertedArray


@click.command()
@click.argument("source")
@click.argument("destination")
@click.option(
    "--variable",
    metavar="NAME",
    multiple=True,
    help="Copy only this array or group, with its coordinates; repeated or with commas.",
)
@click.option(
    "--chunk",
    metavar="SHAPE",
    help="Such as 1,64,64 or time=-1,lat=10, where -1 is the whole axis. [default: the source's]",
)
@click.option(
    "--shard",
    metavar="SHAPE|WORD",
    default="auto",
    help="A shape as for --chunk, auto (the default), none, SINGLE (one shard an array), "
    "CHUNK (one chunk a shard) or SUPERCHUNK (two chunks along each axis).",
)
@click.option(
    "--compression",
    metavar="NAMES",
    multiple=True,
    help="none, gzip, zstd, blosc, crc32, or with a level as in zstd:9; repeated or with commas. "
    "[default: the source's]",
)
@click.option(
    "--levels",
    metavar="auto|N",
    help="Make a multiscale OME-Zarr image of N levels in all, or add those that an image lacks.",
)
@click.option(
    "--labels",
    is_flag=True,
    help="The values are labels, so levels take the most frequent one and not the mean.",
)
@click.option("--write-v2", is_flag=True, help="Write Zarr v2 and OME-Zarr 0.4.")
@click.option("--resume", is_flag=True, help="Finish a conversion that was cut short.")
@click.option(
    "--overwrite",
    is_flag=True,
    help="Replace the Zarr at DESTINATION. With --update, take it for a copy whatever it holds.",
)
@click.option("--update", is_flag=True, help="Bring a copy level with its source, or make it.")
@click.option("--verify", is_flag=True, help="Compare the decoded values with the source's.")
@click.option("--dry-run", is_flag=True, help="Print each array's layout, and write nothing.")
@click.option("--max-memory", metavar="SIZE", default="512MiB", show_default=True)
@click.option("--scheduler", metavar="ADDRESS", help="Run on this dask.distributed cluster.")
@click.option(
    "--log-level",
    "--debug",
    type=click.Choice([*LOG_LEVELS], case_sensitive=False),
    is_flag=False,
    flag_value="DEBUG",
    default="INFO",
    help="INFO by default; DEBUG if no level follows.",
)
@token_option("source")
@account_options
def convert(
    source: str,
    destination: str,
    variable: tuple[str, ...],
    chunk: str | None,
    shard: str,
    compression: tuple[str, ...],
    levels: str | None,
    labels: bool,
    write_v2: bool,
    resume: bool,
    overwrite: bool,
    update: bool,
    verify: bool,
    dry_run: bool,
    max_memory: str,
    scheduler: str | None,
    log_level: str,
    account: Account,
) -> None:
    """Convert Zarr v2, v3 or OME-Zarr to sharded Zarr v3.

    A DESTINATION that ends in .zip or .ozx becomes one file.
    """
    from shardwise.conversion.convert import Conversion
    from shardwise.conversion.options import ConvertOptions
    from shardwise.conversion.steps import Flags, Step
    from shardwise.conversion.variables import parse_variables
    from shardwise.format.summary import count_text

    began = time.monotonic()
    options = ConvertOptions.parse(chunk, shard, compression, write_v2, levels, labels)
    stores = account.source_and_copy(source, destination)
    with logging_at(log_level) as log:
        flags = Flags(resume, overwrite, verify, dry_run, update)
        conversion = Conversion(
            *stores, options, flags, max_memory, parse_variables(variable or None)
        )
        if dry_run:
            _print_table(conversion.describe())
            conversion.dry_run()
            return
        with byte_bar(log.isEnabledFor(LOG_LEVELS["INFO"])) as advance:
            conversion.run(scheduler, lambda done: advance(done, conversion.total_work))
        state = "is complete" if Step.WRITE in conversion.steps else "was complete already"
        amount = f"{conversion.total_bytes / 1e6:,.1f} MB of values"
        if updated := conversion.update:
            state = "is up to date"
            written = count_text(updated.written, "object")
            amount = f"{written} written and {updated.deleted:,} deleted"
        log.info(
            "%s %s%s%s: %s in %.1f s",
            stores[1].url,
            state,
            ", and equal to the source" * (verify and not conversion.kept),
            ", as far as the source's metadata names its members" * (not conversion.is_listed),
            amount,
            time.monotonic() - began,
        )


def _print_table(arrays: "list[ConvertedArray]") -> None:
    def sides(shape: tuple[int, ...] | None) -> str:
        return "none" if shape is None else ",".join(map(str, shape)) or "()"

    rows = [("array", "shape", "chunks", "shards", "objects", "chunks are", "memory each")]
    rows += [
        (
            printable(array.path) or "/",
            sides(array.shape),
            sides(array.chunks),
            sides(array.shards),
            f"{array.objects:,}",
            "copied" if array.repacked else "encoded",
            f"{math.ceil(array.memory / 2**20):,} MiB",
        )
        for array in arrays
    ]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
