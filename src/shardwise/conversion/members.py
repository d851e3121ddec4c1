"""Which ledger names a copied file, or a group without arrays. Neither has one of its own."""

import posixpath
from collections.abc import Iterable

from shardwise.conversion.ledger import Ledger
from shardwise.conversion.paths import ancestors
from shardwise.storage.base import Storage


class Members:
    """What the ledgers of a copy name as having come from this source."""

    def __init__(self, ledgers: dict[str, Ledger], source: Storage) -> None:
        self._by_array = {
            array: {posixpath.normpath(posixpath.join(array, it)): it for it in ledger.members}
            for array, ledger in ledgers.items()
            # A plain array that got levels lies one folder deeper than its source.
            if ledger.members and any(map(ledger.is_from, [source.below(array), source]))
        }
        self.paths = {path for named in self._by_array.values() for path in named}

    def renewed(
        self, arrays: list[str], copied: Iterable[str], staying: set[str]
    ) -> dict[str, list[str]]:
        """Each array's new `Ledger.members`. A new one goes to the first of the nearest arrays."""
        first = {above: it for it in reversed(arrays) for above in (*ancestors(it), it)}
        found = {array: self._kept(array, staying) for array in arrays}
        for path in {*copied} - first.keys() - self.paths if arrays else ():
            array = first[max(first.keys() & ancestors(path), key=len)]
            found[array].append(posixpath.relpath(f"/{path}", f"/{array}"))
        return {array: sorted(names) for array, names in found.items()}

    def _kept(self, array: str, staying: set[str]) -> list[str]:
        """What lies outside is kept too, as only a part of a copy may be getting updated."""
        named = self._by_array.get(array, {})
        return [name for path, name in named.items() if path in staying or path.startswith("../")]
