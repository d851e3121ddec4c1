"""`shardwise convert` and `shardwise verify`."""

import subprocess
import sys

import pytest
import zarr
from click.testing import CliRunner

import shardwise
from shardwise.cli import commands
from tests.conversion.helpers import assert_holds, counting, image, inner_codecs, run


def invoke(*words):
    result = CliRunner().invoke(commands, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_a_command_line_of_zarr2zarr(src, dst, tmp_path):
    (values,) = image(src, "tczyx", [(1, 2, 3, 20, 20)], (1, 1, 1, 8, 8))
    flags = "--shard=1,1,4,4096,4096 --compression gzip --compression=crc32 --debug"
    assert "debug: " in invoke("convert", src, dst, *flags.split()).stderr
    assert [codec["name"] for codec in inner_codecs(dst / "0")] == ["bytes", "gzip", "crc32c"]
    back = invoke("convert", "--log-level", "off", dst, tmp_path / "back", "--write-v2")
    assert back.output == ""
    assert_holds(tmp_path / "back/0", values)


def test_dry_run(src, dst):
    image(src, "yx", [(40, 40), (20, 20)], (8, 8))
    lines = invoke("convert", src, dst, "--dry-run", "--shard", "SUPERCHUNK").stdout.splitlines()
    assert [line.split() for line in lines[1:]] == [
        ["0", "40,40", "8,8", "16,16", "9", "copied", "1", "MiB"],
        ["1", "20,20", "8,8", "16,16", "4", "copied", "1", "MiB"],
    ]
    assert not dst.exists()


def test_a_mistake_gets_one_line(src, dst):
    result = run("convert", src, dst)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and f"{src}: no Zarr" in result.stderr


def test_progress_ends_at_one(src, dst):
    image(src, "yx", [(40, 40), (20, 20)], (8, 8))
    shares = []
    shardwise.convert(src, dst, chunk="5,5", shard="10,10", progress=shares.append)
    # Either level may be the first to finish.
    assert shares == sorted(shares) and shares[0] < 0.9 and shares[-2] == pytest.approx(1)


def test_importing_leaves_the_converter_out():
    code = "import sys, shardwise.cli; assert 'shardwise.conversion' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_verify_names_each_damaged_shard(dst, server):
    group, values = shardwise.create_group(dst), counting((16, 16))
    codecs = ["zstd", "crc32c"]
    group.create_array("g/a", data=values, chunks=(4, 4), shards=(8, 8), compressors=codecs)
    group.create_array("plain", data=values, chunks=(8, 8), shards=None)
    group.create_array("torn", data=values)
    shardwise.consolidate_metadata(dst)
    assert "21 chunks in 9 objects of 3 arrays" in invoke("verify", dst).stdout
    damage = {
        "g/a/c/0/0": lambda data: data[:-1],
        "g/a/c/0/1": lambda data: b"",
        "g/a/c/1/0": lambda data: data[:20] + bytes([data[20] ^ 1]) + data[21:],
        "plain/c/1/1": lambda data: data[:-3],
        "torn/zarr.json": lambda data: data[:9],
    }
    for key, spoil in damage.items():
        (dst / key).write_bytes(spoil((dst / key).read_bytes()))
    result = run("verify", dst)
    assert result.returncode == 1
    named = [line.partition(": ")[0] for line in result.stdout.splitlines()]
    assert named == [f"{dst}/{key}" for key in damage]
    server.load(dst, "data")
    for url, options in (server.http(), server.s3()):
        named = [
            line.partition(": ")[0]
            for line in shardwise.verify(url, storage_options=options).problems
        ]
        assert named == [f"{url}/{key}" for key in damage]


def test_no_damage_is_said_only_with_checksums(src, dst):
    zarr.create_array(src, data=counting((8,)), compressors=None)
    verdict = invoke("verify", src).stdout
    assert "No damage" not in verdict and "no checksum" in verdict
    shardwise.convert(src, dst, compression="zstd")
    assert invoke("verify", dst).stdout.startswith("No damage")


def test_verify_names_consolidated_metadata_that_would_misread(src):
    shardwise.create_group(src).create_array("a", data=counting((8,)))
    shardwise.consolidate_metadata(src)
    zarr.open_array(src / "a").resize((4,))
    assert "consolidated metadata for 'a'" in shardwise.verify(src).problems[0]


@pytest.mark.parametrize("spoiled", [b"a loose file", bytes(range(20, 30))])
def test_a_flipped_bit_that_only_the_zips_checksum_shows(src, dst, tmp_path, spoiled):
    shardwise.create_array(src, data=counting((200,), "u1"), chunks=100, compressors=None)
    (src / "notes.txt").write_bytes(b"a loose file")
    shardwise.convert(src, file := tmp_path / "a.zip", verify=True)
    file.write_bytes(file.read_bytes().replace(spoiled, spoiled[:-1] + b"\0"))
    assert len(shardwise.verify(file).problems) == 1
    with pytest.raises(shardwise.CorruptDataError, match="checksum"):
        shardwise.convert(file, dst)
