"""Who may ask: the bearer token, and cross-origin access."""

import hashlib
import hmac

from aiohttp import web

from shardwise.service.protocol.exchange import HTTPError
from shardwise.service.protocol.links import Links
from shardwise.service.settings import Settings

METHODS = "GET, HEAD, OPTIONS"
_EXPOSED = (
    "Accept-Ranges, Content-Length, Content-Range, ETag, Retry-After, WWW-Authenticate, "
    "X-Dtype, X-Shape"
)
_PREFLIGHT = {
    "Access-Control-Allow-Methods": METHODS,
    # The wildcard covers all but Authorization. The others are for clients that know no wildcard.
    "Access-Control-Allow-Headers": "Authorization, Range, If-Match, If-None-Match, If-Range, *",
    "Access-Control-Allow-Private-Network": "true",
    "Access-Control-Max-Age": "7200",
}


class Access:
    def __init__(self, settings: Settings) -> None:
        self._token = None if settings.token is None else _digest(settings.token)
        self.links = None if settings.token is None else Links(settings.token)
        freshness = f"max-age={settings.max_age}" if settings.max_age else "no-cache"
        self._common = {
            "Server": "shardwise",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": f"private, {freshness}" if self._token else freshness,
        }
        self._by_origin: dict[str | None, dict[str, str]] = {}
        if "*" in settings.cors:
            self._common |= _allowing("*")
        elif settings.cors:
            self._common["Vary"] = "Origin"
            self._by_origin = {origin: self._common | _allowing(origin) for origin in settings.cors}

    def headers(self, request: web.BaseRequest) -> dict[str, str]:
        """For every answer to this request, errors too."""
        if not self._by_origin:
            return self._common
        return self._by_origin.get(request.headers.get("Origin"), self._common)

    def options(self, request: web.BaseRequest) -> dict[str, str]:
        allowed = "Access-Control-Allow-Origin" in self.headers(request)
        return {"Allow": METHODS} | (_PREFLIGHT if allowed else {})

    def check_token(self, request: web.BaseRequest) -> None:
        if self._token is None:
            return
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(given), self._token):
            challenge = {"WWW-Authenticate": 'Bearer realm="shardwise"'}
            raise HTTPError(401, "send the token as 'Authorization: Bearer TOKEN'", challenge)


def _allowing(origin: str) -> dict[str, str]:
    return {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": _EXPOSED}


def _digest(token: str) -> bytes:
    """Digests have one length, so comparing them does not tell the token's."""
    return hashlib.sha256(token.strip().encode(errors="surrogateescape")).digest()
