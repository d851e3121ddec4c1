"""The most that shardwise accepts. Each is checked before anything of that size is made."""

METADATA_BYTES = 128 << 20
METADATA_DEPTH = 100
RANK = 32
LENGTH = 2**62
CHUNK_BYTES = 4 << 30
TEXT_CHUNK_BYTES = 1 << 30  # of variable-length strings, whose size the metadata does not give
RECORD_BYTES = 64 << 20  # of one value of a structured type
INDEX_BYTES = 256 << 20
CODECS = 32
SHARD_NESTING = 4
FILTER_GROWTH = 16  # of a chunk through all its filters: from uint8 to complex128
LZMA_BYTES = 256 << 20  # of a dictionary; the highest preset takes 64 MiB


def stored_bytes(encoded_size: int) -> int:
    """The most that a chunk may take up in a store, if its codecs need at most `encoded_size`."""
    return 2 * encoded_size + (1 << 16)
