"""Where a file system is more than keys and objects: links, and folders that go away."""

import os
import stat
from collections.abc import Iterable

from shardwise.errors import StoreError


def check_absent(top: str, paths: Iterable[str]) -> None:
    """Files below the folder `top` could not be opened. Raise unless they were never written.

    Else a disk that is not mounted, or a git-annex file that is not fetched, would read as empty.
    """
    folders = {path.rpartition("/")[0] for path in paths if not _check_place(path, stat.S_IFREG)}
    while folders:
        missing = [path for path in folders if not _check_place(path, stat.S_IFDIR)]
        if any(len(path) <= len(top) for path in missing):
            raise StoreError(f"{top}: the array's folder is gone; is its disk still mounted?")
        folders = {path.rpartition("/")[0] for path in missing}


def _check_place(path: str, kind: int) -> bool:
    """False if nothing has that name. What has may be new, but must be of that kind."""
    if not os.access(path or "/", os.F_OK, follow_symlinks=False):
        return False
    try:
        found = stat.S_IFMT(os.stat(path or "/").st_mode)
    except OSError:
        if os.path.islink(path):
            raise StoreError(f"{path}: is a link to something that is not there") from None
        return False
    if found != kind:
        raise StoreError(f"{path}: should be a {'folder' if kind == stat.S_IFDIR else 'file'}")
    return True


def is_worth_listing(link: str) -> bool:
    """Not a link to a folder on its own path, as the listing would never end."""
    try:
        target, folder = os.stat(link), link
        while folder != (folder := os.path.dirname(folder)):
            if os.path.samestat(target, os.stat(folder or ".")):
                return False
    except OSError:
        pass  # a broken link is listed, so that whoever reads every object finds it
    return True
