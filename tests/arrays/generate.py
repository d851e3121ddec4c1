"""Seeded random layouts, values and selections."""

import numpy as np

DTYPES = ["bool", "uint8", "int16", "uint32", "int64", "float16", "float32", "float64", "complex64"]
COMPRESSORS = [
    [],
    [],
    [{"name": "zstd", "configuration": {"level": 1, "checksum": False}}],
    [{"name": "gzip", "configuration": {"level": 1}}, {"name": "crc32c"}],
    [
        {
            "name": "blosc",
            "configuration": {
                "cname": "lz4",
                "clevel": 1,
                "shuffle": "shuffle",
                "typesize": 4,
                "blocksize": 0,
            },
        }
    ],
]


def choose(rng, options):
    return options[rng.integers(len(options))]


def values(rng, shape, dtype):
    """With large stretches of zero, so that some chunks and shards are absent."""
    found = rng.integers(1, 100, shape)
    if rng.random() < 0.6:
        found[tuple(slice(*sorted(rng.integers(0, n + 1, 2))) for n in shape[:1])] = 0
    return np.asarray(found % 2 if dtype == "bool" else found).astype(dtype)


def layout(rng, least_rank=0):
    """Shape, chunks and shards; now and then with chunks large enough for the threaded paths."""
    rank = int(rng.integers(least_rank, 4))
    scale = [1, 6000, 60, 14][rank] if rng.random() < 0.15 else 1
    chunks = tuple(int(n) * scale for n in rng.integers(1, 5, rank))
    shards = tuple(int(n) * c for n, c in zip(rng.integers(1, 4, rank), chunks))
    return tuple(int(rng.integers(1, 2 * s + 3)) for s in shards), chunks, shards


def _bytes(rng):
    return {"name": "bytes", "configuration": {"endian": choose(rng, ["little", "little", "big"])}}


def _transposes(rng, rank):
    order = rng.permutation(rank).tolist()
    wanted = rank and rng.random() < 0.3
    return [{"name": "transpose", "configuration": {"order": order}}] if wanted else []


def _sharding(rng, chunks, inner):
    options = {
        "chunk_shape": list(chunks),
        "codecs": inner,
        "index_codecs": [_bytes(rng), *choose(rng, [[], [{"name": "crc32c"}]])],
        "index_location": choose(rng, ["start", "end"]),
    }
    return {"name": "sharding_indexed", "configuration": options}


def metadata(rng):
    """A v3 array's fields, with sharding wherever tensorstore lets it stand."""
    shape, chunks, shards = layout(rng)
    rank, dtype = len(shape), choose(rng, DTYPES)
    codecs = [*_transposes(rng, rank), _bytes(rng), *choose(rng, COMPRESSORS)]
    kind = choose(rng, ["flat", "sharded", "sharded", "transposed", "nested"])
    if kind == "nested":
        codecs = [_sharding(rng, [c // 2 if c % 2 == 0 else c for c in chunks], codecs)]
    if kind == "transposed" and rank:
        order = rng.permutation(rank).tolist()
        transpose = {"name": "transpose", "configuration": {"order": order}}
        codecs = [transpose, _sharding(rng, [chunks[axis] for axis in order], codecs)]
    elif kind != "flat":
        codecs = [_sharding(rng, chunks, codecs)]
    outer = chunks if kind == "flat" else shards
    return {
        "shape": list(shape),
        "data_type": dtype,
        "fill_value": {"bool": False, "complex64": [0, 0]}.get(dtype, 0),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(outer)}},
        "chunk_key_encoding": {
            "name": choose(rng, ["default", "v2"]),
            "configuration": {"separator": choose(rng, "/.")},
        },
        "codecs": codecs,
    }


def _slice(rng, n):
    ends = [choose(rng, [None, int(rng.integers(-n - 2, n + 3))]) for _ in "ab"]
    return slice(*ends, choose(rng, [None, None, None, 1, 2, 3, 7, -1, -2]))


def index(rng, shape):
    """Any index that NumPy takes."""
    items, axis = [], 0
    points = choose(rng, [(3,), (1,), (2, 3), (0,), (9,)])
    while axis < len(shape):
        n, kind = shape[axis], rng.random()
        if kind < 0.5 or not n:
            items.append(_slice(rng, n))
        elif kind < 0.65:
            items.append(int(rng.integers(-n, n)))
        elif kind < 0.85:
            items.append(rng.integers(-n, n, points[rng.integers(len(points)) :]))
        elif kind < 0.9:
            items.append(rng.random(shape[axis : axis + rng.integers(1, 3)]) < 0.6)
            axis += items[-1].ndim - 1
        else:
            items.append(choose(rng, [None, None, True]))
            axis -= 1
        axis += 1
    if rng.random() < 0.3:
        at = int(rng.integers(len(items) + 1))
        items[at : at + rng.integers(0, 2)] = [...]
    try:
        np.broadcast_to(0, shape)[tuple(items)]
    except IndexError:
        return index(rng, shape)
    return tuple(items)


def outer_index(rng, shape):
    """An index for `oindex`; the same for NumPy; and the shape of the result."""
    items = [
        choose(
            rng, [_slice(rng, n), int(rng.integers(n)), rng.integers(-n, n, 4), rng.random(n) < 0.7]
        )
        if n
        else slice(None)
        for n in shape
    ]
    picks = [np.arange(n)[item] for n, item in zip(shape, items)]
    result = tuple(len(pick) for pick in picks if pick.ndim)
    return tuple(items), np.ix_(*map(np.atleast_1d, picks)), result


def assert_same(got, expected):
    assert type(got) is type(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert got.tobytes() == expected.tobytes()
