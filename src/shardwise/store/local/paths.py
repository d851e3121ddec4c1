"""Telling a file that was never written from a broken link or a folder that has gone."""

import contextlib
import os
import stat
from collections.abc import Iterable

from shardwise.errors import StoreError


def check_links(path: str) -> None:
    """A file could not be opened. Raise if that is because a link on its way is broken.

    Otherwise an unmounted disk, or a git-annex file that is not fetched, would read as empty.
    """
    while path and not os.access(path, os.F_OK, follow_symlinks=False):
        path = path.rpartition("/")[0]
    if path and not os.access(path, os.F_OK) and os.path.islink(path):
        raise StoreError(f"{path}: is a link to something that is not there")


def check_absent(top: str, paths: Iterable[str]) -> None:
    """Objects of the array in the folder `top` were not found. Raise unless never written."""
    folders = {path.rpartition("/")[0] for path in paths if not _check_place(path, stat.S_IFREG)}
    while folders:
        if any(len(path) <= len(top) for path in folders):
            check_folder(top)
        missing = [p for p in folders if len(p) > len(top) and not _check_place(p, stat.S_IFDIR)]
        folders = {path.rpartition("/")[0] for path in missing}


def check_folder(top: str) -> None:
    """Raise if a node's folder has gone, or is empty as a mount point is without its disk."""
    if not os.access(f"{top}/zarr.json", os.F_OK):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(top) as names:
            if next(names, None):
                return
        raise StoreError(f"{top}: the folder is gone or empty; is its disk still mounted?")


def _check_place(path: str, kind: int) -> bool:
    """Whether the path exists, as it may by now. Raises if it is not of that file type."""
    if not os.access(path or "/", os.F_OK, follow_symlinks=False):
        return False
    try:
        found = stat.S_IFMT(os.stat(path or "/").st_mode)
    except OSError:
        check_links(path)
        return False
    if found != kind:
        raise StoreError(f"{path}: should be a {'folder' if kind == stat.S_IFDIR else 'file'}")
    return True


def is_worth_listing(link: str) -> bool:
    """Whether to follow a link. One to its own ancestor would make a listing endless."""
    try:
        target, folder = os.stat(link), link
        while folder != (folder := os.path.dirname(folder)):
            if os.path.samestat(target, os.stat(folder or ".")):
                return False
    except OSError:
        pass  # a broken link is listed, so that whoever reads every object finds it
    return True
