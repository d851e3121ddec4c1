"""What the operator chose."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    workers: int
    cors: tuple[str, ...]
    token: str | None = field(repr=False)
    max_age: int
    max_slice: int
    max_requests: int
    timeout: float
    drain: float
    access_log: bool
