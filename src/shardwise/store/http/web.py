"""One web request, through its proxy and its redirects. Runs on the runtime's loop."""

import functools
import os
import ssl
from collections.abc import Mapping
from urllib.parse import quote, urljoin

import aiohttp
from yarl import URL

from shardwise.concurrency import runtime
from shardwise.errors import StoreError, TransientError
from shardwise.store import denials, environment
from shardwise.store.direct import Host, Target, Trust
from shardwise.store.remote import CONNECT_TIMEOUT, SILENCE_TIMEOUT

# A cache on the way is to ask the host whether its copy is still good.
COMMON_HEADERS = {"Accept-Encoding": "identity", "Cache-Control": "max-age=0"}
FAILURES = (aiohttp.ClientError, OSError)
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10


class HttpSession:
    """Sends the user's headers to their own host only, and keeps the cookies of a login."""

    def __init__(self, origin: str, own_headers: Mapping[str, str]) -> None:
        self._home, self._own_headers = URL(origin), own_headers
        self._cookies = aiohttp.CookieJar(unsafe=True, quote_cookie=False)  # unsafe: by IP too
        self._proxies: dict[tuple[str, str], str | None] = {}

    @functools.cached_property
    def _direct(self) -> Host | str:
        if self._proxy(self._home):
            return "a proxy is set"
        headers = {**COMMON_HEADERS, **self._own_headers}
        try:
            return Host(str(self._home), headers, Trust.of(os.environ, as_python=True))
        except ValueError:
            return "a header is unusual"

    def target(self, method: str, url: str) -> Target | str:
        """As `DirectStore.target`."""
        host = "the host has set cookies" if len(self._cookies) else self._direct
        return host if isinstance(host, str) else host.target(method, url)

    async def request(
        self, method: str, url: URL, headers: Mapping[str, str], name: str
    ) -> aiohttp.ClientResponse:
        # aiohttp's own redirects would respell a signed query, and pass on all headers but one.
        for _ in range(_MOST_REDIRECTS + 1):
            try:
                response = await _session().request(
                    method,
                    url,
                    headers=self._headers(url, headers),
                    proxy=self._proxy(url),
                    allow_redirects=False,
                )
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return response
                response.release()
                self._cookies.update_cookies(response.cookies, url)
                target = escape(response.headers["Location"].partition("#")[0])
                url = URL(urljoin(str(url), target), encoded=True)
            except ValueError as error:
                if isinstance(error, aiohttp.ClientSSLError):
                    raise translate(error, name) from None
                raise StoreError(f"{name}: a redirect or the proxy has no valid URL") from None
            except FAILURES as error:
                raise translate(error, name) from None
            if url.scheme not in ("http", "https"):
                raise StoreError(f"{name}: redirected to something that is no web address")
        raise StoreError(f"{name}: too many redirects")

    def _headers(self, url: URL, common: Mapping[str, str]) -> dict[str, str]:
        home, headers = self._home, {**common}
        place = (url.scheme, url.port)
        upgraded = place == ("https", 443) and home.is_default_port()
        if url.raw_host == home.raw_host and (upgraded or place == (home.scheme, home.port)):
            headers |= self._own_headers
        if len(self._cookies) and (cookies := self._cookies.filter_cookies(url)):
            pairs = [f"{name}={cookie.coded_value}" for name, cookie in cookies.items()]
            headers["Cookie"] = "; ".join(filter(None, [headers.get("Cookie"), *pairs]))
        return headers

    def _proxy(self, url: URL) -> str | None:
        if (place := (url.scheme, url.raw_authority.rpartition("@")[2])) not in self._proxies:
            self._proxies[place] = environment.find_proxy(*place)
        return self._proxies[place]


def escape(text: str) -> str:
    """A signature covers a URL as it was written, so what is escaped stays as it is."""
    return quote(text, safe="%/?:@!$&'()*+,;=[]", errors="surrogateescape")


async def header_of(url: str, name: str, authorities: str | bytes | None) -> str:
    """A header of the reply to an anonymous HEAD, whatever its status; "" if there is none."""
    origin = URL(url).origin()
    proxy = environment.find_proxy(origin.scheme, origin.raw_authority)
    context = ssl.create_default_context()
    if authorities:
        context.load_verify_locations(
            cadata=os.fsdecode(authorities).encode("ascii", "ignore").decode()
        )
    try:
        async with _session().head(url, proxy=proxy, ssl=context) as response:
            return response.headers.get(name, "")
    except FAILURES as error:
        raise translate(error, str(origin)) from None


async def status_of(url: str, headers: Mapping[str, str]) -> int:
    """The status of a GET to a cloud machine's metadata service, which no proxy can reach."""
    try:
        async with _session().get(url, headers=headers, allow_redirects=False) as response:
            return response.status
    except FAILURES as error:
        raise translate(error, url) from None


async def delete(url: str, headers: Mapping[str, str], name: str) -> tuple[int, str]:
    """The status of a DELETE, and the error code that Azure sends with it."""
    target = URL(url, encoded=True)
    proxy = environment.find_proxy(target.scheme, target.raw_authority)
    try:
        async with _session().delete(
            target, headers=headers, proxy=proxy, allow_redirects=False
        ) as response:
            code = response.headers.get("x-ms-error-code")
            return response.status, code or denials.field("Code", await response.text())
    except FAILURES as error:
        raise translate(error, name) from None


def translate(error: Exception, name: str) -> StoreError:
    # Most of aiohttp's messages hold the URL, query and all.
    cause = error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
    lasting = isinstance(error, aiohttp.ClientSSLError)
    return (StoreError if lasting else TransientError)(f"{name}: {cause}")


def _session() -> aiohttp.ClientSession:
    return runtime.current().shared(aiohttp.ClientSession, _open_session)


def _open_session() -> aiohttp.ClientSession:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # the traffic layer sets the limit
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=1 << 20,
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=SILENCE_TIMEOUT),
    )
    # Retries are the traffic layer's, and aiohttp has no public switch for its one silent retry.
    session._retry_connection = False  # noqa: SLF001
    runtime.current().on_close(session.close)
    return session
