"""Whether a data set is worth sending clients to."""

import contextlib

from shardwise.errors import AccessDeniedError, NotFoundError, NotListableError
from shardwise.format.documents import NODE_NAMES
from shardwise.service.datasets.folders import names_in
from shardwise.service.protocol.exchange import HTTPError
from shardwise.store.contract import ExplainedDenialError
from shardwise.traffic.folder import StoreFolder


async def check_holds_something(store: StoreFolder) -> None:
    """Raises if the store is empty or fails. One that answers but cannot be listed passes."""
    denial = None
    for name in *NODE_NAMES, ".zmetadata":
        try:
            with contextlib.suppress(NotFoundError, HTTPError):
                return (await store.read(name, 0, 1)).close()
        except ExplainedDenialError:
            raise
        except AccessDeniedError as error:  # a role that may not list gets this for an absent key
            denial = error
    try:
        names = await names_in(store, 0)
    except (AccessDeniedError, NotListableError):
        if denial:
            raise denial from None
        return
    if not names:
        raise NotFoundError(f"{store.url}: holds nothing; is its name mistyped?")
