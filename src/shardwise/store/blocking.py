"""The synchronous interface of disk and memory, which lets a thread skip the event loop."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from shardwise.store.contract import Buffer, Entry

T = TypeVar("T")


class Guard(Protocol):
    """Stops a change, by raising, once a file in `folder` says that it must not be made."""

    folder: str

    def at_once(self) -> None:
        """Checks without waiting, on disk and in memory."""

    async def before_store(self) -> None:
        """Checks before a request to any other store."""

    def uploading(self) -> AbstractAsyncContextManager[None]:
        """Around an upload that takes a while to leave, so is watched closely. It may queue."""

    async def watch(self, change: Coroutine[Any, Any, T], has_left: Callable[[], bool] = ...) -> T:
        """Runs a change that has passed, and breaks it off if the guard fails meanwhile.

        Once all of it `has_left`, the store may perform it all the same.
        """


class ObjectReader(ABC):
    """One version of an object, which stays readable however the key changes."""

    size: int
    version: str | None
    settled = True
    """False while the object could still change without getting another version."""

    @property
    def label(self) -> str | None:
        """A cache key. It changes whenever the version does, and perhaps more often."""
        return self.version

    @abstractmethod
    def read(self, start: int, stop: int) -> Buffer:
        """Exactly those bytes, which must lie within `size`."""

    @abstractmethod
    def read_into(self, start: int, target: memoryview) -> None: ...

    def close(self) -> None:  # noqa: B027
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class BufferReader(ObjectReader):
    """An object's bytes from `start` on, held in memory. Offsets are those in the object."""

    def __init__(self, data: Buffer, version: str | None = None, start: int = 0) -> None:
        self.data, self.start = memoryview(data), start
        self.size, self.version = start + len(data), version

    def read(self, start: int, stop: int) -> Buffer:
        return self.data[start - self.start : stop - self.start]

    def read_into(self, start: int, target: memoryview) -> None:
        source = np.frombuffer(self.data, np.uint8, len(target), start - self.start)
        np.frombuffer(target, np.uint8)[:] = source  # NumPy lets go of the GIL while it copies


class Draft(ABC):
    """An object being written, which no reader sees before `commit`."""

    @abstractmethod
    def append(self, buffers: Sequence[Buffer]) -> None: ...

    @abstractmethod
    def commit(self, if_absent: bool = False, version: str | None = None) -> str | None:
        """Publish the object. The conditions and the result are those of `Store.write`."""

    @abstractmethod
    def close(self) -> None:
        """Release everything; what was not committed is dropped."""


class BlockingStore(ABC):
    """A store that any thread may call. For speed, its methods do not validate keys."""

    guard: Guard | None = None

    def guarded(self, guard: Guard) -> Self:
        """The same store. Each change asks the guard, whose file cannot change in between."""
        other = copy.copy(self)
        other.guard = guard
        return other

    @abstractmethod
    def open(self, key: str) -> ObjectReader | None:
        """Opens an object. None if there is no such object."""

    @abstractmethod
    def draft(self, key: str) -> Draft: ...

    @abstractmethod
    def version(self, key: str) -> str | None:
        """Returns an object's version. None if it is absent, or cannot be examined."""

    @abstractmethod
    def remove(self, key: str, version: str | None = None, at_once: bool = False) -> None:
        """Raises `ConflictError` if the object is not at a given `version`.

        Unless `at_once`, it may wait until no new object could get the version that this one had.
        """

    @abstractmethod
    def scan(self, prefix: str, recursive: bool) -> Iterator[Entry]: ...

    @abstractmethod
    def get_many(self, folder: str, keys: Iterable[str], most: int) -> list[bytes | None]:
        """The first `most` bytes of each `folder + key`: for small objects, cheaper than `open`."""

    def put_many(self, folder: str, bodies: Iterable[tuple[str, Sequence[Buffer]]]) -> None:
        """Replace each `folder + key`."""
        for key, buffers in bodies:
            self.put(folder + key, buffers)

    def check_absent(self, folder: str, keys: Iterable[str]) -> None:  # noqa: B027
        """Raises if a `folder + key` that was not found may have been written all the same."""

    def check_folder(self, folder: str) -> None:  # noqa: B027
        """Raise if the folder of an open node has gone, or a write would silently recreate it."""

    def put(
        self,
        key: str,
        buffers: Sequence[Buffer],
        if_absent: bool = False,
        version: str | None = None,
    ) -> str | None:
        draft = self.draft(key)
        try:
            draft.append(buffers)
            return draft.commit(if_absent, version)
        finally:
            draft.close()


class Disk(BlockingStore):
    """A store on a file system, where a folder can be renamed or emptied as a whole."""

    @abstractmethod
    def move(self, key: str, new_key: str) -> None:
        """Rename a file or a folder. `new_key` must not be a folder with anything in it."""

    @abstractmethod
    def clear(self, prefix: str, keep: Collection[str], markers: Collection[str]) -> None:
        """Remove what is in a folder, but for `keep`. A link is removed, and not followed.

        `markers` name the files that make a folder a node. No subfolder is left half removed with
        one in it, and the folder's own go last, so that a second try still finds a node to replace.
        """
