"""Files on a POSIX disk."""

from shardwise.store.local.store import LocalStore, OpenFile

__all__ = ["LocalStore", "OpenFile"]
