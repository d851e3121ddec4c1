"""`shardwise.verify`: look for damage in a hierarchy, or compare it with another."""

from collections.abc import Mapping
from typing import Any

from shardwise.conversion.survey import node_at, source_and_copy
from shardwise.engine.progress import Progress, tracking
from shardwise.storage.opening import StoreLike
from shardwise.tools.comparison import compare
from shardwise.tools.damage import find_damage
from shardwise.tools.report import Report


def verify(
    url: StoreLike,
    against: StoreLike | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress = False,
) -> Report:
    """Decode every chunk at a URL, or compare all that is there with the source `against`.

    What it finds is in the report, and is not raised. `storage_options` are as for `convert`.
    """
    with tracking(progress, "verify") as advance:

        def add(done: float, total: float) -> None:
            if advance and total:
                advance(done / total)

        if against is None:
            return find_damage(node_at(url, storage_options), add)
        source, copy = source_and_copy(against, url, storage_options)
        return compare(copy, source, add)
