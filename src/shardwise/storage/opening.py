"""From what a user passes to a `Storage`. This is the one place that asks: local or remote?"""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

from shardwise.concurrency import runtime
from shardwise.errors import InvalidArgumentError
from shardwise.format.documents import NODE_NAMES
from shardwise.storage.base import Storage
from shardwise.storage.containers import container_at
from shardwise.storage.local import LocalStorage
from shardwise.storage.remote import RemoteStorage
from shardwise.store import pipeline
from shardwise.store.contract import Store
from shardwise.store.features import features_of
from shardwise.store.references.grants import OPTION, Grants
from shardwise.store.references.store import View
from shardwise.store.registry import open_backend, scheme_of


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
    confine: Callable[[str], Store] | None = None,
) -> Storage:
    """Makes no request. `confine` is as for `Grants`."""
    if not (isinstance(url, Store) or is_zarrs(url)):
        return _from_url(url, storage_options, fsync, single_writer, confine)
    if storage_options or fsync:
        raise InvalidArgumentError("storage_options and fsync go with a URL, not with a Store")
    if not isinstance(url, Store):
        from shardwise.store.zarr.translation import open_zarr_store

        return storage_for(*open_zarr_store(url), single_writer)
    store = url if isinstance(url, Storage) else storage_for(url, "")
    backend, grants = store.backend, store.grants
    if confine:
        grants = replace(grants or Grants(), confine=confine)
        backend = backend.confined(confine) if isinstance(backend, View) else backend
    again = storage_for(backend, store.prefix, single_writer, store.top)
    return again.capped(store.cap).granting(grants)


def storage_like(store: Storage, backend: Store, prefix: str, top: str | None = None) -> Storage:
    """A folder of another backend, with the settings that the user gave for `store`."""
    other = storage_for(backend, prefix, store.single_writer, top)
    return other.capped(store.cap).granting(store.grants)


def _from_url(
    url: object,
    options: Mapping[str, Any] | None,
    fsync: bool,
    single_writer: bool,
    confine: Callable[[str], Store] | None,
) -> Storage:
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    root, steps = pipeline.split(text) if isinstance(text, str) and "|" in text else (url, [])
    grants = Grants(confine=confine)
    if isinstance(options, Mapping) and options:
        options = dict(options)
        grants = replace(Grants.of(options.pop(OPTION, {})), confine=confine)
        if isinstance(text, str) and scheme_of(text) in (None, "file"):
            grants, options = replace(grants, for_buckets=options), None
    backend, prefix = pipeline.follow(*open_backend(root, options, fsync=fsync), steps, grants)
    store = storage_for(backend, prefix, single_writer).granting(grants)
    if (files := store.features.blocking) and not any(
        files.version(store.folder + name) for name in NODE_NAMES
    ):
        store = runtime.inline(look_inside(store)) or store
    if grants.for_buckets and not store.features.referenced:
        open_backend(root, grants.for_buckets)  # which refuses them
    return store


async def look_inside(store: Storage) -> Storage | None:
    """The same path within the zip file, references or repository that it leads into, if any."""
    if (found := await container_at(store)) is None:
        return None
    return storage_like(store, *found)


async def frozen(store: Storage) -> Storage:
    """The same folder without later commits, if its store has such."""
    freeze = store.features.frozen
    return storage_like(store, await freeze(), store.prefix, store.top) if freeze else store


def is_zarrs(url: object) -> bool:
    """Whether it is a store of zarr-python's, or a path in one."""
    storage = sys.modules.get("zarr.storage")
    return storage is not None and isinstance(
        url, (sys.modules["zarr.abc.store"].Store, storage.StorePath)
    )
