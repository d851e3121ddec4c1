"""The backend behind `xarray.open_dataset(url, engine="shardwise")` and `open_datatree`."""

import importlib.util
from collections.abc import Iterable, Mapping
from typing import Any

import xarray
from xarray.backends import AbstractDataStore, BackendEntrypoint, StoreBackendEntrypoint

from shardwise.api.node import block
from shardwise.concurrency.tasks import each, gather
from shardwise.errors import InvalidArgumentError, NotFoundError
from shardwise.handles.array import ArrayHandle
from shardwise.handles.group import GroupHandle
from shardwise.handles.opening import open_group
from shardwise.integrations.xarray_variables import LazyValues, Member, visible
from shardwise.nodes.finding import node_folder
from shardwise.storage.base import Storage
from shardwise.storage.opening import resolve
from shardwise.store.registry import is_supported

_OPTIONS = (
    *("cache_bytes", "cache_dir", "cache_dir_bytes"),
    *("max_age", "max_memory", "max_overfetch", "max_requests", "missing", "timeout"),
)


class _Contents(AbstractDataStore):
    """A group's arrays and attributes, for xarray to decode."""

    def __init__(self, group: GroupHandle, members: dict[str, Member]) -> None:
        self._group, self.members = group, members

    def get_variables(self) -> dict[str, Any]:
        return {name: member.variable() for name, member in self.members.items()}

    def get_attrs(self) -> dict[str, Any]:
        return visible(self._group.attributes)

    def get_encoding(self) -> dict[str, Any]:
        # Without it, xarray puts in the URL as given, with its secrets.
        return {"source": self._group.store.top_url}

    def needed_at_once(self, decode_times: bool) -> list[tuple[LazyValues, bool]]:
        """What xarray would read, one by one, while opening: all of an array, or its two ends."""
        times = {name for name, member in self.members.items() if member.is_time}
        times |= {str(self.members[name].attributes.get("bounds")) for name in times}
        return [
            (member.values, member.dimensions == (name,))
            for name, member in self.members.items()
            if member.dimensions == (name,) or (decode_times and name in times)
        ]


async def _walk(
    group: GroupHandle, path: str, dropped: set[str], recursive: bool, as_mask: bool | None
) -> dict[str, _Contents]:
    nodes = await group.members()
    arrays = {
        n: Member(a, as_mask) for n, a in nodes if isinstance(a, ArrayHandle) and n not in dropped
    }
    found = {path or "/": _Contents(group, arrays)}
    below = [(name, node) for name, node in nodes if recursive and isinstance(node, GroupHandle)]
    for more in await gather(
        lambda it: _walk(it[1], f"{path}/{it[0]}", dropped, True, as_mask), below
    ):
        found |= more
    return found


def _folder(url: Any, storage_options: Mapping[str, Any] | None) -> Storage:
    """Mappings, and URLs that only fsspec knows, are reached through zarr-python."""
    is_foreign = isinstance(url, Mapping) or (isinstance(url, str) and not is_supported(url))
    if is_foreign and importlib.util.find_spec("zarr"):
        from zarr.core.sync import sync
        from zarr.storage._common import make_store_path

        given = dict(storage_options) if storage_options else None
        return resolve(sync(make_store_path(url, mode="r", storage_options=given)))
    return node_folder(resolve(url, storage_options))


async def _top(
    folder: Storage, group: str, consolidated: bool | None, options: Mapping[str, Any]
) -> GroupHandle:
    try:
        root = await open_group(folder, "r", consolidated, options)
    except NotFoundError:
        if not group:
            raise
        return await open_group(folder.child(group), "r", consolidated, options)
    if not isinstance(top := await root.member(group), GroupHandle):
        raise InvalidArgumentError(f"{top.store.url}: is an array, not a group")
    return top


def _open(
    url: Any,
    recursive: bool,
    *,
    group: str | None = None,
    consolidated: bool | None = None,
    drop_variables: str | Iterable[str] | None = None,
    mode: str = "r",
    zarr_format: int | None = None,
    use_zarr_fill_value_as_mask: bool | None = None,
    store: Any = None,
    engine: object = None,
    cache_members: bool = True,
    **decoding: Any,
) -> dict[str, xarray.Dataset]:
    """Opens a group with the keywords of `engine="zarr"`. The last two change nothing here."""
    if mode not in ("r", "r+", "a", "a-"):
        raise InvalidArgumentError(f"this engine only reads, so mode cannot be {mode!r:.20}")
    dropped = {drop_variables} if isinstance(drop_variables, str) else set(drop_variables or ())
    options = {name: decoding.pop(name) for name in _OPTIONS if name in decoding}
    if store:  # a `ZarrStore` of xarray's, which is open at its group
        url, group = store.zarr_group.store_path, None
    folder = _folder(url, decoding.pop("storage_options", None))

    async def fetch() -> dict[str, _Contents]:
        top = await _top(folder, (group or "").strip("/"), consolidated, options)
        if zarr_format not in (None, found := top.document["zarr_format"]):
            raise NotFoundError(f"{top.store.url}: is Zarr v{found}, not v{zarr_format}")
        groups = await _walk(top, "", dropped, recursive, use_zarr_fill_value_as_mask)
        times = bool(decoding.get("decode_times", True))
        needed = [it for contents in groups.values() for it in contents.needed_at_once(times)]
        await each(lambda it: it[0].fetch_ahead(whole=it[1]), needed)
        return groups

    groups, decoder = block(fetch()), StoreBackendEntrypoint()
    datasets = {path: decoder.open_dataset(it, **decoding) for path, it in groups.items()}
    for contents in groups.values():
        for member in contents.members.values():
            member.values.ends.clear()  # so that no later read is stale
    return datasets


class Backend(BackendEntrypoint):
    description = "Open Zarr v2 and v3 on S3, GCS, Azure, HTTP and local disk with shardwise"
    supports_groups = True
    # xarray looks here for the decoders that `decode_cf=False` has to switch off.
    open_dataset_parameters = (
        *("filename_or_obj", "drop_variables", "mask_and_scale", "decode_times"),
        *("decode_timedelta", "decode_coords", "concat_characters", "use_cftime"),
    )

    def open_dataset(self, filename_or_obj: Any, **options: Any) -> xarray.Dataset:
        return _open(filename_or_obj, False, **options)["/"]

    def open_groups_as_dict(
        self, filename_or_obj: Any, **options: Any
    ) -> dict[str, xarray.Dataset]:
        groups = _open(filename_or_obj, True, **options)
        if options.get("group"):  # xarray's own backends then give relative paths
            return {path[1:] or ".": dataset for path, dataset in groups.items()}
        return groups

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> xarray.DataTree:
        return xarray.DataTree.from_dict(_open(filename_or_obj, True, **options))
