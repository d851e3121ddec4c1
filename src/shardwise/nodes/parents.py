"""The group that a new node belongs to. Runs on the runtime's loop."""

import contextlib
from typing import NamedTuple

from shardwise.concurrency.tasks import gather
from shardwise.engine.inventory import is_scratch
from shardwise.errors import AccessDeniedError, InvalidArgumentError, MetadataError
from shardwise.nodes.files import read_file
from shardwise.store.contract import ExplainedDenialError
from shardwise.traffic.folder import StoreFolder


class Parents(NamedTuple):
    group: StoreFolder | None = None
    """The nearest group above, however many folders lie between."""
    zarr_format: int = 3
    missing: tuple[StoreFolder, ...] = ()
    """Those folders, from the top down. They are to become groups."""

    def format_for(self, store: StoreFolder, wish: int | None) -> int:
        """The Zarr format of a new node. Readers would not find it in a group of the other one."""
        if self.group and wish not in (None, self.zarr_format):
            raise InvalidArgumentError(
                f"{store.url}: lies in the Zarr v{self.zarr_format} group {self.group.url}, which "
                f"cannot hold a v{wish} node; choose a place outside it, or convert the whole group"
            )
        return wish or self.zarr_format


async def parents_of(store: StoreFolder) -> Parents:
    """It asks all folders above at once. Above what the user opened, a denial means no group."""
    folders, folder = list[StoreFolder](), store
    while (parent := folder.parent()) and not is_scratch(folder.prefix):
        folders.append(folder := parent)

    async def kind_of(place: tuple[StoreFolder, str]) -> str | None:
        try:
            with contextlib.suppress(MetadataError):
                document = (await read_file(*place)).document
                if document is not None and place[1] == "zarr.json":
                    return str(document.get("node_type"))
                return None if document is None else "group"
        except AccessDeniedError as error:
            if isinstance(error, ExplainedDenialError) or len(place[0].prefix) >= len(store.top):
                raise
        return None

    kinds = await gather(
        kind_of, [(at, name) for at in folders for name in ("zarr.json", ".zgroup")]
    )
    for number, kind in enumerate(kinds):
        if kind == "group":
            depth = number // 2
            return Parents(folders[depth], 3 - number % 2, tuple(folders[:depth][::-1]))
        if kind:
            break
    return Parents()
