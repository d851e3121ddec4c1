"""From what a user passes to a `Storage`. This is the one place that asks: local or remote?"""

import os
import sys
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

from shardwise.errors import InvalidArgumentError
from shardwise.storage.base import Storage
from shardwise.storage.local import LocalStorage
from shardwise.storage.remote import RemoteStorage
from shardwise.store.contract import Store
from shardwise.store.features import features_of
from shardwise.store.registry import open_backend


class ZarrStore(Protocol):
    """A `Store` or a `StorePath` of zarr-python, which need not be installed."""

    @property
    def read_only(self) -> bool: ...


StoreLike: TypeAlias = str | os.PathLike[str] | Store | ZarrStore


def storage_for(
    backend: Store, prefix: str, single_writer: bool = False, top: str | None = None
) -> Storage:
    kind = LocalStorage if features_of(backend).blocking else RemoteStorage
    return kind(backend, prefix, single_writer, prefix if top is None else top)


def open_store(
    url: StoreLike, *, storage_options: Mapping[str, Any] | None = None, fsync: bool = False
) -> Store:
    """The objects below a URL, with batching, retries, hedging and the adaptive limit on."""
    return resolve(url, storage_options, fsync)


def resolve(
    url: StoreLike,
    storage_options: Mapping[str, Any] | None = None,
    fsync: bool = False,
    single_writer: bool = False,
) -> Storage:
    if not (isinstance(url, Store) or is_zarrs(url)):
        return storage_for(*open_backend(url, storage_options, fsync=fsync), single_writer)
    if storage_options or fsync:
        raise InvalidArgumentError("storage_options and fsync go with a URL, not with a Store")
    if not isinstance(url, Store):
        from shardwise.store.zarr.translation import open_zarr_store

        return storage_for(*open_zarr_store(url), single_writer)
    if isinstance(url, Storage):
        return storage_for(url.backend, url.prefix, single_writer, url.top)
    return storage_for(url, "", single_writer)


def is_zarrs(url: object) -> bool:
    """Whether it is a store of zarr-python's, or a path in one."""
    storage = sys.modules.get("zarr.storage")
    return storage is not None and isinstance(
        url, (sys.modules["zarr.abc.store"].Store, storage.StorePath)
    )
