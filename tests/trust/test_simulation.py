import pytest

from tests.trust.model import LostWriteError, WrongReadError
from tests.trust.simulation import simulate, simulate_all

EVENTS = """cached cancelled delay delete failed hedges multipart reads refusal reset throttle
writes short-body lost-reply lost-a-swap replaced-under-a-read"""


def test_the_promises_hold_under_faults():
    seen = simulate_all(range(250))
    assert {event.replace(" ", "-") for event in +seen} >= {*EVENTS.split()}
    assert seen["failed"] < 0.05 * (seen["reads"] + seen["writes"])


def test_without_compare_and_swap_writes_are_lost():
    with pytest.raises(LostWriteError):
        for seed in range(50):
            simulate(seed, swaps=False)


def test_without_version_pinning_reads_are_wrong():
    with pytest.raises(WrongReadError):
        for seed in range(50):
            try:
                simulate(seed, pins=False)
            except (ValueError, LostWriteError):
                continue  # a mixture that does not even decode, or that a partial write stored
