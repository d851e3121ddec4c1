"""Past a limit the refusal is quick. Each case runs in a process with little memory and time."""

import bz2
import gzip
import json
import lzma
import os
import resource
import signal
import subprocess
import sys
import time
import zlib

import numcodecs
import numpy as np
import pytest
import zstandard

import shardwise
from shardwise.errors import CorruptDataError, InvalidArgumentError, MetadataError
from shardwise.format import limits
from shardwise.plan.text import parse_selection
from tests.support.objects import Answer
from tests.trust.samples import BYTES, codec, in_memory, metadata_file, sharded, v2, v3

MEMORY, SECONDS = 48 << 20, 5  # more than the process has at the start of a case; of CPU
BOMB = 64 << 20


def opened(document, mode="r", **files):
    return shardwise.open_array(in_memory(metadata_file(document) | files).url, mode)


def refused(document, cause):
    with pytest.raises(MetadataError, match=f"(zarr.json|zarray): .*{cause}"):
        opened(document)


def large_metadata(folder):
    with open(f"{folder}/zarr.json", "wb") as file:
        file.truncate(limits.METADATA_BYTES + 1)
    with pytest.raises(MetadataError, match="128 MiB"):
        shardwise.open(folder)


def deep_metadata(folder):
    for depth in (100, 10**6):
        text = json.dumps(v3(attributes="?")).replace('"?"', '{"a":' * depth + "1" + "}" * depth)
        with pytest.raises(MetadataError, match="100 levels"):
            shardwise.open(in_memory({"zarr.json": text.encode()}).url)


def large_numbers(folder):
    refused(v3(shape=[1] * 33, objects=[1] * 33), "limit is 32")
    refused(v3(shape=[2**62 + 1, 1]), r"2\*\*62")
    refused(v3(objects=[2**15, 2**15 + 1]), "4 GiB")
    refused(v2(chunks=[2**62, 2**62]), "4 GiB")
    refused(v3([sharded(chunks=(1, 1))], objects=(4096, 4097)), "256 MiB")
    refused(v3([sharded(chunks=(1, 1))], objects=(2**62, 2**62)), "256 MiB")
    refused(v3([BYTES, *["gzip"] * 10**4]), "limit of 32")
    refused(v3([sharded([sharded([sharded([sharded([sharded()])])])])]), "limit of 4")
    widen = {"id": "astype", "decode_dtype": "u1", "encode_dtype": "c16"}
    refused(v2(filters=[widen] * 12), "16-fold")
    refused(v2(filters=[widen | {"encode_dtype": "S99999999"}]), "cannot work on")
    refused(v2(compressor={"id": "lzma", "format": 3, "filters": [{"dict_size": 2**31}]}), "dict")
    with pytest.raises(InvalidArgumentError, match="4 GiB"):
        shardwise.create_array(folder, shape=2**40, dtype="u1", chunks=2**33, shards=None)


def long_selections(folder):
    for text in ("0," * 10**6, "," * 8192, "[" * 8192, "[" + "[]" * 4095, "[0," * 2730, "9" * 8192):
        with pytest.raises(InvalidArgumentError):
            parse_selection(text)


def bombs(folder):
    for name in os.listdir(folder):
        with open(f"{folder}/{name}", "rb") as file:
            document = v2(compressor={"id": name.partition("-")[0]}, chunks=[512, 512])
            with pytest.raises(CorruptDataError, match=r"more than 1048576 bytes|tiny"):
                opened(document, **{"0.0": file.read()})[0, 0]


def giant_objects(folder):
    for codecs in ([BYTES, "zstd"], [sharded(index=[BYTES], location="start")]):
        with open(f"{folder}/zarr.json", "w") as file:
            json.dump(v3(codecs, chunk_key_encoding="v2"), file)
        with open(f"{folder}/0.0", "wb") as file:
            file.write(np.array([64, 2**33] * 4, "<u8").tobytes())
            file.truncate(2**34)
        array = shardwise.open_array(folder, "r+")
        with pytest.raises(CorruptDataError, match="far more"):
            array[...]
        with pytest.raises(CorruptDataError, match="far more"):
            array[0, 0] = 1


