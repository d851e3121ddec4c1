"""What `verify` has found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

ByteProgress: TypeAlias = Callable[[float, float], object]
"""Is told the decoded bytes that were just done, and the total."""


@dataclass
class Report:
    problems: list[str] = field(default_factory=list)
    """A line for each thing that is damaged, differs, or cannot be read."""
    left_out: list[str] = field(default_factory=list)
    """What could not be checked."""
    arrays: int = 0
    """Those that were decoded; in a comparison, those whose values are equal."""
    objects: int = 0
    chunks: int = 0
    """Like `objects`, those that decoded without fault. A comparison counts neither."""
    without_checksum: int = 0
    """The chunks among those in which a changed byte may not show."""

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok  # or `if verify(url):` would pass whatever was found
