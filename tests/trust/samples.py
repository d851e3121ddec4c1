"""Small arrays under every codec, and places to keep their files."""

import json
import struct
import uuid

import google_crc32c
import numpy as np

import shardwise
from shardwise.store.memory import MemoryStore

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
VALUES = np.arange(1, 65, dtype="int32").reshape(8, 8)


def codec(name, **configuration):
    return {"name": name, "configuration": configuration}


COMPRESSORS = {
    "raw": [],
    "blosc": [codec("blosc", cname="lz4", clevel=5, shuffle="shuffle", typesize=4, blocksize=0)],
    "blosc-blosclz": [codec("blosc", cname="blosclz", shuffle="bitshuffle")],
    "blosc-zstd": [codec("blosc", cname="zstd")],
    "bz2": [codec("numcodecs.bz2", level=1)],
    "gzip": [codec("gzip", level=1)],
    "lz4": [codec("numcodecs.lz4", acceleration=1)],
    "lzma": [codec("numcodecs.lzma", preset=0)],
    "lzma-raw": [codec("numcodecs.lzma", format=3, filters=[{"id": 33, "dict_size": 4096}])],
    "shuffle": [codec("numcodecs.shuffle", elementsize=4)],
    "zlib": [codec("numcodecs.zlib", level=5)],
    "zstd": [codec("zstd", level=1, checksum=False)],
}
CHECKED = {
    "crc32c": [codec("crc32c")],
    "zstd-checksum": [codec("zstd", level=1, checksum=True)],
    "zstd-crc32c": [codec("zstd"), codec("crc32c")],
    **{n: [codec(f"numcodecs.{n}")] for n in ("adler32", "crc32", "fletcher32", "jenkins_lookup3")},
}
FILTERS = {
    "astype": [codec("numcodecs.astype", encode_dtype="<i8", decode_dtype="<i4")],
    "delta": [codec("numcodecs.delta", dtype="<i4")],
    "scale": [codec("numcodecs.fixedscaleoffset", offset=1, scale=2, astype="<i4")],
    "transpose": [codec("transpose", order=[1, 0])],
}


def sharded(codecs=(BYTES,), chunks=(2, 2), location="end", index=(BYTES, "crc32c")):
    return codec(
        "sharding_indexed",
        chunk_shape=[*chunks],
        codecs=[*codecs],
        index_codecs=[*index],
        index_location=location,
    )


def v3(codecs=(BYTES,), shape=(8, 8), objects=(4, 4), **fields):
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [*shape],
        "data_type": "int32",
        "chunk_grid": codec("regular", chunk_shape=[*objects]),
        "chunk_key_encoding": codec("default", separator="/"),
        "fill_value": 0,
        "codecs": [*codecs],
    } | fields


def v2(**fields):
    required = {"zarr_format": 2, "shape": [8, 8], "chunks": [4, 4], "dtype": "<i4", "order": "C"}
    return required | {"compressor": None, "filters": None, "fill_value": 0} | fields


def metadata_file(document):
    return {
        "zarr.json" if document["zarr_format"] == 3 else ".zarray": json.dumps(document).encode()
    }


def in_memory(files):
    store = MemoryStore(uuid.uuid4().hex)
    for key, data in files.items():
        store.put(key, [data])
    return store


def files_of(document, values=VALUES):
    """All the files of an array that holds these values."""
    store = in_memory(metadata_file(document))
    shardwise.open_array(store.url, "r+")[...] = values
    files = {key: data for key, (data, _) in store.objects.items()}
    store.objects.clear()
    return files


def shard_of(body, rows):
    """With a valid checksum, whatever the rows say."""
    index = b"".join(struct.pack("<QQ", *(n % 2**64 for n in row)) for row in rows)
    return body + index + struct.pack("<I", google_crc32c.value(index))


def shard_holding(chunks):
    lengths = [*map(len, chunks)]
    return shard_of(b"".join(chunks), zip(np.cumsum([0, *lengths]).tolist(), lengths))
