"""The description at /openapi.json."""

from importlib.metadata import version
from typing import Any

from shardwise.service.protocol.content import BINARY, JSON
from shardwise.service.protocol.links import DEFAULT_SECONDS
from shardwise.service.routes import colormaps
from shardwise.service.routes.formats import MEDIA_TYPES

_CONDITIONS = ("Range", "If-Match", "If-None-Match", "If-Range")
_CONDITIONAL = {
    "206": "The ranges; several as multipart/byteranges",
    "304": "If-None-Match names the present version",
    "412": "If-Match does not",
    "416": "No range lies in the object, or Range is invalid or lists too many",
}
_FAILURES = {
    "400": "A bad key, selection or parameter, or one past a limit",
    "403": "A link or a reference leads outside the data set, or a shared prefix is not valid",
    "404": "Not stored, or no data set of this token's has that name",
    "502": "The store failed, or its data is damaged",
    "503": "Too many requests; see Retry-After",
    "504": "The store did not answer in time",
}
_TOKEN = {
    "type": "http",
    "scheme": "bearer",
    "description": "Opens its own data sets. A public one needs none, nor does a path that has "
    "a prefix from /share in front",
}
_ERROR = {"type": "object", "properties": {"error": {"type": "string"}}}


def _parameter(place: str, name: str, text: str, **schema: object) -> dict[str, Any]:
    fields = {"in": place, "name": name, "description": text, "required": place == "path"}
    return fields | {"schema": {"type": "string", **schema}}


def _route(
    summary: str,
    kinds: list[str],
    parameters: list[Any] | None = None,
    others: dict[str, str] | None = None,
    public: bool = False,
) -> dict[str, Any]:
    responses = {"200": {"description": summary, "content": {kind: {} for kind in kinds}}}
    for status, text in ((others or {}) | ({} if public else {"401": "No valid token"})).items():
        error = {"content": {JSON: {"schema": _ERROR}}} if status >= "400" else {}
        responses[status] = {"description": text, **error}
    operation: dict[str, Any] = {"summary": summary, "responses": responses}
    if public:
        operation["security"] = []
    return {"parameters": parameters or [], "get": operation, "head": operation}


def describe() -> dict[str, Any]:
    json, objects = [JSON], _CONDITIONAL | _FAILURES
    name = _parameter("path", "name", "Of a data set")
    key, path = (_parameter("path", word, "May hold slashes") for word in ("key", "path"))
    conditions = [_parameter("header", header, "As in RFC 9110") for header in _CONDITIONS]
    stored = [name, key, *conditions]
    query = [
        _parameter("query", "select", "As between NumPy's brackets: 10:20,:,5", default="..."),
        _parameter(
            "query", "sel", "By the nearest coordinate, or a range: lat=48.1,time=2020-03..2020-05"
        ),
        _parameter("query", "decode", "Mask, scale and make dates as xarray does", enum=["cf"]),
        _parameter("query", "format", "Of the answer", enum=[*MEDIA_TYPES], default="npy"),
        _parameter("query", "range", "For png: the values of black and white, or 'auto'"),
        _parameter("query", "colormap", "For png: colours in place of grey", enum=colormaps.NAMES),
        *conditions,
    ]
    expires = _parameter(
        "query", "expires", "Seconds from now", type="integer", default=DEFAULT_SECONDS
    )
    bad = {"400": "A bad path or time", "404": "No data set has that name"}
    formats = [*dict.fromkeys(MEDIA_TYPES.values())]
    return {
        "openapi": "3.1.0",
        "info": {"title": "shardwise", "version": version("shardwise")},
        "servers": [{"url": "."}],
        "components": {"securitySchemes": {"token": _TOKEN}},
        "security": [{"token": []}, {}],
        "paths": {
            "/raw/{name}/{key}": _route("A stored object", [BINARY, *json], stored, objects),
            "/flat/{name}/{key}": _route("The same, unsharded", [BINARY, *json], stored, objects),
            "/slice/{name}": _route("Decoded values", formats, [name, *query], objects),
            "/slice/{name}/{path}": _route(
                "Values in a group", formats, [name, path, *query], objects
            ),
            "/share/{name}": _route("A prefix that needs no token", json, [name, expires], bad),
            "/share/{name}/{path}": _route(
                "The same, for a path", json, [name, path, expires], bad
            ),
            "/": _route("A page to browse the data sets", ["text/html"], public=True),
            "/healthz": _route("Liveness", json, public=True),
            "/readyz": _route(
                "Readiness", json, [], {"503": "A store is unreached or empty"}, True
            ),
            "/metrics": _route("Prometheus metrics of the token's data sets", ["text/plain"]),
            "/openapi.json": _route("This description", json),
        },
    }
