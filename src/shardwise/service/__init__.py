"""The read-only HTTP service behind `shardwise serve`."""
