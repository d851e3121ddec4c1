"""Keeps the machine's load out of which requests are made, so that tests may count them.

A slow answer is otherwise asked for twice, and makes the link seem far, which changes the ranges.
Run as a script, this is the `shardwise` command without hedging.
"""

import contextlib
from unittest import mock

from shardwise.traffic.hedge import Hedger
from shardwise.traffic.link import Link

LOOPBACK = 0.001  # seconds to the first byte on an idle machine


def no_hedging():
    return mock.patch.object(Hedger, "race", lambda _, send, *arguments: send(*arguments))


@contextlib.contextmanager
def steady_link(server):
    """Clients see only the server's set latency, until it is told to fail at random."""
    first_byte, end_body, inject = Link.note_first_byte, Link.end_body, server.inject_randomly

    def note_set_latency(link, seconds):
        first_byte(link, min(seconds, server.latency + LOOPBACK))

    def end_untimed(link, body, complete):
        end_body(link, body, complete=False)

    def inject_randomly(*args, **options):
        patches.close()  # nothing exact can be counted now, and hedges belong among the faults
        inject(*args, **options)

    with contextlib.ExitStack() as patches:
        patches.enter_context(no_hedging())
        patches.enter_context(mock.patch.object(Link, "note_first_byte", note_set_latency))
        patches.enter_context(mock.patch.object(Link, "end_body", end_untimed))
        server.inject_randomly = inject_randomly
        yield


if __name__ == "__main__":
    from shardwise.cli import main

    with no_hedging():
        main()
