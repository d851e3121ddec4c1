"""The counts that `stats` shows."""

from dataclasses import dataclass, field


@dataclass
class Stats:
    """Traffic since opening."""

    requests: int = 0
    bytes: int = 0
    """Read from the store."""
    bytes_written: int = 0
    retries: int = 0
    hedges: int = 0
    cache_hits: int = 0
    """Shard indexes that did not have to be fetched."""
    limit: int = 0
    """Requests now allowed in flight to the endpoint; 0 on disk and in memory."""
    bytes_from_memory: int = 0
    """Stored bytes of the chunks that the memory cache gave."""
    bytes_from_disk: int = 0
    """The same, for `cache_dir`."""
    bytes_ahead: int = 0
    """Stored bytes of the chunks that were fetched ahead of a loop."""
    checks_saved: int = 0
    """Times that `max_age` spared asking whether an object had changed."""
    lean_requests: int = 0
    """Reads that were sent on the lean path."""
    general_requests: dict[str, int] = field(default_factory=dict)
    """Reads that were sent on the general path, by the reason."""
