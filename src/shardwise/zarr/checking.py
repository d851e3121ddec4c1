"""Telling whether one of zarr's arrays is still the one in the store."""

import contextlib
import operator
from collections.abc import AsyncIterator, Mapping
from typing import Any

from shardwise.errors import AccessDeniedError, MetadataError
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.format.layout import Shape
from shardwise.nodes.checks import GoneError, OutdatedError, may_hold_objects, shape_in
from shardwise.nodes.claim import read_task
from shardwise.storage.base import SmallFile, Storage
from shardwise.storage.check import Check
from shardwise.storage.versions import NEVER
from shardwise.zarr.describing import as_zarr_reads


class ZarrCheck(Check):
    """Passes while the array has the same layout, and holds the cells of all calls under way.

    zarr does not tell its pipeline of a resize, so the shape that it opened says nothing.
    """

    def __init__(self, store: Storage, document: Document, held: Mapping[str, Any]) -> None:
        """`held` is the dict of a store in memory, where the file can be seen without a call."""
        super().__init__(store, documents.own_file(document))
        self._document, self._held, self._extents = document, held, list[Shape]()
        self._shape: Shape | None = None
        self._is_only_consolidated = False

    @contextlib.asynccontextmanager
    async def reaching(self, extent: Shape) -> AsyncIterator[None]:
        """Around a call whose cells lie within `extent`. Runs on any loop."""
        self._extents.append(extent)
        try:
            if self._shape and any(map(operator.gt, extent, self._shape)):
                await self.store.call(self._judge_afresh())
            yield
        finally:
            self._extents.remove(extent)

    async def _judge_afresh(self) -> None:
        await self.afresh()
        self.judge(self.data)  # which `afresh` spares a file that has not changed

    def judge(self, data: bytes | None) -> None:
        name = self.store.locate(self._name)
        if data is None:
            if self._is_only_consolidated:
                return
            raise GoneError(f"{name}: no longer exists, or is being replaced; open it again")
        for parse in documents.parse, as_zarr_reads:
            with contextlib.suppress(MetadataError):
                self._shape = shape = shape_in(self.store, self._document, parse(data))
                break
        else:
            raise OutdatedError(f"{name}: was replaced after it was opened; open it again")
        if any(any(map(operator.gt, extent, shape)) for extent in [*self._extents]):
            raise OutdatedError(
                f"{self.store.url}: has shrunk to {shape} after it was opened; open it again"
            )

    async def _fetch(self) -> SmallFile | None:
        if (buffer := self._held.get(self.folder + self._name)) is not None:
            with contextlib.suppress(OutdatedError, AttributeError):  # a wrapper may recode it
                if (data := buffer.to_bytes()) != self.data:
                    self.judge(data)
                return SmallFile(data, None, NEVER)
        return await (super()._fetch() if self._file else self._fetch_first())

    async def _fetch_first(self) -> SmallFile | None:
        """Notes if the array has objects but no file of its own, as some are published."""
        with contextlib.suppress(AccessDeniedError):  # some hosts say 403 for what is absent
            if found := await super()._fetch():
                self._is_only_consolidated = False
                return found
        if not self._is_only_consolidated and await may_hold_objects(self.store):
            self._is_only_consolidated = not await self._is_being_replaced()
        return None

    async def _is_being_replaced(self) -> bool:
        with contextlib.suppress(AccessDeniedError):
            return bool(await read_task(self.store) or await super()._fetch())
        return False
