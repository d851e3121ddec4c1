"""Whatever one client or one stalled store takes, the others are served."""

import contextlib
import http.client
import select
import socket

import numpy as np
import pytest
import zarr

from tests.service.conftest import STEADY
from tests.service.running import Running, s3_environment, until

FEW_FILES = "sh", "-c", 'ulimit -n 192; exec "$@"', "sh", *STEADY
OTHER = {"X_Forwarded_For": "10.0.0.2"}


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def send(stack, service, text, source="127.0.0.1"):
    """Returns the connection, from which nothing is read."""
    client = socket.create_connection(("127.0.0.1", service.port), 30, (source, 0))
    client.sendall(text.encode())
    return stack.enter_context(client)


def ask(stack, service, paths):
    return [send(stack, service, f"GET {path} HTTP/1.1\r\nHost: [::1]\r\n\r\n") for path in paths]


def answered(clients):
    return select.select(clients, [], [], 0)[0]


def serve(stack, server, *arguments, command=STEADY):
    """`slow` and `also` stall, but for their metadata. `quick` lies in the same bucket."""
    for name in "slow", "also":
        server.inject(600.0, key=f"{name}/c/*", times=None)
    mounts = [server.s3(name)[0] for name in ("slow", "also", "quick")]
    flags = "--trusted-proxy=127.0.0.1", *arguments
    service = Running(*mounts, *flags, command=command, env=s3_environment(server.address))
    return stack.enter_context(service)


def store(server, folder, rows, length, names=("slow", "also", "quick")):
    """An array of sevens with a chunk for each row, none of which is stored."""
    shape, chunks = (rows, length), (1, length)
    zarr.create_array(folder, shape=shape, chunks=chunks, dtype="u1", fill_value=7, overwrite=True)
    for name in names:
        server.load(folder, name)


def test_idle_connections_give_way(stack, tmp_path):
    (tmp_path / "o").write_bytes(data := bytes(32 << 20))
    service = stack.enter_context(Running(f"a={tmp_path}", command=FEW_FILES))
    busy = stack.enter_context(contextlib.closing(service.connect()))
    busy.request("GET", "/raw/a/o")
    download = busy.getresponse()
    elsewhere = http.client.HTTPConnection("127.0.0.1", service.port, 30, ("127.0.0.2", 0))
    stack.callback(elsewhere.close)
    with contextlib.suppress(OSError):  # macOS has no second loopback address
        elsewhere.connect()
    head = "GET /healthz HTTP/1.1\r\nHost: [::1]\r\n"
    for text in "", head, f"{head}Content-Length: 99\r\n\r\nslow", f"{head}\r\n":
        with contextlib.ExitStack() as idle:
            for _ in range(200):
                send(idle, service, text)
            assert service.get("/raw/a/o", Range="bytes=0-3").body == bytes(4)
    assert download.read() == data
    if elsewhere.sock:
        elsewhere.request("GET", "/healthz")
        assert elsewhere.getresponse().status == 200


def test_a_stalled_bucket_gives_up_its_places(stack, server, tmp_path):
    store(server, tmp_path, 64, 4)
    service = serve(stack, server, "--max-requests=8")
    waiting = ask(stack, service, [f"/raw/slow/c/{row}/0" for row in range(8)])
    until(lambda: service.metric("requests_in_flight") == 8)
    assert service.get("/raw/slow/c/9/0").status == 503
    assert service.get("/slice/quick?select=0&format=raw").body == b"\7" * 4
    (evicted,) = until(lambda: answered(waiting))
    assert evicted.recv(12) == b"HTTP/1.1 503"

    ask(stack, service, ["/raw/slow/c/9/0"])
    until(lambda: service.metric("requests_in_flight") == 8)
    assert service.get("/raw/slow/zarr.json", **OTHER).status == 200


@pytest.mark.parametrize("command", [STEADY, FEW_FILES], ids=["many files", "few files"])
def test_stalled_reads_leave_room_upstream(stack, server, tmp_path, command):
    store(server, tmp_path, 1000, 4)
    service = serve(stack, server, command=command)
    waiting = ask(stack, service, ["/slice/slow", "/slice/also"])
    until(lambda: len({r.key[:4] for r in server.log if "/c/" in r.key}) == 2)
    assert service.get("/slice/quick?select=:99&format=raw").body == b"\7" * 396
    assert service.get("/raw/slow/zarr.json", **OTHER).status == 200
    assert not answered(waiting)


def test_stalled_reads_leave_room_in_the_budget(stack, server, tmp_path):
    store(server, tmp_path, 1000, 4 << 20)
    service = serve(stack, server, "--cache-bytes=0")
    paths = [f"/slice/slow?select={row}:{row + 32},0" for row in range(0, 192, 32)]
    waiting = ask(stack, service, paths)
    until(lambda: server.in_flight >= 16)
    assert service.get("/slice/quick?select=0,:4&format=raw").body == b"\7" * 4
    assert not answered(waiting)


def test_two_stalled_buckets_give_up_memory_to_a_third(stack, server, tmp_path):
    store(server, tmp_path, 64, 1 << 20)
    service = serve(stack, server)
    ask(stack, service, ["/slice/slow", "/slice/also"])
    until(lambda: len({r.key[:4] for r in server.log if "/c/" in r.key}) == 2)
    assert service.get("/slice/quick?select=:8&format=raw").body == b"\7" * (8 << 20)


def test_hanging_up_ends_a_question_to_the_store(stack, server, tmp_path):
    store(server, tmp_path, 1, 4)
    service = serve(stack, server)
    with contextlib.ExitStack() as gone:
        for row in range(400):  # more than may be in flight
            send(gone, service, f"HEAD /raw/slow/c/{row}/0 HTTP/1.1\r\nHost: [::1]\r\n\r\n")
        until(lambda: service.metric("requests_in_flight") == 400 and server.in_flight >= 48)
    assert service.get("/raw/slow/zarr.json").status == 200


def test_a_small_answer_passes_the_same_clients_unread_ones(stack, tmp_path):
    zarr.create_array(tmp_path, shape=(64, 1 << 20), dtype="u1", chunks=(1, 1 << 20), fill_value=7)
    service = stack.enter_context(Running(f"a={tmp_path}"))
    ask(stack, service, ["/slice/a?select=:32&format=raw"] * 100)
    until(lambda: service.metric("requests_in_flight") >= 90)
    assert service.get("/slice/a?select=:5&format=raw").body == b"\7" * (5 << 20)


def test_a_small_answer_passes_a_queue_of_decoding(stack, tmp_path):
    values = np.arange(64 << 20, dtype="u1").reshape(64, -1)
    zarr.create_array(tmp_path, data=values, chunks=(1, 1 << 20))
    service = stack.enter_context(Running(f"a={tmp_path}"))
    waiting = ask(stack, service, ["/slice/a?select=:,0"] * 300)
    until(lambda: service.metric("requests_in_flight") >= 100)
    assert service.get("/slice/a?select=0,:3&format=json").json() == [0, 1, 2]
    assert len(answered(waiting)) < 200
