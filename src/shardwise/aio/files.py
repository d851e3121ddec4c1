"""The JSON files that hold metadata: reading one, and changing one by compare-and-swap."""

import contextlib
import re
import secrets
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from shardwise.errors import MetadataError, NotFoundError, TransientError
from shardwise.format import documents
from shardwise.format.documents import Document
from shardwise.store.contract import NoConditionsError, ResentConflictError
from shardwise.traffic.opened import OpenedStore

# Two appends of one length write the same JSON, so after a lost reply a writer could not tell its
# own change from another's. Each therefore signs the file with a random line of white space, which
# every JSON reader ignores, and the last few signatures are kept.
_SIGNATURE = re.compile(rb"^[ \t]{40}$", re.MULTILINE)
MOST_SIGNATURES = 16


class File(NamedTuple):
    document: Document | None = None
    version: str | None = None
    signatures: tuple[bytes, ...] = ()


def new_signature() -> bytes:
    return bytes(b" \t"[n & 1] for n in secrets.token_bytes(40))


@contextlib.contextmanager
def naming(where: str) -> Iterator[None]:
    try:
        yield
    except MetadataError as error:
        raise MetadataError(f"{where}: {error}") from error


async def read_signed(store: OpenedStore, name: str) -> File:
    """On disk and in memory, it never waits."""
    key, channel = store.folder + name, store.channel
    with naming(store.locate(name)):
        if channel.direct:
            if (handle := channel.direct.open(key)) is None:
                return File()
            with handle:
                documents.check_size(handle.size)
                data, version = bytes(handle.read(0, handle.size)), handle.version
        else:
            try:
                fetched = await channel.fetch(key, check=documents.check_size)
            except NotFoundError:
                return File()
            documents.check_size(len(fetched.data))
            data, version = bytes(fetched.data), fetched.info.version
        signatures = _SIGNATURE.findall(data, data.rfind(b"}") + 1)[-MOST_SIGNATURES:]
        return File(documents.parse(data), version, tuple(signatures))


async def read_file(store: OpenedStore, name: str) -> tuple[Document | None, str | None]:
    """A JSON file and its version; None if there is none."""
    return (await read_signed(store, name))[:2]


async def require_swap(store: OpenedStore, key: str, exists: bool, version: str | None) -> None:
    """Before replacing what was just read. Raises if that could undo another's write."""
    if exists and version is None and not store.channel.single_writer:
        raise NoConditionsError(
            f"{store.backend.locate(key)}: the store gives no versions, so changing it could lose "
            "an update; if nobody else writes, pass single_writer=True"
        )
    await store.channel.require_conditions(key)


async def change_file(
    store: OpenedStore,
    name: str,
    change: Callable[[Document | None], Awaitable[Document | None]],
    *,
    sign: bytes | None = None,
    after: bytes | None = None,
    always: bool = False,
) -> Document | None:
    """Swap in what `change` makes of the file, unless that is None, and return the outcome.

    `change` is called again after a conflict: also on its own result, unless we `sign`.
    With `after`, nothing is changed unless that is the last signature.
    `always` writes a file that has not changed too, which shows that it can be written.
    """
    key = store.folder + name
    in_doubt: tuple[File, Document] | None = None

    async def attempt() -> Document | None:
        nonlocal in_doubt
        old = await read_signed(store, name)
        if sign and in_doubt and _has_landed(store.locate(name), sign, in_doubt[0], old):
            return in_doubt[1]
        if after and old.signatures[-1:] != (after,):
            return old.document
        in_doubt, new = None, await change(old.document)
        # By repr, since to Python 1, 1.0 and True are equal.
        if new is None or (repr(new) == repr(old.document) and not (always or sign)):
            return old.document
        with naming(store.locate(name)):
            data = documents.serialize(new)
        signatures = (*old.signatures, *filter(None, [sign]))[-MOST_SIGNATURES:]
        await require_swap(store, key, old.document is not None, old.version)
        try:
            body = b"\n".join([data, *signatures])
            await store.channel.write(key, [body], old.document is None, old.version)
        except ResentConflictError:
            in_doubt = old, documents.parse(data)
            raise
        return documents.parse(data)

    return await store.channel.until_no_conflict(attempt)


def _has_landed(name: str, signature: bytes, before: File, now: File) -> bool:
    if signature in now.signatures:
        return True
    if len(now.signatures) == MOST_SIGNATURES and {*before.signatures}.isdisjoint(now.signatures):
        raise TransientError(
            f"{name}: a reply was lost, and others have changed the file too often since to tell "
            "whether this change was made"
        )
    return False
