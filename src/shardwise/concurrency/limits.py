"""Every limit that follows from a memory budget, or from the number of file descriptors."""

import math
import resource
from typing import NamedTuple


class Limits(NamedTuple):
    """Sizes are in bytes."""

    memory: int
    descriptors: int

    @classmethod
    def of(cls, memory: int) -> "Limits":
        """The limits for that budget in this process."""
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return cls(memory, 2**31 if descriptors < 0 else descriptors)

    # Caches, which give way to every lease

    @property
    def index_cache(self) -> int:
        return self.memory // 4

    @property
    def chunk_cache(self) -> int:
        return self.memory * 3 // 4

    # Reading and writing

    @property
    def in_flight(self) -> int:
        """The replies of one endpoint. More would crowd out the others."""
        return self.memory // 3

    @property
    def request(self) -> int:
        """One request for several chunks."""
        return max(self.memory // 8, 64 << 10)

    @property
    def whole_object(self) -> int:
        """An object that is held whole. A larger shard goes through a temporary file."""
        return self.memory // 4

    @property
    def batches(self) -> int:
        """The batches of one shard that are being encoded."""
        return self.memory // 8

    @property
    def upload_parts(self) -> int:
        return self.memory // 2

    # Held for the user

    @property
    def kept(self) -> int:
        """The results that an iterator has read ahead, or the bookkeeping of a batch."""
        return self.memory // 2

    @property
    def appender_slab(self) -> int:
        return self.memory // 16

    @property
    def appender_slabs(self) -> int:
        return self.memory * 3 // 8

    @property
    def appender_chunks(self) -> int:
        """The encoded chunks of an appender's row of shards. The rest wait in a file."""
        return self.memory // 8

    @property
    def shuffle_window(self) -> int:
        """The rows that `batches` shuffles together. One window is used as the next is fetched."""
        return self.memory // 4

    @staticmethod
    def memory_for_shuffle_window(size: float) -> int:
        return int(4 * size)

    @property
    def computed_at_once(self) -> int:
        """A dask array that is computed whole before it is stored."""
        return self.memory // 8

    # Converting

    @property
    def copied_block(self) -> int:
        """The source's values that one region of a copy reads at once."""
        return self.memory // 4

    @property
    def first_pass_block(self) -> int:
        """As `copied_block`, in the first pass of a rechunking in two."""
        return self.memory // 8

    @property
    def compared_block(self) -> int:
        return self.memory // 16

    @property
    def level_piece(self) -> int:
        """What is read at once of a level to make the next, beyond one chunk."""
        return self.memory // 16

    @property
    def copied_files(self) -> int:
        """The files that are being copied as they are."""
        return self.memory // 2

    # Descriptors. A quarter is left for the rest of the program.

    @property
    def requests(self) -> int:
        """In flight to one endpoint, each on a socket."""
        return self.descriptors // 2

    @property
    def lean_connections(self) -> int:
        """To all endpoints. They stay open while requests take the general path."""
        return self.descriptors // 4

    # A worker of the service

    @property
    def answers(self) -> dict[float, int]:
        """The memory for answers of up to each size, so that small ones pass large ones."""
        return {256 << 10: self.memory // 4, 8 << 20: self.memory // 4, math.inf: self.memory}

    @property
    def client_answers(self) -> dict[float, float]:
        """One client's share of `answers`."""
        return {largest: pool / 2 for largest, pool in self.answers.items()}

    @property
    def data_set_answers(self) -> dict[float, float]:
        """One data set's share of `answers`."""
        return {largest: pool * 3 / 4 for largest, pool in self.answers.items()}

    @property
    def streamable_answers(self) -> dict[float, float]:
        """The share of those that could be streamed. The rest is for those that cannot."""
        return {largest: pool / 2 for largest, pool in self.answers.items()}

    @property
    def clients(self) -> int:
        """Open connections."""
        return self.descriptors // 3

    @property
    def client_requests(self) -> int:
        """Each may hold a file, or a connection to a store, while it streams."""
        return self.descriptors // 4

    @property
    def upstream_requests(self) -> int:
        """In flight to all stores."""
        return self.descriptors // 6
