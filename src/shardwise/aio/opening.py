"""Opening and creating arrays and groups."""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal, TypedDict, Unpack

from shardwise import runtime
from shardwise.aio import consolidation, hierarchy
from shardwise.aio.array import Array
from shardwise.aio.creation import ArrayArguments, ArrayPlan, group_document
from shardwise.aio.documents import Found, find
from shardwise.aio.group import Group
from shardwise.aio.node import Options
from shardwise.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError, ShardwiseError
from shardwise.format.documents import METADATA_NAMES
from shardwise.format.shard import WriteOrder
from shardwise.traffic.opened import OpenedStore, StoreLike, resolve

Mode = Literal["r", "r+"]


class StoreArguments(TypedDict, total=False):
    storage_options: Mapping[str, Any] | None
    fsync: bool
    single_writer: bool
    cache_bytes: int | str
    max_memory: int | str | None


class OpenArguments(StoreArguments, total=False):
    subchunk_write_order: WriteOrder
    write_empty_chunks: bool


class CreateArguments(StoreArguments, ArrayArguments, total=False):
    pass


def prepare(url: StoreLike, mode: str, arguments: Mapping[str, Any]) -> tuple[OpenedStore, Options]:
    if mode not in ("r", "r+"):
        shown = repr(mode) if isinstance(mode, str) else f"a {type(mode).__name__}"  # no secrets
        raise InvalidArgumentError(
            f"mode must be 'r' or 'r+', not {shown}; create_array and create_group make new nodes"
        )
    if unknown := arguments.keys() - OpenArguments.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    rest = dict(arguments)
    flags = rest.pop("fsync", False), bool(rest.pop("single_writer", False))
    store = resolve(url, rest.pop("storage_options", None), *flags)
    if store.prefix.rpartition("/")[2] in METADATA_NAMES:
        store = store.parent() or store
    if mode == "r+":
        store.check_writable()
    return store, Options.checked(mode == "r+", **rest)


async def load(
    store: OpenedStore, options: Options, expect_group: bool, use_consolidated: bool = True
) -> Array | Group:
    """Like `find`, it never waits on disk or in memory."""
    finding = find(store, expect_group and use_consolidated and not options.writable)
    found = await (finding if store.channel.direct else runtime.current().call(finding))
    if found is None:
        raise NotFoundError(f"{store.url}: no Zarr array or group there (no zarr.json or .zarray)")
    document, nodes = found if use_consolidated else Found(found.document)
    if document["node_type"] == "array":
        return Array(store, document, options)
    return Group(store, document, options, nodes)


async def not_an_array(group: Group) -> InvalidArgumentError:
    """Names the arrays on the first levels, since the user most likely meant one of them."""
    arrays, level = list[str](), [("", group)]
    with contextlib.suppress(ShardwiseError):
        while level and not arrays:
            folder, parent = level.pop(0)
            for name, member in await parent.members():
                if isinstance(member, Array):
                    arrays.append(folder + name)
                elif len(level) < 4 and folder.count("/") < 4:
                    level.append((f"{folder}{name}/", member))
    hint = f"; its arrays: {', '.join(arrays[:20])}{', ...' * (len(arrays) > 20)}" if arrays else ""
    return InvalidArgumentError(f"{group.url}: is a group, not an array{hint}")


async def open(
    url: StoreLike, mode: Mode = "r", **arguments: Unpack[OpenArguments]
) -> Array | Group:
    """The array or group at a URL, whichever it is."""
    return await load(*prepare(url, mode, arguments), expect_group=False)


async def open_array(url: StoreLike, mode: Mode = "r", **arguments: Unpack[OpenArguments]) -> Array:
    """Open a Zarr v3 or v2 array; with mode "r+", for writing too."""
    if isinstance(node := await open(url, mode, **arguments), Group):
        raise await not_an_array(node)
    return node


async def open_group(
    url: StoreLike,
    mode: Literal["r", "r+", "a", "w", "w-"] = "r",
    *,
    use_consolidated: bool | None = True,
    **arguments: Unpack[OpenArguments],
) -> Group:
    """Mode "a" creates the group if need be, "w" replaces what is there, and "w-" will not."""
    if mode == "w" or mode == "w-":
        return await create_group(url, overwrite=mode == "w", **arguments)
    if mode == "a":
        with contextlib.suppress(AlreadyExistsError):
            return await create_group(url, **arguments)
        mode = "r+"
    node = await load(*prepare(url, mode, arguments), True, use_consolidated is not False)
    if isinstance(node, Array):
        raise InvalidArgumentError(f"{node.url}: is an array, not a group; use open_array")
    return node


async def create_array(url: StoreLike, **arguments: Unpack[CreateArguments]) -> Array:
    """Create a Zarr v3 array from `shape` and `dtype`, or from `data`. It is sharded by default."""
    return await plan_array(url, arguments).carry_out()


def plan_array(url: StoreLike, arguments: CreateArguments) -> ArrayPlan:
    rest: Any = dict(arguments)
    shared = {name: rest.pop(name) for name in StoreArguments.__optional_keys__ & rest.keys()}
    return ArrayPlan(*prepare(url, "r+", shared), rest)


async def create_group(
    url: StoreLike,
    *,
    attributes: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    **arguments: Unpack[OpenArguments],
) -> Group:
    """Create a Zarr v3 group."""
    (store, options), document = prepare(url, "r+", arguments), group_document(attributes)
    await runtime.current().call(hierarchy.create(store, document, overwrite))
    return Group(store, document, options)


async def consolidate_metadata(
    url: StoreLike, *, storage_options: Mapping[str, Any] | None = None
) -> Group:
    """Copy the metadata of all nodes below a group into it, so that one request opens them all."""
    group = await open_group(url, "r+", storage_options=storage_options)
    await runtime.current().call(consolidation.consolidate(group._store, group._document))
    return group
