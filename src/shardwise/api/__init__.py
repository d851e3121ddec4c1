"""The blocking API: thin forwarding to `shardwise.aio`."""
