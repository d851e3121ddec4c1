"""`shardwise verify`."""

import click

from shardwise.cli.options import Account, account_options
from shardwise.cli.reporting import byte_bar, logging_at


@click.command()
@click.argument("url")
@account_options
def verify(url: str, account: Account) -> None:
    """Decode every chunk, and name each damaged shard."""
    from shardwise.tools.verify import verify as check

    with logging_at("WARN"), byte_bar() as advance:
        found = check(url, account.storage_options(url), advance)
    for problem in found.problems:
        click.echo(problem)
    sound = f"{found.chunks:,} chunks in {found.objects:,} objects of {found.arrays:,} arrays"
    if found.problems:
        raise click.ClickException(f"problems found: {len(found.problems):,}; decoded {sound}")
    click.echo(f"No damage: decoded {sound}.")
