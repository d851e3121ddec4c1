"""Whether two places on disk overlap, directly or by way of symbolic links."""

import os
from collections.abc import Iterator
from pathlib import Path

from shardwise.store.local.paths import is_worth_listing

MOST_HOPS = 40  # links in a row, as Linux allows


def way_into(source: str, place: Path, target: Path, follows_targets_links: bool) -> str | None:
    """Names the link, if any, by which a source reaches into a target folder.

    `source` is the path as it was given, and `place` the real folder or file that holds its data.
    """
    written = [target, *map(_resolved, _links(target))] if follows_targets_links else [target]
    for link in (Path(source).absolute(), *_links(place)):
        end = _resolved(link)
        passes = any(lies_in(hop.parent, target) for hop in _hops(link))
        if passes or any(lies_in(end, it) or lies_in(it, end) for it in written):
            return str(link) if link.is_symlink() else "a link"
    return None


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


def lies_in(path: Path, folder: Path) -> bool:
    """Compares by name and by identity, as a disk may ignore letter case or be mounted twice."""
    if path.is_relative_to(folder):
        return True
    exists = os.path.exists
    return exists(folder) and any(exists(p) and p.samefile(folder) for p in (path, *path.parents))
