"""The mounts and the tokens: from a TOML file, the arguments and the environment."""

import functools
import os
import re
import secrets
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.errors import InvalidArgumentError, ShardwiseError
from shardwise.service.datasets.mounts import MountSpec, check_name, open_mount
from shardwise.service.monitoring.metrics import MOST_MOUNTS
from shardwise.service.protocol.tokens import ALL, Token, derived_key, digest_of
from shardwise.store.references.grants import only_grants
from shardwise.store.registry import scheme_of

LARGEST_FILE = 4 << 20
SHORTEST_LINK_KEY = 16
TOKEN_VARIABLE, LINK_KEY_VARIABLE = "SHARDWISE_TOKEN", "SHARDWISE_LINK_KEY"

_DIGEST = re.compile(r"\s*([0-9a-f]{64})(?:\s+\*?-)?\s*", re.IGNORECASE)  # as sha256sum prints it
_KINDS = {
    str: "text",
    bool: "true or false",
    int: "a whole number",
    list: "a list",
    dict: "a table",
}


@dataclass(frozen=True)
class Configuration:
    mounts: Mapping[str, MountSpec]
    public: frozenset[str]
    """The mounts that need no token."""
    tokens: tuple[Token, ...]

    @property
    def is_open(self) -> bool:
        return not self.tokens and self.public == self.mounts.keys()


