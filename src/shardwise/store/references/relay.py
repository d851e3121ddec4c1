"""Serving a folder to icechunk as a bucket on loopback. Runs on the runtime's loop.

On a disk icechunk follows every symbolic link, and takes no store of ours. A check beside its reads
would leave a moment to swap a link in, so it gets the files from a store that is confined.
"""

import contextlib
import secrets
import socket
from email.utils import formatdate
from typing import Any

from aiohttp import web

from shardwise.concurrency import runtime
from shardwise.errors import NotFoundError, ShardwiseError
from shardwise.store.contract import Store, check_key

LEADS_OUTSIDE = "ShardwiseLeadsOutside"
"""The error code for a file that the store refuses to open, which icechunk's message repeats."""

_BUCKET = "repository"


class Relay:
    """Answers GET and HEAD for whoever has a store's token, which is random."""

    def __init__(self) -> None:
        self._stores: dict[str, Store] = {}
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._is_serving = False

    async def arguments_for(self, store: Store) -> dict[str, Any]:
        """The arguments with which `icechunk.gcs_storage` reads a store."""
        known = (token for token, other in self._stores.items() if other.url == store.url)
        self._stores[token := next(known, secrets.token_hex(16))] = store
        if not self._is_serving:
            self._is_serving = True
            runner = web.ServerRunner(web.Server(self._answer, access_log=None))
            await runner.setup()
            runtime.current().on_close(runner.cleanup)
            await web.SockSite(runner, self._socket, backlog=1024).start()
        address = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        # Naming a proxy keeps the environment's out of it. icechunk's client for S3 takes none.
        config = {"google_base_url": address, "proxy_url": address, "allow_http": "true"}
        return {"bucket": _BUCKET, "prefix": None, "bearer_token": token, "config": config}

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        store = self._stores.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if not store or request.method not in ("GET", "HEAD"):
            return _error(403, "AccessDenied")
        try:
            key, span = check_key(request.path.removeprefix(f"/{_BUCKET}/")), request.http_range
            with contextlib.closing(await store.read(key, span.start or 0, span.stop)) as reply:
                body = await reply.read()
        except NotFoundError:
            return _error(404, "NoSuchKey")
        except (ShardwiseError, ValueError) as error:
            return _error(400, type(error).__name__)
        except Exception:
            return _error(403, LEADS_OUTSIDE)
        headers = {"ETag": f'"{reply.info.version}"', "Last-Modified": formatdate(0, usegmt=True)}
        if span.start is None:
            return web.Response(body=body, headers=headers)
        last = reply.start + len(body) - 1
        headers["Content-Range"] = f"bytes {reply.start}-{last}/{reply.info.size}"
        return web.Response(status=206, body=body, headers=headers)


def _error(status: int, code: str) -> web.Response:
    return web.Response(status=status, text=f"<Error><Code>{code}</Code></Error>")
