"""Who may ask: the bearer token, cross-origin access, and the host that a request names."""

import hashlib
import hmac
import ipaddress
import re
import socket

from aiohttp import web

from shardwise.service.protocol.exchange import HTTPError
from shardwise.service.protocol.links import Links
from shardwise.service.settings import Settings

METHODS = "GET, HEAD, OPTIONS"
_EXPOSED = (
    "Accept-Ranges, Content-Length, Content-Range, ETag, Retry-After, WWW-Authenticate, "
    "X-Dtype, X-Shape"
)
_ADDRESS = re.compile(r"[0-9.]+|\[[0-9a-f:.]+\]")  # which a browser never looks up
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
        self._is_local = not (self._token or "*" in settings.cors) and _is_loopback(settings.host)
        origins = (origin.partition("://")[2] for origin in settings.cors)
        self._hosts = {"", "localhost", *map(_name_in, (settings.host, *origins))}
        self._last_host: str | None = None  # that passed

    def headers(self, request: web.BaseRequest) -> dict[str, str]:
        """The headers for every answer to this request, errors too."""
        if not self._by_origin:
            return self._common
        return self._by_origin.get(request.headers.get("Origin"), self._common)

    def options(self, request: web.BaseRequest) -> dict[str, str]:
        allowed = "Access-Control-Allow-Origin" in self.headers(request)
        return {"Allow": METHODS} | (_PREFLIGHT if allowed else {})

    def check_host(self, request: web.BaseRequest) -> None:
        """Stops DNS rebinding, by which a web page points its own name at this machine."""
        if not self._is_local or (host := request.headers.get("Host", "")) == self._last_host:
            return
        name = _name_in(host)
        if not (name in self._hosts or name.endswith(".localhost") or _ADDRESS.fullmatch(name)):
            raise HTTPError(
                403,
                "without a token, a service on loopback answers only to localhost; for another "
                "name, give its origin to --cors, or set SHARDWISE_TOKEN",
            )
        self._last_host = host

    def check_token(self, request: web.BaseRequest) -> None:
        if self._token is None:
            return
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(given), self._token):
            challenge = {"WWW-Authenticate": 'Bearer realm="shardwise"'}
            raise HTTPError(401, "send the token as 'Authorization: Bearer TOKEN'", challenge)


def _is_loopback(host: str) -> bool:
    address = host.strip("[]") if ":" in host else socket.gethostbyname(host)
    return ipaddress.ip_address(address).is_loopback


def _name_in(host: str) -> str:
    """The name without its port."""
    name, colon, port = host.lower().rpartition(":")
    return (name if colon and "]" not in port else host.lower()).removesuffix(".")


def _allowing(origin: str) -> dict[str, str]:
    return {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": _EXPOSED}


def _digest(token: str) -> bytes:
    """Digests have one length, so comparing them does not tell the token's."""
    return hashlib.sha256(token.strip().encode(errors="surrogateescape")).digest()
