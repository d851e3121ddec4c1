"""Local or remote: the one place that decides."""

import math

from shardwise.concurrency.budget import Budget
from shardwise.format.metadata import ArrayMetadata
from shardwise.source.local import LocalSource
from shardwise.source.objects import Objects
from shardwise.source.remote import RemoteSource
from shardwise.source.source import Source
from shardwise.traffic.folder import StoreFolder


def open_source(
    store: StoreFolder,
    metadata: ArrayMetadata,
    budget: Budget,
    keeps_versions: bool,
    max_overfetch: float = math.inf,
) -> Source:
    objects = Objects(store, metadata)
    if blocking := store.features.blocking:
        return LocalSource(objects, budget, blocking)
    return RemoteSource(objects, budget, keeps_versions, max_overfetch)
