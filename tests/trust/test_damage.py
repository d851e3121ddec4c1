"""Damage gives an error that names the key and the cause, and a write leaves it as it is."""

import gzip
import struct

import numpy as np
import pytest
import zstandard

import shardwise
from shardwise.errors import CorruptDataError
from tests.trust.samples import (
    BYTES,
    CHECKED,
    COMPRESSORS,
    FILTERS,
    VALUES,
    codec,
    files_of,
    metadata_file,
    shard_holding,
    shard_of,
    sharded,
    v3,
)

KEY = "c/1/1"
BODY, ROWS = bytes(range(64)), [(16 * n, 16) for n in range(4)]
READS = [np.s_[...], np.s_[4, 4], np.s_[4:6, 4:6], np.s_[[0, 4], [0, 5]]]


def check_refused(place, damaged, cause, reads=READS, key=KEY, cell=(4, 4)):
    place.put({key: damaged})
    for selection in reads:
        with pytest.raises(CorruptDataError, match=f"data/{key}: damaged .*({cause})"):
            place.open()[selection]
    if not str(place.url).startswith("http"):
        with pytest.raises(CorruptDataError, match=f"data/{key}: damaged .*({cause})"):
            place.open("r+")[cell] = 1
        assert place.get(key) == damaged


def flipped(data, at):
    data = bytearray(data)
    data[at] ^= 1
    return bytes(data)


@pytest.mark.parametrize("location", ["end", "start"])
def test_cut_and_empty_shards(place, location):
    place.put(files := files_of(v3([sharded(location=location)])))
    shard = files[KEY]
    check_refused(place, b"", "0 bytes cannot hold an index")
    check_refused(place, shard[:30], "30 bytes cannot hold an index")
    check_refused(place, shard[:70], "checksum|outside")
    check_refused(place, shard[1:], "checksum|outside", [...])
    check_refused(place, bytes(len(shard)), "checksum")
    check_refused(place, flipped(shard, -5 if location == "end" else 5), "checksum")
    assert (place.open()[:4] == VALUES[:4]).all()


def test_index_entries_that_cannot_be_right(place):
    place.put(files_of(v3([sharded()])))
    outside = [
        (1000, 16),
        (56, 16),
        (-1, 16),
        (0, -1),
        (2**63, 16),
        (2**63 - 1, 2**63 - 1),
        (-8, 24),
    ]
    for row in outside:
        check_refused(place, shard_of(BODY, [row, *ROWS[1:]]), "points outside")
    for length in (0, 15, 17):
        check_refused(place, shard_of(BODY, [(0, length), *ROWS[1:]]), f"{length} bytes, not 16")
    check_refused(place, shard_of(bytes(10**5), [(0, 10**5), *ROWS[1:]]), "far more than a chunk")


def test_a_repaired_shard_is_read_by_the_array_that_met_the_damage(place):
    place.put((files := files_of(v3([sharded()]))) | {KEY: shard_of(BODY, [(999, 16)] * 4)})
    array = place.open()
    with pytest.raises(CorruptDataError):
        array[4, 4]
    place.put(files)
    assert array[4, 4] == VALUES[4, 4]


def test_a_write_that_covers_the_damage_repairs_it(disk):
    disk.put(
        files_of(v3([sharded()])) | {KEY: b"junk", "c/0/0": shard_of(BODY, [(0, 3), *ROWS[1:]])}
    )
    array = disk.open("r+")
    array[4:, 4:], array[:2, :2] = 7, 8
    assert (array[4:, 4:] == 7).all() and (array[:2, :2] == 8).all()
    assert array[:2, 2:4].tobytes() == BODY[16:32]


CHAINS = {name: [BYTES, *codecs] for name, codecs in (COMPRESSORS | CHECKED).items()}
CHAINS |= {name: [*codecs, BYTES] for name, codecs in FILTERS.items() if name != "transpose"}


def encoded(codecs, width):
    document = v3(codecs, (2, width), (2, width))
    return files_of(document, np.arange(1, 2 * width + 1).reshape(2, width))["c/0/0"]


@pytest.mark.parametrize("inside", [True, False], ids=["sharded", "unsharded"])
def test_chunks_that_are_cut_or_decode_to_the_wrong_size(place, inside):
    for name, codecs in CHAINS.items():
        place.put(metadata_file(v3([sharded(codecs)]) if inside else v3(codecs, objects=(2, 2))))
        good, key = encoded(codecs, 2), KEY if inside else "c/2/2"
        damaged = [b"", good[:-1], encoded(codecs, 1), encoded(codecs, 3)]
        damaged += [flipped(good, -5)] * (name in CHECKED)
        for chunk in damaged:
            stored = shard_holding([chunk, good, good, good]) if inside else chunk
            check_refused(
                place, stored, r"chunk \(2, 2\): ." if inside else ".", [np.s_[4:6, 4:]], key
            )
        place.put({key: shard_holding([good] * 4) if inside else good})
        assert place.open()[4:6, 4:6].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("wrapped", [True, False], ids=["wrapped", "nested"])
