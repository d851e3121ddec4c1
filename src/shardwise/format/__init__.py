"""Zarr as data: metadata, types, codecs and shard indexes. Nothing here does I/O."""
