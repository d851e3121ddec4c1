"""Refusing a destination that is the source, lies in it, or holds it."""

import contextlib
import secrets
from collections.abc import AsyncIterator
from pathlib import Path

from shardwise.conversion.survey import PROBE
from shardwise.errors import AccessDeniedError, InvalidArgumentError, NotFoundError
from shardwise.storage.base import Storage
from shardwise.storage.folders import folder_of
from shardwise.storage.opening import storage_for
from shardwise.storage.zips import container_of
from shardwise.store.local import links


def _place_of(store: Storage) -> Path | None:
    """Finds the folder on disk, or the zip file there, that holds a store's objects."""
    return folder_of(container_of(store) or store).real_path()


def _refusal(source: Storage, target: Storage, link: str = "") -> InvalidArgumentError:
    way = f" by way of {link}" if link else ""
    return InvalidArgumentError(
        f"{target.url}: the destination overlaps the source {source.url}{way}; "
        "choose one outside it"
    )


def check_names(source: Storage, target: Storage) -> None:
    """Raises if their addresses show that one lies in the other."""
    one, other = _place_of(source), _place_of(target)
    if one and other:
        overlap = links.lies_in(one, other) or links.lies_in(other, one)
    else:
        overlap = source.overlaps(target)
    if overlap:
        raise _refusal(source, target)


def check_places_are_known(source: Storage, target: Storage) -> None:
    """Refuses to replace data if a store is adapted: it may keep some where no probe shows."""
    if source.features.adapted or target.features.adapted:
        hidden = "the source" if source.features.adapted else "this store"
        raise InvalidArgumentError(
            f"{target.url}: is not overwritten, since {hidden} does not tell where its data "
            "is; choose a new destination, or remove this one yourself, but only if the source's "
            "data is not in it"
        )


def check_links(source: Storage, target: Storage, erasing: bool) -> None:
    """Raises if a link joins the two. `erasing` removes the destination's own, unfollowed."""
    one, other = _place_of(source), folder_of(target).real_path()
    if one and other and (link := links.way_into(source.url, one, other, not erasing)):
        raise _refusal(source, target, link)


@contextlib.asynccontextmanager
async def probe(store: Storage) -> AsyncIterator[str]:
    """Stores a file that exists nowhere else for the time being, and yields its key."""
    key = PROBE + secrets.token_hex(8)
    await store.write(key, key.encode())
    try:
        yield key
    finally:
        await store.delete(key)


async def check_before_erasing(source: Storage, target: Storage) -> None:
    """Raises if source and destination overlap under two addresses, as probe files show."""
    for place in await source.features.referenced() if source.features.referenced else ():
        check_names(storage_for(*place), target)
    if _place_of(source) and folder_of(target).real_path():
        return
    if container := container_of(source):  # no file of ours can show up inside a zip
        holder, name = container.as_object()
        for tail in _tails(container.prefix)[:-1]:
            with contextlib.suppress(NotFoundError):
                if (await target.head(tail)).size == (await holder.stat(name)).size:
                    raise _refusal(source, target)
    async with probe(target) as key:
        await check_unseen(source, target, key, key.encode())
    for tail in _tails(source.prefix)[:-1]:
        if [entry async for entry in target.list(tail, recursive=False)]:
            async with probe(target.child(tail)) as key:
                if await _shows(source, key, key.encode()):
                    raise _refusal(source, target)


async def check_unseen(source: Storage, target: Storage, key: str, token: bytes) -> None:
    """Raises if the destination's file with this token in it shows up in the source."""
    if folder_of(source).real_path() and folder_of(target).real_path():
        return
    for tail in _tails(target.prefix):
        if await _shows(source.below(tail), key, token):
            raise _refusal(source, target)


async def _shows(store: Storage, key: str, token: bytes) -> bool:
    with contextlib.suppress(NotFoundError, AccessDeniedError):
        return token in bytes(await (await store.read(key)).read())
    return False


def _tails(path: str) -> list[str]:
    """Each suffix of a path, from the whole path to the empty one."""
    parts = path.split("/") if path else []
    return ["/".join(parts[first:]) for first in range(len(parts) + 1)]
