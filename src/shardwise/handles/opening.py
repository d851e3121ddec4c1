"""From the arguments of `open` and `create` to a handle. Coroutines run on the runtime's loop."""

import contextlib
import datetime
import numbers
import os
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from shardwise.engine.options import Missing, Options
from shardwise.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError, ShardwiseError
from shardwise.format.shard import WriteOrder
from shardwise.handles.array import ArrayHandle
from shardwise.handles.creation import ArrayArguments, NewArray, refuse_new_zip
from shardwise.handles.group import GroupHandle
from shardwise.handles.node import checked_attributes
from shardwise.handles.timeouts import in_time
from shardwise.nodes import commit
from shardwise.nodes.consolidation import consolidate
from shardwise.nodes.finding import Found, here_or_inside, node_folder
from shardwise.nodes.recovery import find_or_explain
from shardwise.storage.base import Storage
from shardwise.storage.opening import StoreLike, resolve
from shardwise.storage.request_cap import RequestCap

Mode = Literal["r", "r+"]
GroupMode = Literal["r", "r+", "a", "w", "w-"]


class StoreArguments(TypedDict, total=False):
    storage_options: Mapping[str, Any] | None
    fsync: bool
    single_writer: bool
    cache_bytes: int | str
    max_age: float | datetime.timedelta
    cache_dir: str | os.PathLike[str] | None
    cache_dir_bytes: int | str
    max_memory: int | str | None
    max_overfetch: float | None
    missing: Missing
    timeout: float | datetime.timedelta | None
    max_requests: int | None


class OpenArguments(StoreArguments, total=False):
    subchunk_write_order: WriteOrder
    write_empty_chunks: bool


class CreateArguments(StoreArguments, ArrayArguments, total=False):
    pass


def prepare(url: StoreLike, mode: str, arguments: Mapping[str, Any]) -> tuple[Storage, Options]:
    if mode not in ("r", "r+"):
        # Anything but text may hold a secret.
        shown = repr(mode) if isinstance(mode, str) else f"a {type(mode).__name__}"
        raise InvalidArgumentError(
            f"mode must be 'r' or 'r+', not {shown}; create_array and create_group make new nodes"
        )
    if unknown := arguments.keys() - OpenArguments.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    rest = dict(arguments)
    flags = rest.pop("fsync", False), bool(rest.pop("single_writer", False))
    store = node_folder(resolve(url, rest.pop("storage_options", None), *flags))
    if mode == "r+":
        store.check_writable()
    if (most := rest.pop("max_requests", None)) is not None:
        if type(most) is bool or not (isinstance(most, numbers.Integral) and int(most) > 0):
            raise InvalidArgumentError(
                f"max_requests must be a whole number from 1 up, or None; not {most!r:.80}"
            )
        store = store.capped(RequestCap(int(most)))
    return store, Options.checked(mode == "r+", **rest)


async def load(
    store: Storage, options: Options, expect_group: bool = False, use_consolidated: bool = True
) -> ArrayHandle | GroupHandle:
    """Opens a node. Unless it is to be writable it awaits only reads, and may run off the loop."""
    is_eager = expect_group and use_consolidated and not options.writable

    async def search(where: Storage) -> Found | str | None:
        if options.writable:
            where.check_writable()
        return await find_or_explain(where, options.writable, is_eager, search_above=where.writable)

    store, found = await in_time(store, options, lambda: here_or_inside(store, search))
    if not isinstance(found, Found):
        why = found or "no Zarr array or group there (no zarr.json or .zarray)"
        raise NotFoundError(f"{store.url}: {why}")
    document, nodes = found if use_consolidated else Found(found.document)
    if document["node_type"] == "array":
        return ArrayHandle(store, document, options)
    return GroupHandle(store, document, options, nodes)


async def not_an_array(group: GroupHandle) -> InvalidArgumentError:
    """Names the arrays on the first levels, since the user most likely meant one of them."""
    arrays, level = list[str](), [("", group)]
    with contextlib.suppress(ShardwiseError):
        while level and not arrays:
            folder, parent = level.pop(0)
            for name, member in await parent.members():
                if isinstance(member, ArrayHandle):
                    arrays.append(folder + name)
                elif len(level) < 4 and folder.count("/") < 4:
                    level.append((f"{folder}{name}/", member))
    hint = f"; its arrays: {', '.join(arrays[:20])}{', ...' * (len(arrays) > 20)}" if arrays else ""
    return InvalidArgumentError(f"{group.store.url}: is a group, not an array{hint}")


async def open_group(
    url: StoreLike, mode: GroupMode, use_consolidated: bool | None, arguments: Mapping[str, Any]
) -> GroupHandle:
    if mode in ("w", "w-"):
        return await create_group(url, None, mode == "w", arguments)
    if mode == "a":
        with contextlib.suppress(AlreadyExistsError):
            return await create_group(url, None, False, arguments)
        mode = "r+"
    node = await load(*prepare(url, mode, arguments), True, use_consolidated is not False)
    if isinstance(node, ArrayHandle):
        raise InvalidArgumentError(f"{node.store.url}: is an array, not a group; use open_array")
    return node


def new_array(url: StoreLike, arguments: CreateArguments) -> NewArray:
    rest: Any = dict(arguments)
    shared = {name: rest.pop(name) for name in StoreArguments.__optional_keys__ & rest.keys()}
    return NewArray(*prepare(url, "r+", shared), rest)


async def create_group(
    url: StoreLike,
    attributes: Mapping[str, Any] | None,
    overwrite: bool,
    arguments: Mapping[str, Any],
) -> GroupHandle:
    store, options = prepare(url, "r+", arguments)
    await refuse_new_zip(store)
    checked = checked_attributes(attributes)
    document = await in_time(store, options, lambda: commit.create_group(store, checked, overwrite))
    return GroupHandle(store, document, options)


async def consolidate_group(
    url: StoreLike, storage_options: Mapping[str, Any] | None
) -> GroupHandle:
    group = await open_group(url, "r+", True, {"storage_options": storage_options})
    await consolidate(group.store, group.document)
    return group
