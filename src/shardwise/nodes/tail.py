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

# Seconds for which a look at the metadata shows that nobody else has begun to use the objects.
# It only keeps a loser's frames out of sight after a resize. No append's values depend on it.
RECENT = 1.0


class ClaimLostError(ShardwiseError):
    """No `ConflictError`, as those are retried."""


class TailClaim:
    def __init__(self, store: StoreFolder, document: Document) -> None:
        self._store, self._document, self._name = store, document, documents.own_file(document)
        self._turn, self._renewals = asyncio.Lock(), SharedFetches[None]()
        self._last: tuple[bytes, ...] = ()
        self._seen_at, self._announced = 0.0, False
        self.shape: tuple[int, ...] = ()

    async def begin(self) -> None:
        self._seen_at = asyncio.get_running_loop().time()
        file = await read_file(self._store, self._name)
        self.shape, self._last = shape_in(self._store, self._document, file), file.signatures[-1:]
        self._announced = file.has_had_appender

    async def announce(self) -> None:
        """Before anything is stored. From here on, an append stores even its empty objects."""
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
        async with self._turn:
            now = asyncio.get_running_loop().time()
            self._check(await read_file(self._store, self._name))
            self._seen_at = now

    async def check_unless_recent(self) -> None:
        if asyncio.get_running_loop().time() - self._seen_at > RECENT:
            await self._renewals.get("check", self.check)

    async def renew(self) -> None:
        await self._renewals.get("renew", self._sign, fresh=True)

    async def grow(self, shape: tuple[int, ...]) -> None:
        await self._sign(shape)

    async def _sign(self, shape: tuple[int, ...] | None = None) -> None:
        async def change(old: Document | None) -> Document:
            return check_same_node(self._store, self._document, old) | {"shape": [*new]}

        async def swap() -> None:
            signature, now = (
                new_signature(reserving=shape is None),
                asyncio.get_running_loop().time(),
            )
            await change_file(self._store, self._name, change, sign=signature, check=self._check)
            self.shape, self._last, self._seen_at = new, (signature,), now

        async with self._turn:
            new = shape or self.shape
            await outlast(swap())
