import pytest

from tests.trust.fuzzers import FUZZERS, fuzz


@pytest.mark.parametrize("name", FUZZERS)
@pytest.mark.slow
def test_fuzzer(name):
    outcomes = fuzz(name, range(1500))
    assert min(outcomes[True], outcomes[False]) > 100
