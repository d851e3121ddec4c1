"""An appender's claim to what lies beyond an array's shape. Runs on the runtime's loop.

It holds while the shape, and the last signature in the metadata file, are those that we left.
"""

import asyncio

from shardwise.concurrency.sharing import SharedFetches
from shardwise.concurrency.waiting import outlast
from shardwise.errors import ShardwiseError
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.nodes.changes import check_same_node, shape_in
from shardwise.nodes.files import File, change_file, new_signature, read_file, rewrite_unchanged
from shardwise.traffic.folder import StoreFolder


class ClaimLostError(ShardwiseError):
    """Another writer has changed the shape. It is no `ConflictError`, as those are retried."""


class TailClaim:
    def __init__(self, store: StoreFolder, document: Document) -> None:
        self._store, self._document, self._name = store, document, documents.own_file(document)
        self._turn, self._renewals = asyncio.Lock(), SharedFetches[None]()
        self._last: tuple[bytes, ...] = ()
        self._announced = False
        self.shape: tuple[int, ...] = ()

    async def begin(self) -> None:
        file = await read_file(self._store, self._name)
        self.shape, self._last = shape_in(self._store, self._document, file), file.signatures[-1:]
        self._announced = file.has_had_appender

    async def announce(self) -> None:
        """Mark the file before storing anything. Appends then store even their empty objects."""
        if not self._announced:
            await outlast(rewrite_unchanged(self._store, self._name, self._check, as_appender=True))

    def _check(self, file: File) -> None:
        shape = shape_in(self._store, self._document, file)
        # Another library drops the signatures when it changes an attribute.
        if shape != self.shape or file.signatures[-1:] not in (self._last, ()):
            raise ClaimLostError(
                f"{self._store.url}: another writer has appended to it or resized it, so this "
                f"appender has stopped; it has stored its frames up to the shape {self.shape}"
            )

    async def check(self) -> None:
        await self._renewals.get("check", self._look, fresh=True)

    async def _look(self) -> None:
        async with self._turn:
            self._check(file := await read_file(self._store, self._name))
            self._announced = file.has_had_appender  # another library may have dropped the mark
            await self.announce()

    async def renew(self) -> None:
        await self._renewals.get("renew", self._sign, fresh=True)

    async def grow(self, shape: tuple[int, ...]) -> None:
        await self._sign(shape)

    async def _sign(self, shape: tuple[int, ...] | None = None) -> None:
        async def change(old: Document | None) -> Document:
            return check_same_node(self._store, self._document, old) | {"shape": [*new]}

        async def swap() -> None:
            signature = new_signature(reserving=shape is None)
            await change_file(
                self._store, self._name, change, sign=signature, check=self._check, as_appender=True
            )
            self.shape, self._last = new, (signature,)

        async with self._turn:
            new = shape or self.shape
            await outlast(swap())
