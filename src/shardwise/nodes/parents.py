"""The group that a new node belongs to. Runs on the runtime's loop."""

from typing import NamedTuple

from shardwise.errors import InvalidArgumentError
from shardwise.nodes.claim import MARKER
from shardwise.nodes.files import read_of_ancestor
from shardwise.nodes.recovery import finish_what_was_left
from shardwise.storage.base import Storage
from shardwise.store.contract import is_scratch


class Parents(NamedTuple):
    group: Storage | None = None
    """The nearest group above, however many folders lie between."""
    zarr_format: int = 3
    missing: tuple[Storage, ...] = ()
    """Those folders, from the top down. They are to become groups."""

    def format_for(self, store: Storage, wish: int | None) -> int:
        """The Zarr format of a new node. Readers would not find it in a group of the other one."""
        if self.group and wish not in (None, self.zarr_format):
            raise InvalidArgumentError(
                f"{store.url}: lies in the Zarr v{self.zarr_format} group {self.group.url}, which "
                f"cannot hold a v{wish} node; choose a place outside it, or convert the whole group"
            )
        return wish or self.zarr_format


async def parents_of(store: Storage, may_write: bool = True) -> Parents:
    """Finds the group above a new node.

    If it `may_write`, it first finishes, or raises for, what is unfinished above the node.
    """
    folders, folder = list[Storage](), store
    while (parent := folder.parent()) and not is_scratch(folder.prefix):
        folders.append(folder := parent)
    names = "zarr.json", ".zgroup", MARKER
    places = [(folder, name) for folder in folders for name in names]
    files = await store.together(lambda place: read_of_ancestor(*place), places)
    for depth, folder in enumerate(folders):
        v3, v2, marker = files[3 * depth : 3 * depth + 3]
        if v3 is not None and v3.get("node_type") != "group":
            break
        if v3 is not None or v2 is not None:
            return Parents(folder, 2 if v3 is None else 3, tuple(folders[:depth][::-1]))
        if may_write and marker and marker.keys() & {"erasing", "source", "staged"}:
            await finish_what_was_left(folder)
            return await parents_of(store, may_write=False)
    return Parents()
