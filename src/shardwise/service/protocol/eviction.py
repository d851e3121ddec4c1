"""Which request gives way when another finds no room."""

import time
from collections import Counter
from collections.abc import Collection
from operator import attrgetter

from shardwise.service.protocol.exchange import STALLED, Exchange


def slowest(holders: Collection[Exchange], timeout: float) -> Exchange | None:
    """The client that is furthest from done, if it needs over `timeout` seconds."""
    found = max(holders, key=Exchange.seconds_left, default=None)
    return found if found and found.seconds_left() > timeout else None


def past_fair_share(holders: Collection[Exchange], new: Exchange) -> Exchange | None:
    """A request of the data set that holds the most places, or else of the client that does.

    None unless that one would still hold as many as the new request's.
    """
    for owner_of in attrgetter("data_set"), attrgetter("client"):
        counts = Counter(map(owner_of, holders))
        largest = max(counts, key=counts.__getitem__, default=None)
        if counts[largest] > counts[owner_of(new)] + 1:
            theirs = [holder for holder in holders if owner_of(holder) == largest]
            return max(theirs, key=lambda holder: (holder.begun is None, holder.arrived_at))
        holders = [holder for holder in holders if holder.data_set == new.data_set]
    return None


def stalled_elsewhere(holders: Collection[Exchange], new: Exchange) -> Exchange | None:
    """A request whose answer is slow to begin, if the new one's data set holds nothing."""
    if any(holder.data_set == new.data_set for holder in holders):
        return None
    waiting = [holder for holder in holders if holder.begun is None and not holder.is_evicted]
    oldest = min(waiting, key=attrgetter("arrived_at"), default=None)
    return oldest if oldest and time.monotonic() - oldest.arrived_at > STALLED else None
