"""Refusing a destination that is the source, lies in it, or holds it."""

import contextlib
import os
import secrets
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from shardwise.conversion.survey import PROBE
from shardwise.errors import AccessDeniedError, InvalidArgumentError, NotFoundError
from shardwise.storage.base import Storage
from shardwise.storage.opening import storage_for
from shardwise.store.local.paths import is_worth_listing

MOST_HOPS = 40  # links in a row, as Linux allows


def folder_of(store: Storage) -> Path | None:
    """Where a store is on disk, with links resolved."""
    return Path(os.path.realpath(store.url)) if store.features.disk else None


def _place_of(store: Storage) -> Path | None:
    """As `folder_of`; for what is in a zip file, that file."""
    container = store.features.container
    return folder_of(storage_for(*container) if container else store)


def _refusal(source: Storage, target: Storage, link: object = "") -> InvalidArgumentError:
    way = f" by way of {link}" if link else ""
    return InvalidArgumentError(
        f"{target.url}: the destination overlaps the source {source.url}{way}; "
        "choose one outside it"
    )


def check_names(source: Storage, target: Storage) -> None:
    """Raises if their addresses show that one lies in the other."""
    one, other = _place_of(source), _place_of(target)
    if one and other:
        overlap = _lies_in(one, other) or _lies_in(other, one)
    else:
        places = {
            it.features.identity if it.features.adapted else (it.backend.endpoint, it.backend.url)
            for it in (source, target)
        }
        shorter, longer = sorted((source.folder, target.folder), key=len)
        overlap = len(places) == 1 and longer.startswith(shorter)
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
    one, other = _place_of(source), folder_of(target)
    if not (one and other):
        return
    written = [other] if erasing else [other, *(_resolved(link) for link in _links(other))]
    for link in (Path(source.url).absolute(), *_links(one)):
        end = _resolved(link)
        passes = any(_lies_in(hop.parent, other) for hop in _hops(link))
        if passes or any(_lies_in(end, place) or _lies_in(place, end) for place in written):
            raise _refusal(source, target, link if link.is_symlink() else "a link")


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _links(top: Path) -> Iterator[Path]:
    """The symbolic links that a listing follows, at any depth."""
    waiting = [top] if top.is_dir() else []
    seen = {top}
    while waiting:
        with os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(Path(entry))
                elif entry.is_symlink() and is_worth_listing(entry.path):
                    link = Path(entry)
                    yield link
                    if os.path.isdir(link) and (end := _resolved(link)) not in seen:
                        seen.add(end)
                        waiting.append(link)


def _hops(path: Path) -> Iterator[Path]:
    """Where each link is that resolving a path passes through."""
    waiting = [path]
    for _ in range(MOST_HOPS):
        if not waiting:
            return
        step = waiting.pop()
        for link in filter(os.path.islink, (step, *step.parents)):
            hop = _resolved(link.parent) / link.name
            yield hop
            waiting.append(hop.parent / os.readlink(hop))


def _lies_in(path: Path, folder: Path) -> bool:
    """Compares by name and by identity, as a disk may ignore letter case or be mounted twice."""
    if path.is_relative_to(folder):
        return True
    exists = os.path.exists
    return exists(folder) and any(exists(p) and p.samefile(folder) for p in (path, *path.parents))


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
    if _place_of(source) and folder_of(target):
        return
    if container := source.features.container:  # no file of ours can show up inside a zip
        for tail in _tails(container[1])[:-1]:
            with contextlib.suppress(NotFoundError):
                if (await target.head(tail)).size == (await container[0].head(container[1])).size:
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
    if folder_of(source) and folder_of(target):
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
