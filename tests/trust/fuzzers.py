"""Seeded fuzzers for what shardwise parses. Each returns whether its input was accepted.

python -m tests.trust.fuzzers NAME FIRST_SEED STOP_SEED
"""

import contextlib
import functools
import json
import random
import struct
import sys
import warnings
from collections import Counter

import numpy as np

import shardwise
from shardwise.errors import CorruptDataError, InvalidArgumentError, ShardwiseError
from shardwise.plan.text import parse_selection
from tests.trust.replies import reply
from tests.trust.samples import (
    BYTES,
    CHECKED,
    COMPRESSORS,
    FILTERS,
    VALUES,
    codec,
    files_of,
    in_memory,
    sharded,
    v2,
    v3,
)

ODD = [
    *(None, True, False, 0, 1, 2, 3, -1, 4.0, 0.5, 255, 2**31, 2**62, 2**64, 1e308, float("nan")),
    *(
        "",
        " ",
        "..",
        "a/b",
        "\0",
        "\ud800",
        "NaN",
        "0x7f",
        "F",
        ".",
        "big",
        "start",
        "array",
        "group",
    ),
    *("O", "|O", ">f8", "S3", "<U2", "<M8[0s]", "<m8[ns]", "V4", "i4,i4", "b1", "c16", "v2"),
    *("bool", "float16", "complex64", "string", "bytes", "pickle", "vlen-utf8", "crc32c", "zstd"),
    *("numcodecs.packbits", "numcodecs.quantize", "delta", "shuffle", "astype", "transpose"),
    *([], [[]], [None], [0], [0, 0], [1, 1], [3, 5], [2**62] * 2, [1] * 40, ["x", "y"], [{}]),
    *({}, {"name": []}, {"id": {}}, {"must_understand": False}, BYTES, sharded(), [sharded()]),
]


@contextlib.contextmanager
def stored(files):
    store = in_memory(files)
    try:
        yield store.url
    finally:
        store.objects.clear()


def mutated_bytes(dice, data):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 2, 5])):
        at = dice.randint(0, dice.choice([len(data), min(24, len(data))]))  # headers matter most
        match dice.randrange(6):
            case 0:
                del data[at:]
            case 1:
                data[at:at] = dice.randbytes(dice.randint(1, 8))
            case 2:
                data[at : at + 4] = dice.choice([b"\0\0\0\0", b"\xff\xff\xff\x7f", b"\xff" * 4])
            case 3:
                data += data[:at]
            case _:
                data[at : at + 1] = dice.randbytes(1)
    return bytes(data)


def mutated_json(dice, data):
    if dice.random() < 0.05:
        return mutated_bytes(dice, data)
    root = [json.loads(data)]
    for _ in range(dice.choice([1, 1, 2, 3])):
        spots = [(root, 0)]
        for parent, name in spots:
            if isinstance(child := parent[name], dict | list):
                spots += [(child, n) for n in (child if type(child) is dict else range(len(child)))]
        (parent, name), (other, other_name) = dice.choices(spots, k=2)
        value = json.loads(json.dumps(dice.choice([*dice.choices(ODD, k=4), other[other_name]])))
        if parent is root or (kind := dice.random()) < 0.75:
            parent[name] = value
        elif kind < 0.9:
            del parent[name]
        elif isinstance(parent, list):
            parent.insert(name, value)
        else:
            parent[str(dice.choice(ODD))] = parent.pop(name)
    return json.dumps(root[0]).encode()


@functools.cache
def _hierarchies():
    chains = [[BYTES, *codecs] for codecs in (COMPRESSORS | CHECKED).values()]
    chains += [[*codecs, BYTES] for codecs in FILTERS.values()] * 2
    rounding = [
        codec("numcodecs.quantize", digits=2),
        codec("numcodecs.bitround", keepbits=9),
        BYTES,
    ]
    times = codec("numpy.datetime64", unit="s", scale_factor=1)
    arrays = [v3(chain) for chain in chains] + [v3([sharded(chain)]) for chain in chains[::3]]
    arrays += [v3([*FILTERS["transpose"], sharded([sharded(chunks=(1, 2))]), "gzip"])] * 3
    arrays += [v3(rounding, data_type="float32"), v3(data_type=times, dimension_names=["y", None])]
    arrays += [v3(data_type="complex64", fill_value=["NaN", 0], attributes={"a": [1]})]
    for chain in chains:
        listed = [
            {"id": c["name"].split(".")[-1], **c["configuration"]} for c in chain if c != BYTES
        ]
        if {"id": "transpose", "order": [1, 0]} not in listed:
            arrays.append(v2(filters=listed[:-1], compressor=(listed or [None])[-1]))
    found = [files_of(document) for document in arrays]
    found.append(files_of(v2(dtype="|O", filters=[{"id": "vlen-utf8"}]), VALUES.astype(str)))
    group = {"zarr_format": 3, "node_type": "group"}
    inline = {"kind": "inline", "metadata": {"a": v3(), "g": group, "g/b": v3([sharded()])}}
    root = {".zgroup": {"zarr_format": 2}, ".zattrs": {"a": 1}}
    below = {"a/.zarray": v2(), "a/.zattrs": {"b": 2}, "g/.zgroup": {"zarr_format": 2}}
    groups = [
        {"zarr.json": group | {"consolidated_metadata": inline}},
        {".zmetadata": {"metadata": root | below}, **root},
    ]
    return found + [{k: json.dumps(v).encode() for k, v in files.items()} for files in groups] * 10


