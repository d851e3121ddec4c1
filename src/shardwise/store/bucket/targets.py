"""The lean transport's URLs for a bucket: plain, with a token, or signed by obstore."""

import asyncio
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import quote

from shardwise.concurrency import runtime
from shardwise.store import environment
from shardwise.store.bucket import extension
from shardwise.store.bucket.renewal import ForgivingProvider
from shardwise.store.direct import Host, Target, Trust

SIGNED_FOR = timedelta(minutes=15)  # as long as S3 lets a clock be wrong
REUSED_FOR = 30.0  # seconds; obstore renews the credentials that it finds five minutes early
MARGIN = 45.0  # seconds before a provider's credentials expire, from which we do not use them
MOST_KEPT = 4096

Wanted = Collection[tuple[str, str]]


def _now() -> float:
    return runtime.current().clock.wall()


class Targets(ABC):
    """As the methods of `DirectStore`, for one set of credentials."""

    def __init__(self, variables: Mapping[str, str], trust: Trust) -> None:
        self._variables, self._trust = variables, trust

    @abstractmethod
    def target(self, method: str, key: str) -> Target | str | None: ...

    async def prepare(self, wanted: Wanted) -> None:  # noqa: B027
        pass

    def _host(self, url: str, headers: Mapping[str, str]) -> Host | str:
        try:
            host = Host(url, headers, self._trust)
        except ValueError:
            return "the URL is unusual"
        return "a proxy is set" if environment.has_proxy(self._variables, host.root) else host


class PlainTargets(Targets):
    """Keys below one URL, all with the same query and headers."""

    def __init__(
        self, *setting: Any, url: str, query: str = "", headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(*setting)
        self._url, self._query = url, query and f"?{query.lstrip('?')}"
        self._server = self._host(url, headers or {})

    def target(self, method: str, key: str) -> Target | str | None:
        if isinstance(self._server, str):
            return self._server
        return self._server.target(method, f"{self._url}/{quote(key)}{self._query}")


class TokenTargets(PlainTargets):
    """With the bearer token of a credential provider, which is asked again before it expires."""

    def __init__(self, *setting: Any, url: str, provide: Callable[[], Any]) -> None:
        super().__init__(*setting, url=url)
        self._provide, self._good_until, self._asking = provide, 0.0, asyncio.Lock()

    def target(self, method: str, key: str) -> Target | str | None:
        return super().target(method, key) if _now() < self._good_until else None

    async def prepare(self, wanted: Wanted) -> None:
        async with self._asking:
            if _now() >= self._good_until:
                await self._renew()

    async def _renew(self) -> None:
        if inspect.isawaitable(found := await runtime.current().work(self._provide)):
            found = await found
        self._server = self._host(self._url, {"Authorization": f"Bearer {found['token']}"})
        expiry = found.get("expires_at")
        self._good_until = expiry.timestamp() - MARGIN if expiry else math.inf


class SignedTargets(Targets):
    """A URL for each method and key. With `has_keys`, signing asks nobody, so needs no waiting."""

    def __init__(
        self,
        *setting: Any,
        client: Any,
        has_keys: bool,
        headers: Mapping[str, str] | None = None,
        provider: ForgivingProvider | None = None,
    ) -> None:
        super().__init__(*setting)
        self._client, self._has_keys, self._headers = client, has_keys, headers or {}
        self._provider = provider
        self._server: Host | str | None = None
        self._signed: dict[tuple[str, str], tuple[Target | str, float]] = {}

    def target(self, method: str, key: str) -> Target | str | None:
        target, good_until = self._signed.get((method, key), (None, 0.0))
        if (now := _now()) < good_until:
            return target
        if not self._has_keys:
            return None
        signed_as = method
        if isinstance(self._client, extension.obstore.store.AzureStore):
            if quote(key) != key:  # obstore would sign it as escaped, which Azure denies
                return "no URL could be signed"
            signed_as = "GET"  # Azure signs a right, not a method, and obstore gives a HEAD none
        try:
            url = extension.obstore.sign(self._client, signed_as, key, SIGNED_FOR)  # type: ignore[call-overload]
        except Exception:  # the general path will say what is wrong with the key
            return "no URL could be signed"
        return self._keep(method, key, url, now)

    async def prepare(self, wanted: Wanted) -> None:
        for method in () if self._has_keys else {method for method, _ in wanted}:
            keys, now = [key for other, key in wanted if other == method], _now()
            urls = await extension.obstore.sign_async(self._client, method, keys, SIGNED_FOR)  # type: ignore[call-overload]
            for key, url in zip(keys, urls):
                self._keep(method, key, url, now)

    def _keep(self, method: str, key: str, url: str, signed_at: float) -> Target | str:
        server = self._server = self._server or self._host(url, self._headers)
        target = server if isinstance(server, str) else server.target(method, url)
        if len(self._signed) >= MOST_KEPT:
            self._signed = dict([*self._signed.items()][MOST_KEPT // 2 :])
        self._signed.pop((method, key), None)
        expiry = self._provider.expiry if self._provider else math.inf
        self._signed[method, key] = target, min(signed_at + REUSED_FOR, expiry - MARGIN)
        return target
