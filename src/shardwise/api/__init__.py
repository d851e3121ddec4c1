"""The blocking API. Like `shardwise.aio`, it only forwards to the handles."""
