"""What a store tells the lean transport, so that this can read from it by plain HTTP."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from shardwise.errors import ConflictError

_TARGET = re.compile(r"[!-~]+").fullmatch
_HEADER = re.compile(r"[!#-'*+.^-z|~0-9A-Z-]+: [ -~]*").fullmatch


class Trust(NamedTuple):
    """The certificate authorities of a store's general path."""

    file: str | None
    folder: str | None
    more: str | bytes = ""
    """In PEM."""
    as_python: bool = False

    @classmethod
    def of(cls, variables: Mapping[str, str], more: str | bytes = "", **how: bool) -> "Trust":
        """From a snapshot of the environment."""
        return cls(variables.get("SSL_CERT_FILE"), variables.get("SSL_CERT_DIR"), more, **how)


class Origin(NamedTuple):
    host: str
    port: int
    tls: Trust | None


class Target:
    """Where a request goes, and its first lines. They may hold a secret, so it has no repr."""

    __slots__ = ("head", "origin")

    def __init__(self, origin: Origin, head: bytes) -> None:
        self.origin, self.head = origin, head


class Host:
    """Makes the targets of one server."""

    def __init__(self, url: str, headers: Mapping[str, str], trust: Trust) -> None:
        """Raises `ValueError` for a URL or a header that cannot be sent as it is."""
        parts = urlsplit(url)
        given = {"Host": parts.netloc, "User-Agent": "shardwise", **headers}
        lines = [f"{name}: {value}" for name, value in given.items()]
        if not parts.hostname or "@" in parts.netloc or not all(map(_HEADER, lines)):
            raise ValueError("not plain")
        is_secure = parts.scheme == "https"
        port = parts.port or (443 if is_secure else 80)
        self.origin = Origin(parts.hostname, port, trust if is_secure else None)
        self.root = f"{parts.scheme}://{parts.netloc}"
        self._rest = "".join(f"{line}\r\n" for line in (" HTTP/1.1", *lines))

    def target(self, method: str, url: str) -> Target | str:
        path = url.removeprefix(self.root)
        if not (path.startswith("/") and _TARGET(path)):
            return "the URL is unusual"
        return Target(self.origin, f"{method} {path}{self._rest}".encode())


class DirectStore(ABC):
    """A store whose reads can be plain GET and HEAD requests. Runs on the runtime's loop."""

    may_fail_suffixes = False
    """Whether a 500 may be its answer to every suffix range, which the general path finds out."""

    @property
    def may_follow_redirects(self) -> bool:
        """False if the general path would show a secret to the host that it is led to."""
        return True

    @abstractmethod
    def target(self, method: str, key: str) -> Target | str | None:
        """Where to send a request; or why it cannot be sent; or None, until after `prepare`."""

    async def prepare(self, wanted: Collection[tuple[str, str]]) -> None:  # noqa: B027
        """Finds the credentials, and signs the URLs of these methods and keys."""

    @abstractmethod
    def condition(self, version: str) -> bytes:
        """The header line that pins a request to a version, if there is one."""

    @abstractmethod
    def version_in(
        self, key: str, headers: Mapping[bytes, bytes], size: int, pinned: str | None
    ) -> str | None:
        """The version that the general path would give a reply. Names are in lower case."""

    @abstractmethod
    def changed(self, key: str, version: str) -> ConflictError:
        """The error for an object that is no longer at that version."""


def if_match(etag: str) -> bytes:
    line = f"If-Match: {etag}"
    return f"{line}\r\n".encode() if _HEADER(line) else b""  # the reply's version is compared too
