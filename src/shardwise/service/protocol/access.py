"""Who is asking, and which mounts they may know of."""

from collections.abc import Iterable

from shardwise.service.protocol import links
from shardwise.service.protocol.exchange import Exchange, HTTPError
from shardwise.service.protocol.tokens import CHALLENGE, Token, digest_of


def unknown_mount() -> HTTPError:
    """Also for a mount of someone else's, whose name must not show."""
    return HTTPError(404, "no data set has that name")


def bearer_of(exchange: Exchange) -> str:
    """The token that a request holds, valid or not."""
    scheme, _, given = exchange.request.headers.get("Authorization", "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" else ""


class Access:
    """The rights of one configuration. Its checks note the token in the exchange."""

    def __init__(self, tokens: Iterable[Token], public: frozenset[str], is_open: bool) -> None:
        self._by_digest = {token.digest: token for token in tokens}
        self._by_link_id = {token.link_id: token for token in self._by_digest.values()}
        self.public, self.is_open = public, is_open

    def _identify(self, exchange: Exchange) -> Token | None:
        if self._by_digest and (given := bearer_of(exchange)):
            find = self._by_digest.get
            # The second is what `echo $TOKEN | sha256sum` gives.
            exchange.token = find(digest_of(given)) or find(digest_of(given + "\n"))
        return exchange.token

    def check_token(self, exchange: Exchange) -> None:
        if not self._identify(exchange):
            raise HTTPError(401, "send the token as 'Authorization: Bearer TOKEN'", CHALLENGE)

    def check_mount(self, exchange: Exchange, name: str) -> None:
        if self.is_open or name in self.public:
            self._identify(exchange)
            return
        self.check_token(exchange)
        if not (exchange.token and exchange.token.opens(name)):
            raise unknown_mount()

    def check_link(self, exchange: Exchange, grant: str, name: str, key: str) -> None:
        exchange.token, exchange.link_depth = links.check(self._by_link_id, grant, name, key)

    def visible(self, exchange: Exchange, names: Iterable[str]) -> list[str]:
        token = exchange.token
        return [name for name in names if name in self.public or (token and token.opens(name))]