class Sources:
    """Where a configuration comes from. `read` gives it as it is now, and sends no request."""

    def __init__(
        self,
        given: Mapping[str, MountSpec],
        file: str | os.PathLike[str] | None,
        token: str | None,
        options_for: Callable[[str], Mapping[str, Any]],
        max_age: int,
    ) -> None:
        """The last two are for the file's mounts that have none of their own."""
        self._given, self._options_for, self._max_age = given, options_for, max_age
        self.file = None if file is None else Path(file).expanduser().absolute()
        token = os.environ.get(TOKEN_VARIABLE) if token is None else token
        self._opened: dict[str, tuple[object, MountSpec]] = {}
        self._stale: list[str] = []
        self._own: tuple[Token, ...] = ()
        if token is not None:
            if not (token := token.strip()):
                raise InvalidArgumentError(
                    f"{TOKEN_VARIABLE} is empty; unset it to serve without a token"
                )
            self._own = (Token.for_all(TOKEN_VARIABLE, token),)
        self._secret = os.environ.get(LINK_KEY_VARIABLE)
        if self._secret is not None and len(self._secret.strip()) < SHORTEST_LINK_KEY:
            raise InvalidArgumentError(
                f"{LINK_KEY_VARIABLE} needs {SHORTEST_LINK_KEY} characters or more, as "
                "`openssl rand -hex 32` gives"
            )

    @functools.cached_property
    def _link_key(self) -> bytes:
        return derived_key(self._secret.strip()) if self._secret else secrets.token_bytes(32)

    def notices(self, configuration: Configuration) -> list[str]:
        """What the operator may not expect."""
        tokens, private = configuration.tokens, configuration.mounts.keys() - configuration.public
        found = self._stale + [
            f"No token opens {name}, and it is not public."
            for name in sorted(private)
            if not any(token.opens(name) for token in tokens)
        ]
        if self.file and not self._secret:
            found.append(f"Without {LINK_KEY_VARIABLE}, links to share end at a restart.")
        return found

    def read(self) -> Configuration:
        if self.file is None:
            found = Configuration(
                self._given, frozenset(() if self._own else self._given), self._own
            )
        else:
            try:
                found = self._with_file(_document(self.file))
            except ShardwiseError as error:
                raise InvalidArgumentError(f"{self.file}: {error}") from None
        if len(found.mounts) > MOST_MOUNTS:
            raise InvalidArgumentError(f"the mounts are past the limit of {MOST_MOUNTS:,}")
        return found

    def _with_file(self, document: dict[str, Any]) -> Configuration:
        _check(document, "", {}, {"mounts": dict, "tokens": dict})
        mounts, public, self._stale = dict(self._given), set(), []
        for name, table in document.get("mounts", {}).items():
            mounts[name] = self._mount(name, table)
            public |= {name} if table.get("public") else set()
        if not mounts:
            raise InvalidArgumentError("mounts: there is none, such as [mounts.NAME] with a url")
        tokens = {token.digest: token for token in self._own}
        for name, table in document.get("tokens", {}).items():
            token = self._token(name, table, mounts)
            if (first := tokens.setdefault(token.digest, token)) is not token:
                raise InvalidArgumentError(f"tokens.{name}.sha256: is also that of {first.name}")
        self._opened = {name: (it, mounts[name]) for name, it in document.get("mounts", {}).items()}
        return Configuration(mounts, frozenset(public), (*tokens.values(),))

    def _mount(self, name: str, table: Any) -> MountSpec:
        place, optional = (
            f"mounts.{name}",
            {"storage_options": dict, "max_age": int, "public": bool},
        )
        if check_name(name) in self._given:
            raise InvalidArgumentError(f"{place}: an argument has that name too")
        _check(table, place, {"url": str}, optional)
        url, max_age = table["url"].strip(), table.get("max_age", self._max_age)
        if max_age < 0:
            raise InvalidArgumentError(f"{place}.max_age: must be 0 or more seconds")
        if not url:
            raise InvalidArgumentError(f"{place}.url: is empty")
        if scheme_of(url) is None and self.file:
            url = os.path.join(self.file.parent, os.path.expanduser(url))
        options = self._options_for(url)
        if "storage_options" in table:
            options = only_grants(options) | table["storage_options"]
        try:
            return open_mount(url, options, max_age)
        except (ShardwiseError, OSError) as error:
            before, mount = self._opened.get(name, (None, None))
            if mount and before == table:  # a disk that is gone must not keep a token alive
                self._stale.append(f"{place} stays as it was: {error}")
                return mount
            keys = "url or storage_options" if "storage_options" in table else "url"
            raise InvalidArgumentError(f"{place}.{keys}: {error}") from None

    def _token(self, name: str, table: Any, mounts: Mapping[str, MountSpec]) -> Token:
        _check(table, place := f"tokens.{name}", {"sha256": str, "mounts": list}, {})
        if not (match := _DIGEST.fullmatch(table["sha256"])):
            raise InvalidArgumentError(f"{place}.sha256: must be the token's digest, 64 hex digits")
        if (digest := bytes.fromhex(match[1])) in (digest_of(""), digest_of("\n")):
            raise InvalidArgumentError(f"{place}.sha256: is the digest of an empty token")
        for mount in table["mounts"]:
            if not isinstance(mount, str) or (mount != ALL and mount not in mounts):
                raise InvalidArgumentError(f"{place}.mounts: there is no mount {mount!r:.80}")
        return Token.of_digest(name, digest, frozenset(table["mounts"]), self._link_key)


def _document(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as opened:
            if len(data := opened.read(LARGEST_FILE + 1)) > LARGEST_FILE:
                raise InvalidArgumentError(f"is past the limit of {LARGEST_FILE >> 20} MiB")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise InvalidArgumentError(f"cannot be read: {error.strerror}") from None
    except (UnicodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidArgumentError(f"is not TOML in UTF-8: {error}") from None


def _check(table: Any, place: str, required: dict[str, type], optional: dict[str, type]) -> None:
    """Refuses a key that is unknown, missing or of another type. Values may be secret."""
    if not isinstance(table, dict):
        raise InvalidArgumentError(f"{place}: must be a table, as in [{place}]")
    kinds, prefix = required | optional, place and f"{place}."
    for key, value in table.items():
        if key not in kinds:
            raise InvalidArgumentError(
                f"{prefix}{key}: is no known key; those here are {', '.join(kinds)}"
            )
        if type(value) is not kinds[key]:
            raise InvalidArgumentError(f"{prefix}{key}: must be {_KINDS[kinds[key]]}")
    if missing := required.keys() - table.keys():
        raise InvalidArgumentError(f"{prefix}{min(missing)}: is missing")
