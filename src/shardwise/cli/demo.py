"""`shardwise demo`."""

import asyncio
import os

import click

from shardwise.format.summary import shape_text, size_text


@click.command()
def demo() -> None:
    """Read a sample array over a slow loopback link."""
    from shardwise.tools.demo import CHUNKS, LATENCY, SHAPE, SHARDS, run

    click.echo(
        f"A volume of {shape_text(SHAPE)}, in shards of {shape_text(SHARDS)} and chunks of "
        f"{shape_text(CHUNKS)},\nserved on 127.0.0.1 with {LATENCY * 1000:.0f} ms added to "
        "every request.\n"
    )
    os.environ["no_proxy"] = "127.0.0.1"  # a proxy could not reach the sample
    steps = asyncio.run(run())
    click.secho(f"{'read':<28}{'requests':>10}{'bytes':>12}{'time':>10}", bold=True)
    for name, requests, size, seconds in steps:
        click.echo(f"{name:<28}{requests:>10}{size_text(size):>12}{seconds * 1000:>7.0f} ms")
    click.echo(
        "\nAll values are right. The bytes include gaps that cost less time than another request."
        "\nNext, on data of your own: shardwise info URL"
    )
