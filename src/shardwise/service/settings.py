"""What the operator chose at the start. What a reload can change is in `configuration`."""

import dataclasses
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

from shardwise.engine.options import Options
from shardwise.errors import InvalidArgumentError

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9.:\[\]_-]+")


@dataclass(frozen=True)
class Listening:
    """For the processes of `shardwise serve`."""

    host: str
    port: int
    workers: int
    drain: float
    tls_cert: str | None
    tls_key: str | None


@dataclass(frozen=True)
class Settings:
    """For the handler."""

    host: str | None
    """None in someone else's server."""
    cors: tuple[str, ...]
    max_slice: int
    max_requests: int
    timeout: float
    access_log: bool
    cache_bytes: int
    reading: Options
    """How arrays are opened, apart from a mount's own `max_age`."""
    trusted_proxy: tuple[Network, ...]


def parse_origins(given: Iterable[str]) -> tuple[str, ...]:
    """Spells them as a browser does: in lower case, with no slash and no default port."""
    typed = [origin.rstrip("/") for origin in " ".join(given).lower().replace(",", " ").split()]
    for origin in typed:
        if not _ORIGIN.fullmatch(origin):
            raise InvalidArgumentError(f"{origin!r} is no origin, such as https://example.org or *")
    return tuple(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", one) for one in typed)


def reading_options(cache_bytes: int, **others: int | str | None) -> Options:
    options = Options.checked(False, "auto" if cache_bytes else 0, **others)  # type: ignore[arg-type]
    return dataclasses.replace(options, has_many_readers=True)
