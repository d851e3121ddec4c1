"""From a failure to its status."""

import traceback

from shardwise.errors import CorruptDataError, MetadataError, NotFoundError, ShardwiseError
from shardwise.nodes.checks import GoneError, OutdatedError
from shardwise.service.datasets.mounts import Mount
from shardwise.service.protocol.exchange import HTTPError
from shardwise.storage.zips import container_of
from shardwise.store.references.grants import NotGrantedError


def explain(error: Exception, mount: Mount | None) -> tuple[HTTPError, str | None]:
    """What the client is told, which names no store; and the cause for the log."""
    if isinstance(error, HTTPError):
        return error, None
    if isinstance(error, GoneError | OutdatedError):
        return HTTPError(503, "the array was replaced or deleted, or is unfinished"), None
    if isinstance(error, NotFoundError):
        return HTTPError(404, "not found"), None
    if isinstance(error, NotGrantedError):
        return HTTPError(
            403, "this refers to data that the service may not open; see --references"
        ), str(error)
    if isinstance(error, TimeoutError):
        return HTTPError(504, "the store did not answer in time"), "timed out"
    if isinstance(error, CorruptDataError | MetadataError):
        told = _without_urls(str(error), mount)
        return HTTPError(502, told, {"X-Damaged": "1"}), str(error)  # the viewer need not ask again
    if isinstance(error, ShardwiseError):
        return HTTPError(502, "the store failed; the service's log has the cause"), str(error)
    return HTTPError(500, "internal error"), "".join(traceback.format_exception(error))


def _without_urls(message: str, mount: Mount | None) -> str:
    """The data set's name stands for its URL, and for that of a zip file that it lies in."""
    if mount:
        for store in mount.store, container_of(mount.store), mount.spec.store:
            message = message.replace(store.url.removesuffix("/"), mount.name) if store else message
    return message
