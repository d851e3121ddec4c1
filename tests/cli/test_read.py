import numpy as np
import pytest
import zarr

from shardwise.tools import read

VALUES = np.arange(20 * 6 * 8, dtype="i4").reshape(20, 6, 8)


@pytest.fixture
def source(tmp_path):
    zarr.create_array(tmp_path / "a", data=VALUES, chunks=(5, 3, 4), shards=(10, 6, 8))
    return tmp_path / "a"


@pytest.mark.parametrize("in_memory", [0, 1 << 20])
@pytest.mark.parametrize(
    ("text", "selection"),
    [
        ("10:20,:,5", np.s_[10:20, :, 5]),
        (" [::-3, ..., [7, 0]] ", np.s_[::-3, ..., [7, 0]]),
        ("-1,2,3", np.s_[-1, 2, 3]),
        ("4:4", np.s_[4:4]),
        ("", ...),
    ],
)
def test_saving(cli, source, monkeypatch, text, selection, in_memory):
    monkeypatch.setattr(read, "MOST_IN_MEMORY", in_memory)
    assert cli("read", source, "--select", text, "-o", "out.npy").status == 0
    np.testing.assert_array_equal(np.load("out.npy"), VALUES[selection], strict=True)
    assert sorted(path.name for path in source.parent.iterdir()) == ["a", "out.npy"]


def test_printing(cli, source):
    assert cli("read", source, "--select", "1,:2") == (0, f"{VALUES[1, :2]}\n", "")


def test_strings_are_saved_without_pickles(cli):
    zarr.create_array("text", shape=(2,), dtype=str)[:] = ["a", "größer"]
    cli("read", "text", "-o", "out.npy")
    assert np.load("out.npy").tolist() == ["a", "größer"]


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
def test_bytes_that_would_lose_their_last_zeros_are_not_saved(cli, tmp_path):
    array = zarr.create_array("blobs", shape=(2,), dtype="variable_length_bytes")
    array[:] = np.array([b"a", b"b\0"], object)
    cli("read", "blobs", "-o", "out.npy").refused("end in a zero")
    assert not (tmp_path / "out.npy").exists()


@pytest.mark.usefixtures("steady")
def test_explaining_fetches_no_chunks_unless_there_is_an_output(cli, source, server):
    server.load(source, "data")
    arguments = "read", server.http()[0], "--select", "0", "--explain"
    assert cli(*arguments).out.startswith("4 chunks (0 absent) in 1 shards")
    assert [(r.key, r.range) for r in server.log[1:]] == [("data/c/0/0/0", (-132, None))]
    assert cli(*arguments, "-o", "out.npy").out.startswith("4 chunks")
    np.testing.assert_array_equal(np.load("out.npy"), VALUES[0])


@pytest.mark.parametrize("in_memory", [0, 1 << 20])
def test_a_failed_read_leaves_the_old_file(cli, source, tmp_path, monkeypatch, in_memory):
    monkeypatch.setattr(read, "MOST_IN_MEMORY", in_memory)
    (tmp_path / "out.npy").write_text("old")
    (source / "c/1/0/0").write_bytes(bytes(500))
    cli("read", source, "-o", "out.npy").refused("c/1/0/0: damaged")
    assert (tmp_path / "out.npy").read_text() == "old"
    assert len([*tmp_path.iterdir()]) == 2


def test_mistakes(cli, source):
    cli("read", source, "--select", "20").refused("out of bounds")
    cli("read", source, "--select", "1,1,1,1").refused("too many indices")
    cli("read", source, "--select", "1;2").refused("'1;2'")
    cli("read", source, "-o", "out.csv").refused("*.npy")
    cli("read", source, "-o", "no/out.npy").refused("no folder")
    zarr.create_group("g").create_array("vast", shape=(10**9, 10**9), dtype="u1", chunks=(9, 9))
    cli("read", "g").refused("its arrays: vast")
    cli("read", "g/vast").refused("too much to print")
    cli("read", "g/vast", "-o", "out.npy").refused("is free")


@pytest.mark.parametrize("command", ["read", "info"])
def test_cloud_flags(cli, source, server, monkeypatch, tmp_path, command):
    def signatures(url, *flags):
        assert cli(command, url, "--endpoint", server.address, *flags).status == 0
        return {request.signature for request in server.take_log()}

    server.load(source, "data")
    keys = tmp_path / "credentials"
    keys.write_text("[lab]\naws_access_key_id = labkey\naws_secret_access_key = labsecret\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    signed = signatures(server.s3()[0], "--profile", "lab", "--region", "eu-north-1")
    assert signed and all("=labkey/" in it and "/eu-north-1/s3/" in it for it in signed)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert signatures(server.s3()[0], "--anonymous") == {""}
    assert signatures(server.gcs()[0], "--anonymous") == {""}
    cli(command, server.s3()[0], "--endpoint", server.address, "--profile", "typo").refused("typo")