def test_damage_below_another_codec(place, wrapped):
    codecs = [sharded(), codec("gzip")] if wrapped else [sharded([sharded()], chunks=(4, 4))]
    place.put(files_of(v3(codecs)))
    inner = shard_of(BODY, [(999, 16), *ROWS[1:]])
    check_refused(place, gzip.compress(inner) if wrapped else shard_holding([inner]), "outside")
    check_refused(place, b"junk" if wrapped else shard_holding([b"junk"]), ".")


def test_damaged_strings(place):
    document = v3(["vlen-utf8"], data_type="string", fill_value="")
    place.put(files := files_of(document, VALUES.astype(str)))
    good = files[KEY]
    check_refused(place, good[:-1], "truncated")
    check_refused(place, good[:-1] + b"\xff", "utf-8")
    check_refused(place, b"\xff" * 4 + good[4:], "4294967295 strings")
    check_refused(place, good[:4] + b"\xff" * 4 + good[8:], "truncated|corrupt")


@pytest.mark.parametrize("side", [2, 256])  # the larger is decoded straight into the result
class TestZstd:
    def frames(self, disk, side, **settings):
        document = v3([sharded([BYTES, "zstd"], (side, side))], *[(2 * side, side)] * 2)
        disk.put(metadata_file(document))
        self.values = np.random.default_rng(0).integers(2**31, size=(2 * side, side), dtype="<i4")
        self.compress = zstandard.ZstdCompressor(write_checksum=True, **settings).compress
        return [self.compress(half.tobytes()) for half in np.split(self.values, 2)]

    @pytest.mark.parametrize("sized", [True, False])
    def test_cut_short_or_followed_by_junk(self, disk, side, sized):
        a, b = self.frames(disk, side, write_content_size=sized)
        for chunks in (
            *([a, b[:-n]] for n in (1, 4, 5)),
            [a[:-4], b],
            [a, b + b"\x28"],
            [a, b + b[:10]],
            [a + a, b[:12]],  # the first would make up for the second
        ):
            check_refused(
                disk, shard_holding(chunks), "zstd|more than", [...], "c/0/0", np.s_[:, 0]
            )

    def test_what_the_format_allows(self, disk, side):
        a, b = self.frames(disk, side)
        skipped, data = struct.pack("<II", 0x184D2A5E, 3) + b"abc", self.values[side:].tobytes()
        for last in (
            b + skipped,
            skipped + b,
            b + self.compress(b""),
            self.compress(data[:5]) + self.compress(data[5:]),
        ):
            disk.put({"c/0/0": shard_holding([a, last])})
            assert (disk.open()[...] == self.values).all()
            assert (disk.open()[side:] == self.values[side:]).all()


@pytest.mark.parametrize("kind", ["s3", "http"])
@pytest.mark.parametrize("etags", ["strong", None])
@pytest.mark.usefixtures("steady")
def test_not_found_after_the_index_is_no_answer(server, kind, etags):
    """The reader starts over: it is the index that says whether a shard exists."""
    values = np.random.default_rng(0).integers(1, 99, (4096, 1024), "int32")
    for key, data in files_of(v3([sharded(chunks=(64, 64))], *[values.shape] * 2), values).items():
        server.put(f"data/{key}", data)
    server.etags, (url, options) = etags, getattr(server, kind)()
    array = shardwise.open_array(url, storage_options=options)
    server.inject(404, key="*/c/0/0", after=1)
    assert (array[:2, :2] == values[:2, :2]).all()
    assert [it.status for it in server.log if it.is_for_chunks][:4] == [206, 404, 206, 206]


def test_what_follows_a_whole_gzip_stream_is_not_ignored(place):
    place.put(files := files_of(v3([BYTES, codec("gzip", level=1)])))
    whole, plain = files[KEY], gzip.decompress(files[KEY])
    check_refused(place, whole + gzip.compress(bytes(len(plain))), "more than")
    check_refused(place, whole + b"junk" + whole[-4:], ".")
    place.put({KEY: gzip.compress(plain[:9]) + gzip.compress(plain[9:])})
    assert (place.open()[...] == VALUES).all()