def _use(node, depth=0):
    repr(node), dict(node.attrs)
    if isinstance(node, shardwise.Group):
        assert depth < 10
        for _, member in node.members():
            _use(member, depth + 1)
    elif np.prod(node.shards or node.chunks, dtype=float) * node.dtype.itemsize < 1e6:
        corner = (slice(3),) * min(node.ndim, 3) + (slice(1),) * (node.ndim - 3)
        if not node.read_only:
            with contextlib.suppress(CorruptDataError):
                node[corner] = np.ones((), int).astype(node.dtype)
        node[corner]


def metadata(dice):
    """Only errors of ours."""
    files = dice.choice(_hierarchies())
    name = next(iter(files))
    files = files | {name: mutated_json(dice, files[name])}
    with stored(files) as url, warnings.catch_warnings(action="ignore"):
        try:
            _use(shardwise.open(url, dice.choice(["r", "r+"])))
        except ShardwiseError as error:
            assert len(str(error)) < 1000
            return False
    return True


@functools.cache
def _indexed(location):
    return files_of(v3([sharded(location=location, index=[BYTES])]))


def index(dice):
    """Exactly what a plain reading of the specification gives, or an error if it gives nothing."""
    location = dice.choice(["start", "end"])
    shard, at = bytearray(_indexed(location)["c/0/0"]), 64 * (location == "end")
    for _ in range(dice.randint(1, 3)):
        number = dice.choice([dice.randrange(-2, 140), 16, -1, 2**62, 2**63 - 8, -(2**63)])
        row = dice.choice([[number], [number, 16], [-1, -1]])
        struct.pack_into(f"<{len(row)}q", shard, at + dice.randrange(0, 64, 8 * len(row)), *row)
    expected = np.zeros((4, 2, 2), "<i4")
    for chunk, (offset, length) in zip(expected, struct.iter_unpack("<qq", shard[at : at + 64])):
        if length == 16 and 64 - at <= offset <= 112 - at:
            chunk.flat = np.frombuffer(shard, "<i4", 4, offset)
        elif (offset, length) != (-1, -1):
            expected = None
            break
    with stored(_indexed(location) | {"c/0/0": bytes(shard)}) as url:
        array = shardwise.open_array(url, "r+", cache_bytes=dice.choice([0, 10**4]))
        try:
            if dice.random() < 0.3:
                array[:4:2, :4:2] = 7
                if expected is not None:
                    expected[:, 0, 0] = 7
            got = array[...][:4, :4]
        except CorruptDataError as error:
            assert expected is None and "c/0/0" in str(error)
            return False
    assert (got.reshape(2, 2, 2, 2).transpose(0, 2, 1, 3).reshape(4, 2, 2) == expected).all()
    return True


@functools.cache
def _compressed(name, side):
    values = np.random.default_rng(0).integers(1, 9, (side, 2 * side)).astype("int32")
    if name == "text":
        document, values = v3(["vlen-utf8"], data_type="string", fill_value=""), values.astype(str)
    else:
        document = v3([*FILTERS.get(name, []), BYTES, *(COMPRESSORS | CHECKED).get(name, [])])
    document |= {"shape": values.shape, "chunk_grid": codec("regular", chunk_shape=[side, side])}
    return files_of(document, values), values


def chunk(dice):
    """An error or values; the right ones under a checksum; and the neighbour is never affected."""
    name, side = dice.choice([*COMPRESSORS, *CHECKED, *FILTERS, "text"]), dice.choice([4, 40])
    (files, values), hit = _compressed(name, side), dice.randrange(2)
    key = f"c/0/{hit}"
    with stored(files | {key: mutated_bytes(dice, files[key])}) as url:
        try:
            right = shardwise.open_array(url)[...] == values
        except CorruptDataError as error:
            assert key in str(error)
            return False
    assert (right if name in CHECKED else np.split(right, 2, 1)[1 - hit]).all()
    return True


WORDS = [*"0137-::,,,[]() ", "10", "...", "None", "9" * 19, ".", "+", "e", "x", "\n", "\u0663"]


def selection(dice):
    """What Python and NumPy make of the same text, or a refusal."""
    text = "".join(dice.choices(WORDS, k=dice.randrange(9)))
    try:
        parsed = parse_selection(text)
    except InvalidArgumentError:
        return False
    try:
        expected = VALUES[parsed]
    except (IndexError, OverflowError):
        expected = None
    with stored(_indexed("end")) as url:
        try:
            assert np.array_equal(shardwise.open_array(url)[parsed], expected)
        except IndexError:
            assert expected is None or not expected.size
    if not text.strip().startswith(("(", "[")):  # we drop brackets around it all
        with contextlib.suppress(SyntaxError):
            assert eval(f"s[{text.strip().removesuffix(',')},]", {"s": np.s_}) == parsed
    return True


FUZZERS = {fuzzer.__name__: fuzzer for fuzzer in (metadata, index, chunk, selection, reply)}


def fuzz(name, seeds):
    """How many inputs were accepted (True) and refused (False)."""
    outcomes = Counter()
    for seed in seeds:
        try:
            outcomes[FUZZERS[name](random.Random(seed))] += 1
        except Exception as error:
            error.add_note(f"{name} fuzzer, seed {seed}")
            raise
    return outcomes


if __name__ == "__main__":
    print(dict(fuzz(sys.argv[1], range(*map(int, sys.argv[2:])))))