def at_the_limits(folder):
    opened(v3(objects=[2**15, 2**15]))
    opened(v3([sharded(chunks=(1, 1))], objects=(4096, 4096)))
    nested = opened(v3([sharded([sharded([sharded([sharded()])])])]), "r+")
    shape = [3] * 3 + [1] * 29
    ranked = opened(v3([sharded(chunks=[1] * 32)], shape, [2] * 3 + [1] * 29), "r+")
    for array in (nested, ranked):
        array[...] = values = np.arange(array.size).reshape(array.shape)
        array[1:, [0, 2]] = values[1:, [0, 2]] = -1
        assert (array[...] == values).all() and (array[values > 4] == values[values > 4]).all()


def a_huge_sparse_array(folder):
    n = limits.LENGTH
    for shards in ((64, 64), None):
        array = shardwise.create_array(
            folder, shape=(n, n), dtype="u1", chunks=(8, 8), shards=shards, overwrite=True
        )
        array[-3:, -3:], array[n // 2, 5] = 1, 2
        array.vindex[[0, n - 9], [n - 1, 0]] = [3, 4]
        before = array.stats.requests
        assert array[:: n // 2, 5].tolist() == [0, 2]
        assert array.stats.requests == before + 2
        assert array.oindex[[0, n - 9, n - 1], [0, -1]].tolist() == [[0, 3], [4, 0], [0, 1]]
        assert array[-1 : -n : -(n // 2 - 1), 5].tolist() == [0, 2, 0]
        assert array.explain(np.s_[-8:, :: n // 4]).shards == 4
        assert len(array.stored_chunks()) == 4
        array.resize((n - 2, n))
        assert array[-2:, -1].tolist() == [0, 1]


def write_bombs(folder):
    zeros = bytes(BOMB)
    unsized = zstandard.ZstdCompressor(write_content_size=False)
    files = {
        "blosc": numcodecs.Blosc("zstd", 1).encode(zeros),
        "bz2": bz2.compress(zeros[: BOMB // 64]) * 64,
        "gzip": gzip.compress(zeros, 1),
        "gzip-streams": gzip.compress(b"") * 10**5,
        "lz4": numcodecs.LZ4().encode(zeros),
        "lzma": lzma.compress(zeros[: BOMB // 16], preset=0) * 16,
        "zlib": zlib.compress(zeros, 1),
        "zstd": zstandard.compress(zeros),
        "zstd-unsized": unsized.compress(zeros),
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)


CASES = [
    *(large_metadata, deep_metadata, large_numbers, long_selections, bombs, giant_objects),
    *(at_the_limits, a_huge_sparse_array),
]


def run_capped(folder):
    warm = shardwise.create_array(
        f"{folder}/warm", shape=(8, 1 << 20), dtype="u1", shards=(1, 1 << 20)
    )
    warm[...] = 1  # starts the threads, whose stacks would count as memory
    for case in CASES:
        os.makedirs(f"{folder}/{case.__name__}", exist_ok=True)
        with open("/proc/self/statm") as file:
            used = int(file.read().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + MEMORY, resource.RLIM_INFINITY))
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        began = time.process_time()
        case(f"{folder}/{case.__name__}")
        print(f"{case.__name__}: {time.process_time() - began:.3f} s", flush=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_limits_under_a_cap_on_memory_and_time(tmp_path):
    (tmp_path / "bombs").mkdir()
    write_bombs(tmp_path / "bombs")
    command = [sys.executable, "-m", __name__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    print(done.stdout)
    assert (done.returncode, done.stdout.count(" s\n")) == (0, len(CASES)), done.stderr


@pytest.mark.parametrize("key", ["zarr.json", "c/0/0"])
def test_a_body_of_unknown_size_is_refused_as_it_comes(server, monkeypatch, key):
    monkeypatch.setattr(limits, "METADATA_BYTES", 1 << 20)
    server.put("data/zarr.json", json.dumps(v3([BYTES, codec("gzip")])).encode())
    # Damaged at its end: to read that far would fail in another way.
    body = gzip.compress(bytes(BOMB), 1)[:-8] + bytes(8)
    server.inject(Answer(200, {"Content-Encoding": "gzip"}, body), key=f"data/{key}", times=None)
    with pytest.raises(ValueError, match=f"{key}: .*(limit of 1 MiB|far more)"):
        shardwise.open_array(server.http()[0])[0, 0]


if __name__ == "__main__":
    run_capped(sys.argv[1])
