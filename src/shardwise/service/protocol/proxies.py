"""Who a request is from, when it comes by way of proxies that the operator trusts."""

import functools
import ipaddress
from collections.abc import Sequence

from aiohttp import web

from shardwise.service.settings import Network

LONGEST = 200  # characters that are taken from a header


class Proxies:
    def __init__(self, trusted: Sequence[Network]) -> None:
        self._trusted, self._is_trusted = trusted, functools.lru_cache(1024)(self._holds)

    def _holds(self, text: str | None) -> bool:
        try:
            address = ipaddress.ip_address(text or "")
        except ValueError:
            return False
        address = getattr(address, "ipv4_mapped", None) or address
        return any(address in network for network in self._trusted)

    def client(self, request: web.BaseRequest) -> str | None:
        """Finds the last untrusted address. What stands before that may be made up."""
        client = request.remote
        if self._trusted and self._is_trusted(client):
            hops = ",".join(request.headers.getall("X-Forwarded-For", ())).split(",")
            while hops and self._is_trusted(client):
                client = hops.pop().strip()[:LONGEST] or client
        return client

    def request_id(self, request: web.BaseRequest) -> str | None:
        if self._trusted and self._is_trusted(request.remote):
            return request.headers.get("X-Request-Id", "")[:LONGEST] or None
        return None
