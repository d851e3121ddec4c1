"""One open array behind both APIs."""

from shardwise import aio


def as_aio(array):
    return aio.Array(array._handle)
