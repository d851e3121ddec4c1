"""The converter: survey the source, plan each array, copy a shard at a time, write metadata."""
