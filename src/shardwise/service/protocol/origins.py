"""Which pages may read: cross-origin access, and the host that a request names."""

import ipaddress
import re
import socket

from aiohttp import web

from shardwise.service.protocol.exchange import HTTPError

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


class CommonHeaders:
    """The headers of every answer, errors too."""

    def __init__(self, cors: tuple[str, ...], max_age: int, is_public: bool) -> None:
        freshness = f"max-age={max_age}" if max_age else "no-cache"
        self._common = {
            "Server": "shardwise",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": freshness if is_public else f"private, {freshness}",
        }
        self._by_origin: dict[str | None, dict[str, str]] = {}
        # A browser's cache must not show what one token fetched to whoever signs in next.
        varies = ["Origin"] * bool(cors and "*" not in cors) + ["Authorization"] * (not is_public)
        self._common |= {"Vary": ", ".join(varies)} if varies else {}
        if "*" in cors:
            self._common |= _allowing("*")
        elif cors:
            self._by_origin = {origin: self._common | _allowing(origin) for origin in cors}

    def for_request(self, request: web.BaseRequest) -> dict[str, str]:
        if not self._by_origin:
            return self._common
        return self._by_origin.get(request.headers.get("Origin"), self._common)

    def for_preflight(self, request: web.BaseRequest) -> dict[str, str]:
        allowed = "Access-Control-Allow-Origin" in self.for_request(request)
        return {"Allow": METHODS} | (_PREFLIGHT if allowed else {})


class HostCheck:
    """Stops DNS rebinding, by which a web page points its own name at this machine."""

    def __init__(self, host: str | None, cors: tuple[str, ...]) -> None:
        """Without the `host` that is listened on, each connection's own address counts."""
        self._host = host
        self._applies = "*" not in cors and (host is None or _is_loopback(host))
        origins = (origin.partition("://")[2] for origin in cors)
        self._names = {"", "localhost", *map(_name_in, (host or "", *origins))}
        self._last: str | None = None  # that passed

    def check(self, request: web.BaseRequest) -> None:
        if not self._applies or (host := request.headers.get("Host", "")) == self._last:
            return
        name = _name_in(host)
        if name in self._names or name.endswith(".localhost") or _ADDRESS.fullmatch(name):
            self._last = host
        elif self._host or _came_by_loopback(request):
            raise HTTPError(
                403,
                "without a token, a service on loopback answers only to localhost; for another "
                "name, give its origin to --cors (in Python, cors=), or use a token",
            )


def _is_loopback(host: str) -> bool:
    address = host.strip("[]") if ":" in host else socket.gethostbyname(host)
    return ipaddress.ip_address(address).is_loopback


def _came_by_loopback(request: web.BaseRequest) -> bool:
    own = request.get_extra_info("sockname")
    return isinstance(own, tuple) and _is_loopback(own[0])


def _name_in(host: str) -> str:
    """The name without its port."""
    name, colon, port = host.lower().rpartition(":")
    return (name if colon and "]" not in port else host.lower()).removesuffix(".")


def _allowing(origin: str) -> dict[str, str]:
    return {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": _EXPOSED}
