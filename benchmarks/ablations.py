"""Each mechanism switched off from outside. The product has no such switches."""

from unittest import mock

from shardwise.plan.ranges import merge

LIMITER = "shardwise.traffic.limiter.Limiter"


def _nothing(*_) -> None:
    pass


PATCHES = {
    "no-merging": {
        "shardwise.traffic.batching.merge": lambda starts, stops, _, longest: merge(
            starts, stops, -1, longest
        )
    },
    "no-splitting": {"shardwise.traffic.link.Link.longest": lambda *_: 1 << 40},
    "no-whole-shard": {"shardwise.source.first_request.LARGEST_WHOLE": -1},
    "no-limit": {f"{LIMITER}.note_first_byte": _nothing, f"{LIMITER}.note_refusal": _nothing},
    "no-hedging": {
        "shardwise.traffic.hedge.Hedger.race": lambda _, send, *arguments: send(*arguments)
    },
    "no-index-cache": {"shardwise.source.source.Source._remember": _nothing},
}


def switch_off(name: str) -> None:
    """For the rest of the process. Raises if the product no longer has a patched name."""
    for target, replacement in PATCHES[name].items():
        mock.patch(target, replacement).start()
