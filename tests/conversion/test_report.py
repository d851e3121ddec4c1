import dataclasses
import json

import pytest
from click.testing import CliRunner

import shardwise
from shardwise.cli import commands
from tests.conversion.helpers import counting


def as_json(*arguments):
    done = CliRunner().invoke(commands, ["verify", *map(str, arguments), "--json"])
    return done.exit_code, json.loads(done.stdout)


def test_the_report_and_the_json_say_what_is_sound_and_what_is_not(src, dst):
    shardwise.create_array(src, data=counting((8, 8)), chunks=2, shards=4, compressors=None)
    shardwise.convert(src, dst, compression="crc32", shard=(4, 4))
    shares = []
    sound = shardwise.verify(dst, progress=shares.append)
    assert sound and sound.ok and shares == [0.25, 0.5, 0.75, 1, 1]
    assert (sound.arrays, sound.objects, sound.chunks, sound.without_checksum) == (1, 4, 16, 0)
    assert shardwise.verify(src).without_checksum == 16
    assert as_json(dst) == (0, {"ok": True} | dataclasses.asdict(sound))
    assert shardwise.verify(dst, against=src).ok

    (dst / "c/1/0").write_bytes(b"torn")
    for against in None, src:
        found = shardwise.verify(dst, against=against)
        assert not found and not found.ok and "c/1/0: damaged" in found.problems[0]
        flags = ["--against", against] if against else []
        assert as_json(dst, *flags) == (1, {"ok": False} | dataclasses.asdict(found))


def test_the_options_go_to_the_bucket_on_either_side(src, server):
    shardwise.create_array(src, data=counting((8,)))
    url, options = server.s3()
    shardwise.convert(src, url, storage_options=options)
    assert shardwise.verify(url, src, storage_options=options).arrays == 1
    assert shardwise.verify(src, url, storage_options=options).arrays == 1


def test_a_place_without_an_array_raises(tmp_path):
    with pytest.raises(shardwise.NotFoundError):
        shardwise.verify(tmp_path)
