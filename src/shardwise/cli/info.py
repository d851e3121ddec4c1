"""`shardwise info`."""

import json
from collections.abc import Iterator
from typing import Any

import click

from shardwise.cli.options import Account, account_options, token_option
from shardwise.cli.reporting import printable
from shardwise.format.summary import shape_text, size_text

LONGEST_ATTRIBUTES = 200  # characters


@click.command()
@click.argument("url")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with all attributes.")
@click.option("--no-sizes", is_flag=True, help="Read metadata only; list no chunks or shards.")
@token_option("url")
@account_options
def info(url: str, as_json: bool, no_sizes: bool, account: Account) -> None:
    """Show the tree, layout and stored size of an array or a group."""
    from shardwise.tools.info import describe

    report = describe(url, account.storage_options(url), sizes=not no_sizes)
    if as_json:
        # Attributes may hold NaN, which strict JSON has no number for.
        click.echo(json.dumps(json.loads(json.dumps(report), parse_constant=str), indent=2))
        return
    for line in _tree(report["url"], report):
        click.echo(printable(line))


def _tree(name: str, node: dict[str, Any]) -> Iterator[str]:
    kind = node["node_type"]
    yield f"{name}  ({kind}, Zarr v{node['zarr_format']})" if kind else name
    facts = _array_facts(node) if kind == "array" else {}
    if attributes := node.get("attributes"):
        text = json.dumps(attributes, ensure_ascii=False)
        facts["attributes"] = text[:LONGEST_ATTRIBUTES] + "..." * (len(text) > LONGEST_ATTRIBUTES)
    facts["problem"] = node["problem"]
    yield from (f"  {label:<12}{text}" for label, text in facts.items() if text)
    for child_name, child in (node.get("members") or {}).items():
        yield from (f"  {line}" for line in _tree(child_name, child))


def _array_facts(node: dict[str, Any]) -> dict[str, str]:
    facts = {
        "shape": f"{shape_text(node['shape'])} ({size_text(node['nbytes'])})",
        "dimensions": ", ".join(name or "-" for name in node["dimension_names"] or ()),
        "type": f"{node['dtype']}, fill value {json.dumps(node['fill_value'])}",
        "shards": "none" if node["shards"] is None else shape_text(node["shards"]),
        "chunks": shape_text(node["chunks"]),
        "codecs": ", ".join(node["codecs"]) or "none",
    }
    if node["chunk_grid"] != "regular":
        facts["shards" if node["shards"] else "chunks"] += " at most, on a rectilinear grid"
    if stored := node["stored"]:
        facts["stored"] = (
            f"{size_text(stored['bytes'])} in {stored['objects']:,} of "
            f"{stored['possible_objects']:,} {'chunks' if node['shards'] is None else 'shards'}"
        )
        if (fullness := stored["shard_fullness"]) is not None:
            sampled = stored["shards_sampled"]
            which = f"{sampled} sampled" if sampled < stored["objects"] else "the stored"
            facts["fullness"] = f"{which} shards hold {fullness:.1%} of their chunks"
    return facts
