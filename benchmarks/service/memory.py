"""The service's resident memory with a slow client, and with 1,000 connections.

python -m benchmarks.service.memory
"""

import contextlib
import resource
import tempfile
import time
from pathlib import Path

import psutil

from tests.service.running import Running

SIZE, PIECE, RATE = 2 << 30, 1 << 20, 100e6


def resident(service):
    return psutil.Process(service.process.pid).memory_info().rss / 2**20


def slow_client(name, service, path):
    """It takes nothing for three seconds, and then 100 MB a second."""
    service.get(path, Range="bytes=0-0")
    before, samples = resident(service), []
    with contextlib.closing(service.connect()) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        time.sleep(3)
        began = time.monotonic()
        while response.read(PIECE):
            samples.append(resident(service))
            time.sleep(max(0, began + len(samples) * PIECE / RATE - time.monotonic()))
    assert len(samples) * PIECE == SIZE
    halves = f"{max(samples[:1024]):.0f} and {max(samples[1024:]):.0f}"
    print(f"2 GiB {name}: {before:.0f} MiB before; peaks of {halves} MiB in the two halves")


def many_connections(service, path):
    before, peaks = resident(service), []
    connections = [service.connect() for _ in range(1000)]
    for _ in range(10):
        for number, connection in enumerate(connections):
            span = f"bytes={number << 16}-{(number + 1 << 16) - 1}"
            connection.request("GET", path, headers={"Range": span})
        peaks.append(resident(service))
        assert all(len(one.getresponse().read()) == 1 << 16 for one in connections)
    print(f"1,000 connections: {before:.0f} MiB before; by round", *(f"{p:.0f}" for p in peaks))
    for connection in connections:
        connection.request("GET", path)
    time.sleep(2)
    print(f"1,000 clients that ask for 2 GiB and take nothing: {resident(service):.0f} MiB")
    for connection in connections:
        connection.close()


def main():
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "big").open("wb") as file:
            file.truncate(SIZE)
        with Running(f"a={folder}", "--no-access-log") as disk:
            slow_client("from disk", disk, "/raw/a/big")
            with Running(f"web={disk.url}/raw/a") as relay:
                slow_client("from a web host", relay, "/raw/web/big")
            many_connections(disk, "/raw/a/big")


if __name__ == "__main__":
    main()
