"""What the engine asks of an array's objects, wherever they are."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from shardwise.concurrency.budget import Budget, Lease
from shardwise.plan.ranges import Span
from shardwise.plan.tiling import Position
from shardwise.source.demand import Demand, Located
from shardwise.source.known import KnownIndexes
from shardwise.source.objects import Objects, ShardIndex
from shardwise.source.options import SourceOptions
from shardwise.store.blocking import Handle


class Source(ABC):
    """A demand's chunks of one object all come from one version. Coroutines run on the loop."""

    any_found = False
    """Whether an object has turned up so far."""
    is_remote = False

    def __init__(self, objects: Objects, budget: Budget, options: SourceOptions) -> None:
        self.objects, self._budget = objects, budget
        self._metadata, self._channel = objects.metadata, objects.store.channel
        self.known = KnownIndexes(objects, budget, options)

    @abstractmethod
    async def read(self, demands: Iterable[Demand], count: int) -> None: ...

    @abstractmethod
    def read_blocking(self, demands: Iterable[Demand], count: int) -> None:
        """As `read`, for any thread but the loop's."""

    @abstractmethod
    async def index(self, position: Position) -> ShardIndex | None:
        """An object's present index, unchecked; None if there is no such object."""

    @abstractmethod
    def spans(self, found: Located, count: int) -> Iterable[Span]:
        """The requests for chunks of one of the `count` objects of a read."""

    @abstractmethod
    async def open_whole(self, position: Position, size: int, lease: Lease) -> Handle | None:
        """One version of an object, to be rewritten. `lease` allows for the expected `size`."""

    def memory_for(self, size: int) -> int:
        """What it takes to have a whole object of that size at hand."""
        return size

    @property
    @abstractmethod
    def width(self) -> int:
        """How many objects it pays to work on at a time."""

    def objects_per_tile(self, writing: bool) -> int:
        """Above 1 where small objects are so quick to reach that many are best taken as one."""
        return 1

    def distrust(self) -> None:  # noqa: B027
        """Whatever `max_age` says, check what is known so far before it is used."""
