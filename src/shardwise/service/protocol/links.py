"""Signed prefixes that stand in for the token, for one path and until a time, with no state."""

import hashlib
import hmac
import json
import re
import time

from shardwise.service.protocol.exchange import HTTPError

DEFAULT_SECONDS, MOST_SECONDS = 24 * 3600, 366 * 24 * 3600
_GRANT = re.compile(r"([0-9]{1,12})\.([0-9]{1,2})\.([0-9a-f]{32})")
_ANYWHERE = re.compile(r"(?<=^/s/)[^/?]+|[0-9]{10}(\.|%2[Ee])[0-9]{1,2}(\.|%2[Ee])[0-9a-f]{32}")


def hidden(address: str) -> str:
    """The address without its signed prefix, even a misplaced one, for the log."""
    return _ANYWHERE.sub("-", address)


class Links:
    def __init__(self, token: str) -> None:
        # A slow derivation, since whoever holds a link could otherwise try tokens quickly.
        secret = token.strip().encode(errors="surrogateescape")
        self._key = hashlib.scrypt(secret, salt=b"shardwise links", n=2**14, r=8, p=1)

    def _signature(self, until: str, parts: list[str]) -> str:
        return hmac.digest(self._key, json.dumps([until, parts]).encode(), "sha256").hex()[:32]

    def prefix(self, name: str, path: str, seconds: int) -> str:
        until, parts = str(int(time.time()) + 1 + seconds), _parts(name, path)
        return f"/s/{until}.{len(parts)}.{self._signature(until, parts)}"

    def check(self, grant: str, name: str, key: str) -> None:
        """A grant holds the depth of its path, so that much of the request's must be signed."""
        match = _GRANT.fullmatch(grant)
        parts = _parts(name, key)[: int(match[2])] if match else []
        fits = match and match[2] == str(len(parts))
        if not (match and fits and hmac.compare_digest(match[3], self._signature(match[1], parts))):
            raise HTTPError(403, "this link is for another path, or is no longer valid")
        if time.time() >= int(match[1]):
            raise HTTPError(403, "this link has expired")


def _parts(name: str, key: str) -> list[str]:
    return [name, *filter(None, key.split("/"))]


def seconds_from(text: str | None) -> int:
    if text is None:
        return DEFAULT_SECONDS
    if not (re.fullmatch("[0-9]{1,9}", text := text.strip()) and 1 <= int(text) <= MOST_SECONDS):
        raise HTTPError(400, f"expires is the seconds from now, between 1 and {MOST_SECONDS}")
    return int(text)
