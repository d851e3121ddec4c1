"""From the inside of a zip file to the file itself, and back."""

from shardwise.storage.base import Storage
from shardwise.storage.opening import storage_like
from shardwise.store.registry import holder_of_zip


def as_zip_file(store: Storage) -> Storage | None:
    """Returns the same path as a plain key, if it is named like a zip file."""
    holder = holder_of_zip(store.backend, store.prefix)
    return None if holder is None else storage_like(store, holder, store.prefix)


def container_of(store: Storage) -> Storage | None:
    """Returns the zip file that may hold all of a store's objects."""
    container = store.features.container
    return storage_like(store, *container) if container else None


def inside_of(file: Storage) -> Storage:
    """Opens a file that is known to be a zip."""
    from shardwise.store.zip.store import ZipStore  # slow to import

    return storage_like(file, ZipStore(file.backend, file.prefix, is_zip=True), file.prefix)


def is_in_zip(store: Storage) -> bool:
    """Whether a store lies in a zip. Only a read tells a remote zip from a folder."""
    from shardwise.store.zip.store import ZipStore

    return isinstance(store.backend, ZipStore) and store.backend.is_zipped
