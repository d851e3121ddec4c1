"""A semaphore with weights and priorities, such as the limit on requests in flight."""

import asyncio
import heapq
import itertools


class Gate:
    """Belongs to one loop. A weight above the capacity is admitted when nothing else is held."""

    def __init__(self, capacity: float) -> None:
        self.capacity, self.used = capacity, 0
        self._waiting: list[tuple[float, int, int, asyncio.Future[None]]] = []
        self._tickets = itertools.count()

    def _fits(self, weight: int) -> bool:
        return not self.used or self.used + weight <= self.capacity

    def try_acquire(self, weight: int) -> bool:
        if is_free := not self._waiting and self._fits(weight):
            self.used += weight
        return is_free

    async def acquire(self, weight: int = 1, patience: float = 0.0) -> None:
        """Queue as if it were `patience` seconds later: a low priority that cannot starve."""
        if self.try_acquire(weight):
            return
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[None] = loop.create_future()
        heapq.heappush(self._waiting, (loop.time() + patience, next(self._tickets), weight, turn))
        self.admit()
        try:
            await turn
        except asyncio.CancelledError:
            self.release(0 if turn.cancelled() else weight)
            raise

    def release(self, weight: int = 1) -> None:
        self.used -= weight
        if self._waiting:
            self.admit()

    def admit(self) -> None:
        while self._waiting:
            _, _, weight, turn = self._waiting[0]
            if not turn.cancelled():
                if not self._fits(weight):
                    return
                self.used += weight
                turn.set_result(None)
            heapq.heappop(self._waiting)
