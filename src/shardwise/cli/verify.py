"""`shardwise verify`."""

import click

from shardwise.cli.options import Account, account_options
from shardwise.cli.reporting import byte_bar, logging_at, printable


@click.command()
@click.argument("url")
@click.option(
    "--against",
    metavar="SOURCE",
    help="Compare members, attributes and every value with those of this hierarchy.",
)
@account_options
def verify(url: str, against: str | None, account: Account) -> None:
    """Decode every chunk and name each damaged shard, or compare a copy with its source."""
    if against is None:
        _check(url, account)
    else:
        _compare(url, against, account)


def _compare(url: str, against: str, account: Account) -> None:
    from shardwise.tools.comparison import compare

    source, copy = account.source_and_copy(against, url)
    with logging_at("WARN"), byte_bar() as advance:
        found = compare(copy, source, advance)
    for problem in found.problems:
        click.echo(printable(problem))
    if found.problems:
        raise click.ClickException(
            f"problems found: {len(found.problems):,}; arrays with equal values: {found.arrays:,}"
        )
    click.echo(f"Equal: the members, their attributes, and every value of {found.arrays:,} arrays.")
    for what in found.left_out:
        click.echo(f"Not compared: {printable(what)}.")


def _check(url: str, account: Account) -> None:
    from shardwise.tools.verify import verify as check

    with logging_at("WARN"), byte_bar() as advance:
        found = check(url, account.storage_options(url), advance)
    for problem in found.problems:
        click.echo(printable(problem))
    sound = f"{found.chunks:,} chunks in {found.objects:,} objects of {found.arrays:,} arrays"
    if found.problems:
        raise click.ClickException(f"problems found: {len(found.problems):,}; decoded {sound}")
    if found.unchecked:
        click.echo(
            f"Decoded {sound}. The metadata of {found.unchecked:,} of them names no checksum, so "
            "a changed byte may not show; --against compares them with another copy."
        )
    else:
        click.echo(f"No damage: decoded {sound}.")
    if not found.is_listed:
        click.echo("Not checked: members that no metadata names, since the host lists nothing.")
