"""The read-only HTTP service behind `shardwise serve`, and `application` for another server."""

from shardwise.service.embedding import application

__all__ = ["application"]
