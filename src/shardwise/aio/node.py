"""What arrays and groups share."""

import asyncio
import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, get_args
from weakref import WeakKeyDictionary

from shardwise import runtime
from shardwise.aio.changes import change_field
from shardwise.errors import InvalidArgumentError, MetadataError, ReadOnlyError
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.format.shard import WriteOrder
from shardwise.plan.text import parse_size
from shardwise.traffic.channel import Stats
from shardwise.traffic.opened import OpenedStore

DEFAULT_MEMORY = 256 << 20


@dataclass(frozen=True)
class Options:
    """Settings of an open node. None of them is stored."""

    writable: bool = False
    cache_bytes: int = 0
    max_memory: int | None = None
    """None for the budget that the whole process shares."""
    order: WriteOrder = "morton"
    write_empty_chunks: bool = False

    @classmethod
    def checked(
        cls,
        writable: bool,
        cache_bytes: int | str = 0,
        max_memory: int | str | None = None,
        subchunk_write_order: WriteOrder = "morton",
        write_empty_chunks: bool = False,
    ) -> "Options":
        if subchunk_write_order not in (orders := get_args(WriteOrder)):
            raise InvalidArgumentError(
                f"subchunk_write_order must be one of {orders}, not {subchunk_write_order!r}"
            )
        memory = None if max_memory is None else parse_size(max_memory, "max_memory")
        if memory is not None and memory < 1:
            raise InvalidArgumentError("max_memory must be more than 0")
        cache = parse_size(cache_bytes, "cache_bytes") if cache_bytes else 0
        return cls(writable, cache, memory, subchunk_write_order, bool(write_empty_chunks))


def checked_attributes(attributes: Mapping[str, Any] | None) -> Document:
    """As they will read back."""
    try:
        if not isinstance(attributes, Mapping | None):
            raise MetadataError(f"must be a dict, not {attributes!r:.80}")
        return documents.parse(documents.serialize(dict(attributes or {})))
    except MetadataError as error:
        raise InvalidArgumentError(f"attributes {error}") from error


class Node:
    def __init__(self, store: OpenedStore, document: Document, options: Options) -> None:
        self._store, self._document, self._options = store, document, options

    @property
    def url(self) -> str:
        return self._store.url

    @property
    def zarr_format(self) -> int:
        return int(self._document["zarr_format"])

    @property
    def read_only(self) -> bool:
        return not self._options.writable

    @property
    def attrs(self) -> Mapping[str, Any]:
        """As of opening, with this object's own changes."""
        return MappingProxyType(copy.deepcopy(self._document.get("attributes") or {}))

    @property
    def stats(self) -> Stats:
        return self._store.stats

    async def update_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Set these, and keep the others as they are stored."""
        new = checked_attributes(attributes)
        await self._change_attributes(lambda old: old | new)

    async def _change_attributes(self, change: Callable[[Document], Document]) -> None:
        self._check_writable()

        async def in_turn() -> None:
            async with self._turn():
                stored = await change_field(
                    self._store, self._document, "attributes", lambda old: change(old or {})
                )
                self._document = self._document | {"attributes": stored}

        await runtime.current().call(in_turn())

    def _turn(self) -> asyncio.Lock:
        """Without it, the change that was stored first could be the last that we hear of."""
        turns = runtime.current().shared("metadata", WeakKeyDictionary[Node, asyncio.Lock])
        return turns.setdefault(self, asyncio.Lock())

    def _check_writable(self) -> None:
        if self.read_only:
            raise ReadOnlyError(f"{self.url}: opened read-only; pass mode='r+' to change it")
