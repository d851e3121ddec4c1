import contextlib
from collections import Counter

import pytest

from shardwise import ShardwiseError
from tests.trust.lives import Remakes
from tests.trust.model import LostWriteError, WrongMetadataError, WrongReadError
from tests.trust.simulation import KINDS, kind_of, simulate
from tests.trust.whole_model import WrongArrayError

EVENTS = {
    "cells": "read read_many write",
    "growth": "append overwrite read refresh resize set_attribute shrink write",
    "regions": "resize_and_write set_attribute",
    "nodes": "annotate came-second consolidate create require",
    "loops": "damage read refresh scroll write",
    "stream": "append met-a-rival stream write",
    "lives": """append delete killed read refused-with-GoneError refused-with-OutdatedError reopen
        replace resize stalled stream write write_in_batch""",
    "lives-bucket": "copy",
    "loops-bucket": "bytes-ahead bytes-from-disk bytes-from-memory trusted",
    "bucket": "delay lost-a-swap lost-reply refusal reset short-body throttle",
    "disk": """disk-full found-the-folder-locked found-the-name-taken with-O_TMPFILE
        without-O_TMPFILE""",
    "cells-bucket": "cached delete hedges multipart replaced-under-a-read",
}


def seeds(kind, count):
    return [seed for seed in range(count * len(KINDS)) if kind_of(seed) == kind]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_the_promises_hold_under_faults(kind):
    seen = sum(map(simulate, seeds(kind, 60)), Counter())
    expected = " ".join(EVENTS.get(part, "") for part in [kind, *kind.split("-")]).split()
    assert {event.replace(" ", "-") for event in seen} >= {"cancelled", "failed", *expected}
    assert seen["failed"] < 0.15 * seen["succeeded"]
    assert seen["runs without a failure"] >= 5


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_gives_the_same_run_again(kind):
    for seed in seeds(kind, 3):
        assert simulate(seed) == simulate(seed)


@pytest.mark.parametrize(
    ("kind", "without", "objection", "words"),
    [
        ("cells-bucket", "swaps", LostWriteError, "held"),
        ("cells-bucket", "pins", WrongReadError, "was read as"),
        ("cells-disk", "links", LostWriteError, "held"),
        ("cells-disk", "locks", LostWriteError, "held"),
        ("growth-bucket", "swaps", LostWriteError, "appended at"),
        ("growth-disk", "locks", LostWriteError, "appended at"),
        ("loops-bucket", "pins", WrongReadError, "was read as"),
        ("stream-bucket", "swaps", LostWriteError, "appended at"),
        ("nodes-bucket", "swaps", LostWriteError, "is lost at tick"),
        ("nodes-bucket", "swaps", WrongMetadataError, "consolidated"),
        ("nodes-disk", "links", LostWriteError, "made at"),
        ("lives-bucket", "checks", WrongReadError, "was read as"),
        ("lives-disk", "last checks", WrongArrayError, "chunks of no array"),
        ("lives-bucket", "claims", WrongArrayError, "no call explains"),
        ("lives-disk", "takeovers", WrongArrayError, "no call explains"),
        ("lives-disk", "withdrawal", WrongArrayError, "no call explains"),
        ("lives-bucket", "withdrawal of copies", WrongArrayError, "consolidated copy shows"),
        ("lives-bucket", "grace", WrongReadError, "was read as"),
        ("lives-disk", "recovery", LostWriteError, "neither the old array nor the new"),
        ("lives-bucket", "erasing", WrongArrayError, "no call explains"),
        ("lives-bucket", "fence", WrongArrayError, "no call explains"),
    ],
)
@pytest.mark.slow
def test_the_model_objects_when_a_guard_is_switched_off(kind, without, objection, words):
    objections = []
    for seed in seeds(kind, 1000):
        # Other harm comes first in some runs, such as a mixture that does not even decode.
        with contextlib.suppress(AssertionError, ValueError, ShardwiseError):
            try:
                simulate(seed, without)
            except objection as error:
                objections += [seed] * (words in str(error))
        if objections:
            break
    assert objections


def test_the_model_objects_to_the_gaps_of_an_array_that_is_made_again():
    with pytest.raises(WrongReadError, match="was read as"):
        for seed in seeds("lives-disk", 300)[20:]:
            simulate(seed, "gaps", Remakes)
    assert simulate(seed, None, Remakes)["keep_reading"]
