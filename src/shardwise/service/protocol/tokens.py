"""Tokens, which are known by their digests alone, and the keys of their links."""

import hashlib
from dataclasses import dataclass, field

ALL = "*"
CHALLENGE = {"WWW-Authenticate": 'Bearer realm="shardwise"'}
"""The header of an answer that refuses a token or a link."""


@dataclass(frozen=True)
class Token:
    name: str
    digest: bytes = field(repr=False)
    mounts: frozenset[str]
    link_key: bytes = field(repr=False)
    link_id: str = ""
    """What tells its links from those of other tokens."""

    @classmethod
    def for_all(cls, name: str, text: str) -> "Token":
        """From a token's own text, which is also the secret of its links."""
        return cls(name, digest_of(text), frozenset({ALL}), derived_key(text))

    @classmethod
    def of_digest(cls, name: str, digest: bytes, mounts: frozenset[str], secret: bytes) -> "Token":
        """A digest is no secret, so the key of its links also needs one that is."""
        key = hashlib.blake2b(digest, key=secret).digest()
        return cls(name, digest, mounts, key, hashlib.sha256(key).hexdigest()[:16])

    def opens(self, mount: str) -> bool:
        return mount in self.mounts or ALL in self.mounts


def digest_of(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogateescape")).digest()


def derived_key(secret: str) -> bytes:
    """Derives a key slowly, since whoever holds a link could otherwise try secrets quickly."""
    given = secret.encode(errors="surrogateescape")
    return hashlib.scrypt(given, salt=b"shardwise links", n=2**14, r=8, p=1)
