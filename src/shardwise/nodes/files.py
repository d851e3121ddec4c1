"""The JSON files that hold metadata: reading one, and changing one by compare-and-swap."""

import contextlib
import re
import secrets
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from shardwise.errors import MetadataError, TransientError
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.store.contract import ResentConflictError
from shardwise.traffic.folder import StoreFolder

# Two appends of one length write the same JSON, so after a lost reply a writer could not tell its
# own change from another's. Each therefore signs the file with a random line of white space, which
# every JSON reader ignores, and the last few signatures are kept.
_SIGNATURE = re.compile(rb"^[ \t]{40}$", re.MULTILINE)
MOST_SIGNATURES = 16
_APPENDER_MARK = b"\t" * 41  # a line that an appender leaves for good, before it stores anything


class File(NamedTuple):
    document: Document | None = None
    version: str | None = None
    signatures: tuple[bytes, ...] = ()
    has_had_appender: bool = False

    @property
    def is_reserved(self) -> bool:
        """Whether an appender may be storing values beyond the shape."""
        return bool(self.signatures) and self.signatures[-1].startswith(b"\t")


def new_signature(reserving: bool = False) -> bytes:
    """Forty random spaces and tabs. The first is a tab only if it is `reserving`."""
    return bytes(b" \t"[n & 1] for n in (reserving, *secrets.token_bytes(39)))


@contextlib.contextmanager
def naming(where: str) -> Iterator[None]:
    """Put `where` in front of the message of any `MetadataError`."""
    try:
        yield
    except MetadataError as error:
        raise type(error)(f"{where}: {error}") from error


async def read_file(store: StoreFolder, name: str) -> File:
    """Its document is None if there is no such file. On disk and in memory, it never waits."""
    with naming(store.locate(name)):
        found = await store.channel.fetch_file(store.folder + name, documents.check_size)
        if found is None:
            return File()
        data, version = found
        trailer = data[data.rfind(b"}") + 1 :]
        signatures = _SIGNATURE.findall(trailer)[-MOST_SIGNATURES:]
        return File(documents.parse(data), version, tuple(signatures), _APPENDER_MARK in trailer)


async def change_file(
    store: StoreFolder,
    name: str,
    change: Callable[[Document | None], Awaitable[Document | None]],
    *,
    sign: bytes | None = None,
    check: Callable[[File], object] | None = None,
    always: bool = False,
    as_appender: bool = False,
) -> Document | None:
    """Swap in what `change` makes of the file, unless that is None, and return the outcome.

    `change` is called again after a conflict. After a lost reply it may get its own result, unless
    `sign` gives a signature by which to recognise our write.
    `check` sees the file before each attempt, and may raise.
    `always` writes a file that has not changed too, which shows that it can be written.
    `as_appender` marks the file as having had an appender.
    """
    key = store.folder + name
    in_doubt: tuple[File, Document] | None = None

    async def attempt() -> Document | None:
        nonlocal in_doubt
        old = await read_file(store, name)
        if sign and in_doubt and _has_landed(store.locate(name), sign, in_doubt[0], old):
            return in_doubt[1]
        if check:
            check(old)
        in_doubt, new = None, await change(old.document)
        # By repr, since to Python 1, 1.0 and True are equal.
        if new is None or (repr(new) == repr(old.document) and not (always or sign)):
            return old.document
        with naming(store.locate(name)):
            data = documents.serialize(new)
        signatures = (*old.signatures, *filter(None, [sign]))[-MOST_SIGNATURES:]
        await store.channel.require_swap(key, old.document is not None and old.version is None)
        try:
            marks = [_APPENDER_MARK] if as_appender or old.has_had_appender else []
            body = b"\n".join([data, *marks, *signatures])
            await store.channel.write(key, [body], old.document is None, old.version)
        except ResentConflictError:
            in_doubt = old, documents.parse(data)
            raise
        return documents.parse(data)

    return await store.channel.until_no_conflict(attempt)


async def rewrite_unchanged(
    store: StoreFolder,
    name: str,
    check: Callable[[File], object] | None = None,
    as_appender: bool = False,
) -> None:
    """Raises unless the file, if there is one, can be changed."""

    async def keep(file: Document | None) -> Document | None:
        return file

    await change_file(store, name, keep, check=check, always=True, as_appender=as_appender)


def _has_landed(name: str, signature: bytes, before: File, now: File) -> bool:
    if signature in now.signatures:
        return True
    if len(now.signatures) == MOST_SIGNATURES and {*before.signatures}.isdisjoint(now.signatures):
        raise TransientError(
            f"{name}: a reply was lost, and others have changed the file too often since to tell "
            "whether this change was made"
        )
    return False
