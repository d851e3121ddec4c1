"""What a store must do."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import NamedTuple, Self, TypeAlias

from shardwise.concurrency import runtime
from shardwise.errors import AccessDeniedError, ConflictError, InvalidArgumentError, StoreError

Buffer: TypeAlias = bytes | bytearray | memoryview
"""Flat, contiguous bytes."""

Body: TypeAlias = Buffer | Sequence[Buffer] | AsyncIterable[Buffer]

Ranges: TypeAlias = Sequence[tuple[int, int | None]]
"""Each has a start and a stop, which is None for the object's end."""

UNSETTLED = "~unsettled"
"""In a version that pins the requests of one read, but is too young to prove anything later."""

SCRATCH_SUFFIX = ".shardwise-partial"
"""Ends the name of every temporary file, folder or object. These are never read as data."""


class ExplainedDenialError(AccessDeniedError):
    """A refusal with a stated cause, such as an archived object. It never stands for absence."""


def is_bare_denial(error: object) -> bool:
    """Whether it is a refusal with no stated cause, as some hosts give for what is absent."""
    return isinstance(error, AccessDeniedError) and not isinstance(error, ExplainedDenialError)


class UnreadableObjectError(StoreError):
    """The object is there, in a form that we cannot unpack. Its neighbours may be fine."""


class NoConditionsError(StoreError):
    """The store cannot make a write conditional. Nothing was written."""

    @classmethod
    def because(cls, cause: str) -> Self:
        """The error with the way out that shardwise's own API has."""
        error = cls(f"{cause}; if nobody else writes, pass single_writer=True")
        error.cause = cause
        return error

    cause = "the store has no conditional writes"


class ResentConflictError(ConflictError):
    """A conflict after an attempt whose outcome is unknown, so the other writer may be us."""


class ObjectInfo(NamedTuple):
    """An object's size and version. A plain web host may give neither."""

    size: int | None
    version: str | None


class Entry(NamedTuple):
    """A row of a listing. A folder's key ends in "/" and its size is 0."""

    key: str
    size: int


class Versioned(Entry):
    """A row of a listing that also tells a version. It may be spelled unlike `ObjectInfo`'s."""

    version: str | None

    def __new__(cls, key: str, size: int, version: str | None = None) -> Self:
        (entry := super().__new__(cls, key, size)).version = version
        return entry


def listed_version(entry: Entry) -> str | None:
    return entry.version if isinstance(entry, Versioned) else None


class Reply(ABC):
    """A read whose headers have come. Take its body once, or close it."""

    info: ObjectInfo
    """Describes the whole object, and not just the range."""
    start: int
    """Where in the object the body begins. Negative, from the end, if a store cannot tell."""

    @abstractmethod
    def stream(self) -> AsyncIterator[Buffer]:
        """The body, piece by piece, fetched no faster than it is taken."""

    async def read(self) -> Buffer:
        """The whole body. One that is cut short raises, here as in `stream`."""
        return b"".join([piece async for piece in self.stream()])

    def close(self) -> None:  # noqa: B027
        """Give up what is left of the body. Harmless once it has been taken."""


class Store(ABC):
    """Objects under keys such as "a/b/c". Subclass it to put arrays on storage of your own."""

    url: str = "store:"
    """Names the store in messages, so it holds no secret."""

    writable: bool = True

    @property
    def endpoint(self) -> str:
        """Stores with the same endpoint share a link estimate and a concurrency limit."""
        return self.url

    def locate(self, key: str) -> str:
        """The full name of a key, for messages."""
        return f"{self.url.removesuffix('/')}/{key}"

    @abstractmethod
    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        """Begin to read `object[start:stop]`, and return when the headers have come.

        A negative `start`, with no `stop`, asks for the last bytes. As with a slice, a range
        past the end comes back short or empty. Raises `NotFoundError`; or, if `version` is
        given and the object is at another or gone, `ConflictError`.
        """

    @abstractmethod
    async def head(self, key: str) -> ObjectInfo:
        """Raises `NotFoundError`."""

    @abstractmethod
    async def write(
        self, key: str, body: Body, *, if_absent: bool = False, version: str | None = None
    ) -> str | None:
        """Replace the object atomically, and return its new version.

        Raises `ConflictError` if `if_absent` or `version` does not hold. If a streamed body
        raises, or the call is cancelled while it streams, the object stays as it was.
        """

    @abstractmethod
    async def delete(self, key: str) -> None:
        """Deleting an absent object is no error."""

    @abstractmethod
    def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        """The objects in the folder `prefix`, by full key and in any order.

        Without `recursive`, its own objects and its subfolders.
        """

    async def read_ranges(self, key: str, ranges: Ranges) -> Sequence[bytes]:
        """The bytes of each `(start, stop)`, all from one version of the object."""
        check_ranges(ranges)
        found, version = [], None
        for start, stop in ranges:
            reply = await self.read(key, start, stop, version=version)
            version = reply.info.version
            found.append(bytes(await reply.read()))
        return found


def scratch_name() -> str:
    return f".{runtime.current().token()}{SCRATCH_SUFFIX}"


def is_scratch(key: str) -> bool:
    return f"{SCRATCH_SUFFIX}/" in f"{key}/"


def as_folder(prefix: str) -> str:
    """What every key in that folder starts with: the prefix and a slash, or "" for the root."""
    return f"{prefix.strip('/')}/".lstrip("/")


def folders_above(key: str) -> list[str]:
    """Of "a/b/c", "a" and "a/b"."""
    return [key[:at] for at, letter in enumerate(key) if letter == "/"]


def is_settled(version: str | None) -> bool:
    """Whether the object cannot change without getting another version."""
    return version is not None and UNSETTLED not in version


def check_ranges(ranges: Ranges) -> None:
    for start, stop in ranges:
        if start < 0 or (stop is not None and stop < start):
            raise InvalidArgumentError(f"a range needs 0 <= start <= stop, not {(start, stop)}")


def check_key(key: str) -> str:
    """Refuse a key that could lead out of its store, or that stores would read differently."""
    if {"", ".", ".."}.intersection(key.split("/")) or "\0" in key or "\n" in key:
        raise InvalidArgumentError(
            f"{key!r} is no valid key: its parts may not be empty, '.' or '..', "
            "or hold a NUL or a newline"
        )
    return key
