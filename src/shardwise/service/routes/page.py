"""The page at / and its files, with a policy that lets it load nothing but those."""

import hashlib
import json
from importlib import resources

from shardwise.service.protocol.content import ResponsePlan
from shardwise.service.protocol.exchange import Exchange
from shardwise.service.protocol.small_response import SmallResponse
from shardwise.service.routes.colormaps import STOPS

_KINDS = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": (kind, file.read_bytes())
    for file in resources.files("shardwise.service").joinpath("page").iterdir()
    if (kind := _KINDS.get(file.name.rpartition(".")[2]))
}
FILES["/page/colormaps.js"] = _KINDS["js"], f"export const MAPS = {json.dumps(STOPS)};".encode()


def answer(exchange: Exchange, path: str) -> SmallResponse:
    kind, data = FILES[path]
    exchange.ignore_range()
    version = hashlib.sha256(data).hexdigest()[:32]
    plan = ResponsePlan(exchange, len(data), version, f"{kind}; charset=utf-8")
    return exchange.reply(plan.status, plan.headers | _HEADERS, data if plan.status == 200 else b"")
