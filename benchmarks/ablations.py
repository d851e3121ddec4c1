"""Each mechanism switched off from outside. The product has no such switches."""

from unittest import mock

from shardwise.plan.ranges import merge

READER = "shardwise.aio.remote_reader.RemoteReader"
LIMITER = "shardwise.traffic.limiter.Limiter"


def _nothing(*_) -> None:
    pass


PATCHES = {
    "no-merging": {
        "shardwise.aio.remote_reader.merge": lambda starts, stops, _, longest: merge(
            starts, stops, -1, longest
        )
    },
    "no-splitting": {"shardwise.traffic.link.Link.longest": lambda *_: 1 << 40},
    "no-whole-shard": {
        f"{READER}._first_length": lambda reader, *_: reader._objects.sharding.index_size
    },
    "no-limit": {f"{LIMITER}.note_first_byte": _nothing, f"{LIMITER}.note_refusal": _nothing},
    "no-hedging": {"shardwise.traffic.hedge.Hedger.race": lambda _, send, *__: send()},
    "no-index-cache": {f"{READER}._remember": _nothing},
}


def switch_off(name: str) -> None:
    """For the rest of the process. Raises if the product no longer has a patched name."""
    for target, replacement in PATCHES[name].items():
        mock.patch(target, replacement).start()
