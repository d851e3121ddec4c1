"""Local, remote or cached on disk: the one place that decides."""

from shardwise.concurrency.budget import Budget
from shardwise.format.metadata import ArrayMetadata
from shardwise.source.check import Check
from shardwise.source.disk_cached import DiskCachedSource
from shardwise.source.local import LocalSource
from shardwise.source.objects import Objects
from shardwise.source.options import SourceOptions
from shardwise.source.remote import RemoteSource
from shardwise.source.source import Source
from shardwise.store.features import features_of
from shardwise.traffic.folder import StoreFolder


def open_source(
    store: StoreFolder,
    metadata: ArrayMetadata,
    budget: Budget,
    options: SourceOptions,
    check: Check | None,
) -> Source:
    """A remote source asks `check` beside its own requests."""
    objects = Objects(store, metadata)
    if blocking := store.features.blocking:
        return LocalSource(objects, budget, options, blocking)
    container = store.features.container
    in_local_file = container and features_of(container[0]).blocking
    kind = DiskCachedSource if options.cache_dir and not in_local_file else RemoteSource
    return kind(objects, budget, options, check)
