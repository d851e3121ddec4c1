"""Refusing a destination that is the source, lies in it, or holds it."""

import contextlib
import os
import secrets
from pathlib import Path

from shardwise.conversion.survey import below
from shardwise.errors import AccessDeniedError, InvalidArgumentError, NotFoundError
from shardwise.store.local import LocalStore
from shardwise.traffic.opened import OpenedStore


def folder_of(store: OpenedStore) -> Path | None:
    """Where a store is on disk, with links resolved."""
    return Path(os.path.realpath(store.url)) if isinstance(store.backend, LocalStore) else None


def _refusal(source: OpenedStore, target: OpenedStore) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{target.url}: the destination overlaps the source {source.url}; choose one outside it"
    )


def check_names(source: OpenedStore, target: OpenedStore) -> None:
    if (one := folder_of(source)) and (other := folder_of(target)):
        overlap = _lies_in(one, other) or _lies_in(other, one)
    else:
        places = {(store.backend.endpoint, store.backend.url) for store in (source, target)}
        shorter, longer = sorted((source.folder, target.folder), key=len)
        overlap = len(places) == 1 and longer.startswith(shorter)
    if overlap:
        raise _refusal(source, target)


def _lies_in(path: Path, folder: Path) -> bool:
    """By identity, as a disk may ignore letter case or be mounted twice."""
    return folder.exists() and any(p.exists() and p.samefile(folder) for p in (path, *path.parents))


async def check_before_erasing(source: OpenedStore, target: OpenedStore) -> None:
    """Look for what the names do not tell: links, and one store under two addresses."""
    if (one := folder_of(source)) and (other := folder_of(target)):
        for parent, folders, files in os.walk(one, followlinks=True):
            paths = (os.path.join(parent, name) for name in folders + files)
            if any(_lies_in(Path(p).resolve(), other) for p in paths if os.path.islink(p)):
                raise _refusal(source, target)
        return
    views = [(target, below(source, tail)) for tail in _tails(target.prefix)]
    for tail in _tails(source.prefix)[:-1]:
        if [entry async for entry in target.list(tail, recursive=False)]:
            views.append((target.child(tail), source))
    probe = f".shardwise-probe-{secrets.token_hex(8)}"
    for written, seen in views:
        await written.write(probe, probe.encode())
        try:
            with contextlib.suppress(NotFoundError, AccessDeniedError):
                if await (await seen.read(probe)).read() == probe.encode():
                    raise _refusal(source, target)
        finally:
            await written.delete(probe)


def _tails(path: str) -> list[str]:
    """From the whole path to the empty one."""
    parts = path.split("/") if path else []
    return ["/".join(parts[first:]) for first in range(len(parts) + 1)]
