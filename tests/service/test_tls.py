"""HTTPS with the service's own certificate."""

import contextlib
import socket
import ssl
import subprocess
import sys
import time

import pytest

from tests.service.running import Running, until
from tests.service.team import reload
from tests.support.tls import self_signed

DATA = bytes(range(256)) * 40_000


def certify(folder):
    """Writes a new certificate and its key, and returns a client's context that trusts it."""
    (folder / "cert.pem").write_text(pem := self_signed(folder)[1])
    (folder / "key.pem").write_text((folder / "server.pem").read_text().removesuffix(pem))
    return ssl.create_default_context(cadata=pem)


def serve(folder, *flags, **more):
    (folder / "data").mkdir()
    (folder / "data/o").write_bytes(DATA)
    trust, pem = certify(folder), (f"--tls-{it}={folder}/{it}.pem" for it in ("cert", "key"))
    return Running(f"a={folder}/data", *pem, *flags, trust=trust, **more)


def is_trusted(service):
    with contextlib.suppress(ssl.SSLCertVerificationError):
        return service.get("/raw/a/o", Range="bytes=1-3").body == DATA[1:4]


@pytest.mark.parametrize("workers", [1, 2])
def test_the_certificate_is_read_again(tmp_path, workers):
    with serve(tmp_path, f"--workers={workers}") as service:
        assert service.url.startswith("https://")
        with contextlib.closing(service.connect()) as long:
            long.request("GET", "/raw/a/o")
            stream, service.trust = long.getresponse(), certify(tmp_path)
            assert not is_trusted(service)
            reload(service)
            until(lambda: all(is_trusted(service) for _ in range(10)))
            assert stream.read() == DATA
        (tmp_path / "cert.pem").write_text(self_signed(tmp_path)[1])
        reload(service)
        until(lambda: any("not the certificate's" in it.get("error", "") for it in service.log()))
        assert all(is_trusted(service) for _ in range(10))


def test_handshakes_that_never_end_shut_nobody_out(tmp_path):
    limited = "bash", "-c", 'ulimit -n 256; exec "$@"', "-", sys.executable, "-m", "shardwise"
    with serve(tmp_path, command=(*limited, "serve")) as service, contextlib.ExitStack() as stack:
        for count in range(400):
            idle = stack.enter_context(socket.create_connection(("127.0.0.1", service.port)))
            idle.sendall([b"", b"\x16\x03", b"GET / HTTP/1.1\r\n\r\n"][count % 3 * (count < 30)])
        assert is_trusted(service)


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--tls-key=key.pem"], "needs --tls-cert"),
        (["--tls-cert=cert.pem"], "PEM"),
        (["--tls-cert=absent.pem", "--tls-key=key.pem"], "No such file"),
    ],
)
def test_bad_files_stop_the_start(tmp_path, flags, told):
    certify(tmp_path)
    command = [sys.executable, "-m", "shardwise", "serve", "a=.", "--port=0", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and told in done.stderr and "Traceback" not in done.stderr


def test_sigterm_lets_a_slow_client_take_all(tmp_path):
    with serve(tmp_path) as service, contextlib.closing(service.connect()) as slow:
        slow.request("GET", "/raw/a/o")
        stream, taken = slow.getresponse(), b""
        service.process.terminate()
        while piece := stream.read(1 << 17):
            taken += piece
            time.sleep(0.02)
        assert taken == DATA
