"""What is kept for each set of credentials."""

import psutil

from shardwise.store import sharing
from tests.store.helpers import DATA, backend, fetch, until


def connections(server):
    """The local ports of this process's open connections to the server."""
    port = int(server.address.rpartition(":")[2])
    found = psutil.Process().net_connections()
    return {each.laddr.port for each in found if each.raddr and each.raddr.port == port}


async def test_connections_of_past_tokens_are_closed_and_those_in_use_are_kept(server):
    server.put("data/k", DATA)
    in_use = backend(server.s3())
    assert await fetch(*in_use) == DATA
    [first] = connections(server)
    for token in range(4 * sharing.SPARE):
        assert await fetch(*backend(server.s3(), token=str(token))) == DATA
    await until(lambda: len(connections(server)) <= sharing.SPARE + 2)
    assert first in connections(server)


async def test_stores_opened_one_after_another_share_a_connection(server):
    server.put("data/k", DATA)
    seen = set()
    for _ in range(20):
        assert await fetch(*backend(server.s3())) == DATA
        seen |= connections(server)
    assert 1 <= len(seen) < 5  # a request may begin before the last one's connection is free
