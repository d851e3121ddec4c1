"""Signed prefixes that stand in for a token, for one path and until a time, with no state."""

import hmac
import json
import re
import time
from collections.abc import Mapping

from shardwise.service.protocol.exchange import HTTPError
from shardwise.service.protocol.tokens import CHALLENGE, Token

DEFAULT_SECONDS, MOST_SECONDS = 24 * 3600, 366 * 24 * 3600
# The end, the depth of the path, the token's id if it has one, and the signature.
_GRANT = re.compile(r"([0-9]{1,12})\.([0-9]{1,2})\.([0-9a-f]{16}|)([0-9a-f]{32})")
_ANYWHERE = re.compile(r"(?<=^/s/)[^/?]+|[0-9]{10}(\.|%2[Ee])[0-9]{1,2}(\.|%2[Ee])[0-9a-f]{32,48}")


def hidden(address: str) -> str:
    """The address without its signed prefix, even a misplaced one, for the log."""
    return _ANYWHERE.sub("-", address)


def prefix(token: Token, name: str, path: str, seconds: int) -> str:
    until, parts = str(int(time.time()) + 1 + seconds), _parts(name, path)
    return f"/s/{until}.{len(parts)}.{token.link_id}{_signature(token, until, parts)}"


def check(tokens: Mapping[str, Token], grant: str, name: str, key: str) -> tuple[Token, int]:
    """Returns the token that made a link, and how many parts of the key the link fixes.

    A grant holds the depth of its path, so that much of the request's must be signed.
    """
    if (match := _GRANT.fullmatch(grant)) and (token := tokens.get(match[3])) and token.opens(name):
        parts = _parts(name, key)[: int(match[2])]
        is_signed = hmac.compare_digest(match[4], _signature(token, match[1], parts))
        if is_signed and match[2] == str(len(parts)):
            if time.time() >= int(match[1]):
                raise HTTPError(403, "this link has expired", CHALLENGE)
            return token, len(parts) - 1
    raise HTTPError(403, "this link is for another path, or is no longer valid", CHALLENGE)


def _signature(token: Token, until: str, parts: list[str]) -> str:
    return hmac.digest(token.link_key, json.dumps([until, parts]).encode(), "sha256").hex()[:32]


def _parts(name: str, key: str) -> list[str]:
    return [name, *filter(None, key.split("/"))]


def seconds_from(text: str | None) -> int:
    if text is None:
        return DEFAULT_SECONDS
    if not (re.fullmatch("[0-9]{1,9}", text := text.strip()) and 1 <= int(text) <= MOST_SECONDS):
        raise HTTPError(400, f"expires is the seconds from now, between 1 and {MOST_SECONDS}")
    return int(text)
