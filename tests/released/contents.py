"""What the fixtures hold, from NumPy alone."""

import numpy as np

COUNTS = np.arange(1, 31).reshape(5, 6)
NUMBERS = COUNTS.astype("int16")
WORDS = np.array([["é" * (n % 3) + str(n) for n in row] for row in COUNTS])
SPARSE = np.where((COUNTS < 9) & (COUNTS % 6 < 3), COUNTS / 4, np.nan).astype("float32")
IMAGE = np.arange(1, 65, dtype="uint16").reshape(8, 8)

LAYOUT = {"chunks": (2, 3), "shards": (4, 6)}
# The values of each array, and what `create_array` was given besides them and the layout.
ARRAYS = {
    "zstd": (NUMBERS, {}),
    "gzip": (NUMBERS, {"compressors": "gzip"}),
    "blosc": (NUMBERS, {"compressors": "blosc"}),
    "crc32c": (NUMBERS, {"compressors": ["zstd", "crc32c"]}),
    "uncompressed": (NUMBERS, {"compressors": None}),
    "unsharded": (NUMBERS, {"chunks": (3, 6), "shards": None}),
    "index-at-start": (NUMBERS, {"index_location": "start"}),
    "sparse": (SPARSE, {"fill_value": np.nan}),
    "strings": (WORDS.astype(np.dtypes.StringDType()), {}),
    "fixed-strings": (WORDS, {}),
    "dates": (np.datetime64("2020-02-27") + COUNTS, {}),
}

GROUP_ATTRIBUTES = {"title": "Zürich", "levels": [1, 2.5, None]}
MEMBERS = {"counts": NUMBERS, "below/sparse": SPARSE}

# The arrays in each conversion's source, and the arguments of `convert`.
CONVERSIONS = {
    "repack": ({"height": IMAGE}, {"shard": "4,4"}),
    "recompress": ({"0": IMAGE}, {"chunk": "2,2", "shard": "4,4", "compression": "zstd"}),
}

# In format-2/. Each of these holds NUMBERS, of which all but two rows were appended.
GROWN = ("append-v2", "append-v3", "appender-v2", "appender-v3")
# Conversions of IMAGE: how many files had appeared at the kill, and the arguments of `convert`.
INTERRUPTED = {
    "interrupted": (3, {"shard": "4,4"}),
    "interrupted-pyramid": (4, {"shard": "4,4", "levels": 3}),
    "interrupted.zip": (3, {"shard": "4,4"}),
}
