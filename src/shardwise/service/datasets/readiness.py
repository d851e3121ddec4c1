"""Whether a data set is worth sending clients to."""

from shardwise.errors import AccessDeniedError, MetadataError, NotFoundError, NotListableError
from shardwise.format.documents import NODE_NAMES
from shardwise.nodes.files import read_file
from shardwise.service.datasets.folders import names_in
from shardwise.service.protocol.exchange import HTTPError
from shardwise.storage.base import Storage
from shardwise.store.contract import ExplainedDenialError


async def check_holds_something(store: Storage) -> None:
    """Raises unless the store shows metadata at its top, or a folder with something in it."""
    doubt: Exception | None = None
    for name in *NODE_NAMES, ".zmetadata":
        try:
            if (await read_file(store, name)).data is not None:
                return
        except ExplainedDenialError:
            raise
        # For an absent key, a role that may not list gets a denial, and some web hosts send a page.
        except (AccessDeniedError, MetadataError, HTTPError) as error:
            doubt = doubt or error
    empty = NotFoundError(f"{store.url}: holds nothing that can be found; is its name mistyped?")
    try:
        if not await names_in(store, 0):
            raise empty
    except AccessDeniedError as denial:
        raise doubt or denial from None
    except NotListableError:
        if doubt or not await _is_web_folder(store):
            raise doubt or empty from None


async def _is_web_folder(store: Storage) -> bool:
    """A web host that says 404 for what is absent shows a folder's index, or forbids it."""
    try:
        await store.stat("")
    except NotFoundError:
        return False
    except AccessDeniedError:
        pass
    return True
