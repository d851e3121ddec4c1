import pytest

from tests.trust.killing import OPERATIONS, kill_once

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


@pytest.mark.parametrize("seed", range(len(OPERATIONS)), ids=[*OPERATIONS])
def test_a_kill_on_disk_leaves_nothing_wrong(seed):
    assert kill_once(seed)


@pytest.mark.parametrize("name", ["replace", "append", "shrink"])
def test_a_kill_in_a_bucket_leaves_nothing_wrong(name, minio, s3_server, short_lease):
    assert kill_once([*OPERATIONS].index(name), s3_server)
