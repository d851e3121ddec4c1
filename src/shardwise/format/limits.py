"""The most that shardwise accepts. Each is checked before anything of that size is made."""

METADATA_BYTES = 128 << 20
METADATA_DEPTH = 100
RANK = 32
LENGTH = 2**62
CHUNK_BYTES = 4 << 30
TEXT_CHUNK_BYTES = 1 << 30  # of variable-length strings, whose size the metadata does not give
INDEX_BYTES = 256 << 20
CODECS = 32
SHARD_NESTING = 4
