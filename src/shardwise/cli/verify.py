"""`shardwise verify`."""

import dataclasses
import json

import click

from shardwise.cli.options import Account, account_options, token_option
from shardwise.cli.reporting import byte_bar, logging_at, printable
from shardwise.format.summary import count_text
from shardwise.tools.report import Report


@click.command()
@click.argument("url")
@click.option(
    "--against",
    metavar="SOURCE",
    help="Compare members, attributes and every value with those of this hierarchy.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@token_option("url", "against")
@account_options
def verify(url: str, against: str | None, as_json: bool, account: Account) -> None:
    """Decode every chunk and name each damaged shard, or compare a copy with its source."""
    from shardwise.conversion.survey import node_at
    from shardwise.tools.comparison import compare
    from shardwise.tools.damage import find_damage

    with logging_at("WARN"), byte_bar() as advance:
        if against is None:
            found = find_damage(node_at(url, account.storage_options(url)), advance)
        else:
            source, copy = account.source_and_copy(against, url)
            found = compare(copy, source, advance)
    if as_json:
        click.echo(json.dumps({"ok": found.ok} | dataclasses.asdict(found), indent=2))
        raise click.exceptions.Exit(0 if found.ok else 1)
    for problem in found.problems:
        click.echo(printable(problem))
    (_sum_up_check if against is None else _sum_up_comparison)(found)


def _sum_up_comparison(found: Report) -> None:
    if found.problems:
        raise click.ClickException(
            f"problems found: {len(found.problems):,}; arrays with equal values: {found.arrays:,}"
        )
    arrays = count_text(found.arrays, "array")
    click.echo(f"Equal: the members, their attributes, and every value of {arrays}.")
    for what in found.left_out:
        click.echo(f"Not compared: {printable(what)}.")


def _sum_up_check(found: Report) -> None:
    chunks, objects = count_text(found.chunks, "chunk"), count_text(found.objects, "object")
    sound = f"{chunks} in {objects} of {count_text(found.arrays, 'array')}"
    if found.problems:
        raise click.ClickException(f"problems found: {len(found.problems):,}; decoded {sound}")
    if found.without_checksum:
        click.echo(
            f"Decoded {sound}. The metadata of {found.without_checksum:,} of them names no "
            "checksum, so a changed byte may not show; --against compares them with another copy."
        )
    else:
        click.echo(f"No damage: decoded {sound}.")
    for what in found.left_out:
        click.echo(f"Not checked: {what}.")
