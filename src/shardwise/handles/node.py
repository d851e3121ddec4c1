"""What open arrays and groups share."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from shardwise.concurrency import runtime
from shardwise.engine.options import Options
from shardwise.errors import InvalidArgumentError, MetadataError, ReadOnlyError
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.handles.timeouts import timed
from shardwise.nodes import changes
from shardwise.storage.base import Storage


def checked_attributes(attributes: Mapping[str, Any] | None) -> Document:
    """The attributes as they will be read back from JSON."""
    try:
        if not isinstance(attributes, Mapping | None):
            raise MetadataError(f"must be a dict, not {attributes!r:.80}")
        return documents.parse(documents.serialize(dict(attributes or {})))
    except MetadataError as error:
        raise InvalidArgumentError(f"attributes {error}") from error


class NodeHandle:
    """An open node.

    `document` is the metadata as last seen. Coroutines run on the runtime's loop.
    """

    def __init__(self, store: Storage, document: Document, options: Options) -> None:
        self.store, self.document, self.options = store, document, options

    @property
    def attributes(self) -> Document:
        return self.document.get("attributes") or {}

    @timed
    async def change_attributes(self, change: Callable[[Document], Document]) -> None:
        self.check_writable()
        async with self.metadata_lock():
            stored = await changes.change_attributes(self.store, self.document, change)
            self.document = self.document | {"attributes": stored}

    def metadata_lock(self) -> asyncio.Lock:
        """The lock to hold from a request to its reply's use, so that no old one wins."""
        locks = runtime.current().shared("metadata", WeakKeyDictionary[NodeHandle, asyncio.Lock])
        return locks.setdefault(self, asyncio.Lock())

    def check_writable(self) -> None:
        if not self.options.writable:
            raise ReadOnlyError(f"{self.store.url}: opened read-only; pass mode='r+' to change it")
