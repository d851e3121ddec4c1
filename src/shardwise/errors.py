"""Every error of ours is a `ShardwiseError`, and also the builtin that fits."""


class ShardwiseError(Exception):
    """Base of all errors that shardwise raises, bad indexing aside."""


class InvalidArgumentError(ShardwiseError, ValueError):
    """An argument that cannot work. Nothing was changed."""


class MetadataError(ShardwiseError, ValueError):
    """Stored metadata is malformed, unsupported or past a limit."""


class CorruptDataError(ShardwiseError, ValueError):
    """A shard index or a chunk is damaged."""


class MissingExtraError(ShardwiseError, ImportError):
    """An optional package is not installed."""


class StoreError(ShardwiseError, OSError):
    """The store failed or refused a request."""


class NotFoundError(StoreError, FileNotFoundError):
    """No such object, array or group."""


class NoSuchMemberError(NotFoundError, KeyError):
    """A group has no member of that name."""


class AlreadyExistsError(StoreError, FileExistsError):
    """Creating would overwrite something."""


class AccessDeniedError(StoreError, PermissionError):
    """The store refused the credentials, or the lack of them."""


class ReadOnlyError(AccessDeniedError, ValueError):
    """A write to a read-only store, or to a node opened with mode "r"."""


class NotListableError(StoreError):
    """The store cannot list its keys, as a plain web host cannot."""


class ConflictError(StoreError):
    """The object was not at the version that a request named, or was not absent."""


class TransientError(StoreError):
    """A failure that may pass. A write that fails so may have landed all the same."""


class ThrottledError(TransientError):
    """The store asked for fewer requests (429 or 503)."""

    retry_after: float | None = None


class TimedOutError(TransientError, TimeoutError):
    """A call took longer than its `timeout`, and was cancelled."""
