"""What stores declare about themselves."""

from shardwise.store.blocking import BufferReader
from shardwise.store.contract import Store
from shardwise.store.features import Features, features_of
from shardwise.store.registry import open_backend
from tests.store.helpers import DATA, backend


def identity(url, options=None, fsync=False):
    return features_of(open_backend(url, options, fsync=fsync)[0]).identity


def test_identities_are_equal_only_where_one_store_can_write_for_the_other(server, tmp_path):
    url, options = server.s3()

    def identities():
        return [
            identity(url, options),
            identity(url, {**options, "token": "another"}),
            identity(*server.gcs()),
            identity(tmp_path),
            identity(tmp_path, fsync=True),
            identity("memory://one"),
            identity("memory://two"),
        ]

    assert identities() == identities()
    assert len({*identities()}) == 7


def test_what_each_backend_declares(server, tmp_path):
    disk, memory, s3 = (backend(p)[0] for p in [(tmp_path, {}), ("memory://a", {}), server.s3()])
    locks = {"check_conditions": disk._check_locks}
    for store, declared in [
        (disk, {"streams_conditional_writes": True, "blocking": disk, "disk": disk} | locks),
        (memory, {"blocking": memory, "process_local": True}),
        (
            s3,
            {
                "largest_conditional_write": 5 << 30,
                "check_conditions": s3.check_conditions,
                "copy": s3.copy,
                "revives": s3._revives,
                "direct": s3,
            },
        ),
        (web := backend(server.http())[0], {"direct": web}),
    ]:
        features = features_of(store)
        assert features == Features(features.identity, features.address, **declared)


def test_a_users_store_gets_the_defaults_whatever_its_attributes():
    class Own(Store):
        read = head = write = delete = list = None
        features = ("of", "its", "own")

    store = Own()
    assert features_of(store) == Features(features_of(store).identity) != features_of(Own())


def test_a_handle_on_part_of_an_object_takes_offsets_in_the_object():
    handle, target = BufferReader(DATA[100:300], "v", start=100), bytearray(50)
    handle.read_into(250, memoryview(target))
    assert (handle.size, handle.read(120, 130), target) == (300, DATA[120:130], DATA[250:300])
