"""The `shardwise` command. A mistake gets one line and a non-zero exit, never a traceback."""

import os
import sys

import click

from shardwise import ShardwiseError, __version__
from shardwise.cli.bench import bench
from shardwise.cli.convert import convert
from shardwise.cli.demo import demo
from shardwise.cli.info import info
from shardwise.cli.levels import levels
from shardwise.cli.read import read
from shardwise.cli.reporting import printable
from shardwise.cli.serve import serve
from shardwise.cli.verify import verify


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def commands() -> None:
    """Sharded Zarr arrays on S3, GCS, Azure, HTTP and local disk."""


commands.add_command(bench)
commands.add_command(convert)
commands.add_command(demo)
commands.add_command(info)
commands.add_command(levels)
commands.add_command(read)
commands.add_command(serve)
commands.add_command(verify)


def main() -> None:
    os.environ.setdefault("ICECHUNK_LOG", "error")  # it warns about commits, and we make none
    try:
        sys.exit(commands.main(prog_name="shardwise", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted", 130)
    except (ShardwiseError, OSError, IndexError, MemoryError) as error:
        _fail(str(error) or "out of memory", 1)


def _fail(message: str, status: int) -> None:
    click.echo(f"shardwise: {printable(' '.join(message.splitlines()))}", err=True)
    sys.exit(status)
