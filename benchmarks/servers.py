"""S3 endpoints on loopback, each in a process of its own: the simulated link, and MinIO."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ACCESS_KEY, SECRET_KEY = "benchkey", "benchsecret"
MINIO = os.environ.get("SHARDWISE_TEST_MINIO") or shutil.which("minio")


def call(
    port: int, method: str, path: str, body: str | None = None, tls: bool = False
) -> tuple[int, bytes]:
    connect = http.client.HTTPSConnection if tls else http.client.HTTPConnection
    with contextlib.closing(connect("127.0.0.1", port)) as connection:
        connection.request(method, path, body)
        reply = connection.getresponse()
        return reply.status, reply.read()


def set_link(port: int, conditions: dict, tls: bool = False) -> dict:
    """Returns the counters since the last call."""
    return json.loads(call(port, "PUT", "/_link", json.dumps(conditions), tls)[1])


def issue_certificate(folder: Path) -> Path:
    """Returns the server's PEM file. A client calls `trust` with the same folder."""
    import trustme

    authority, pem = trustme.CA(), folder / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    # The system's authorities stay in the bundle: a real client pays for loading them.
    bundle = [authority.cert_pem.bytes()]
    if system := ssl.get_default_verify_paths().cafile:
        bundle.append(Path(system).read_bytes())
    (folder / "authorities.pem").write_bytes(b"".join(bundle))
    return pem


def trust(folder: Path) -> None:
    """For the rest of this process."""
    for name in ("SSL_CERT_FILE", "TENSORSTORE_CA_BUNDLE"):
        os.environ[name] = str(folder / "authorities.pem")


@contextlib.contextmanager
def _running(command: list, **options) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def simulated(folder: Path, empty: bool = False, pem: Path | None = None) -> Iterator[int]:
    """Yields the port. If `empty`, the array has its metadata and nothing else."""
    with tempfile.TemporaryDirectory() as bare:
        if empty:
            shutil.copytree(folder, bare, ignore=lambda *_: ["c"], dirs_exist_ok=True)
        script = Path(__file__).with_name("link.py")
        command = [sys.executable, "-P", script, bare if empty else folder, *([pem] if pem else [])]
        with _running(command, stdout=subprocess.PIPE) as process:
            yield int(process.stdout.readline())


@contextlib.contextmanager
def minio(folder: Path) -> Iterator[int]:
    """Yields the port, once the folder's files are in the bucket."""
    from obstore.store import S3Store

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
    settings |= {f"MINIO_{name}": "off" for name in ("UPDATE", "BROWSER", "CALLHOME_ENABLE")}
    with tempfile.TemporaryDirectory() as home:
        Path(home, "drive", "data").mkdir(parents=True)
        command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{port}"]
        command += ["--certs-dir", f"{home}/certs", f"{home}/drive"]
        with _running(command, env=os.environ | settings, stdout=subprocess.DEVNULL):
            _wait_for_minio(port)
            bucket = S3Store(
                "data",
                endpoint=f"http://127.0.0.1:{port}",
                region="us-east-1",
                access_key_id=ACCESS_KEY,
                secret_access_key=SECRET_KEY,
                client_options={"allow_http": True},
            )
            for file in filter(Path.is_file, folder.rglob("*")):
                bucket.put(file.relative_to(folder).as_posix(), file.read_bytes())
            yield port


def _wait_for_minio(port: int) -> None:
    for _ in range(300):
        with contextlib.suppress(ConnectionError):
            if call(port, "GET", "/minio/health/cluster")[0] == 200:
                return
        time.sleep(0.1)
    raise SystemExit("MinIO did not start")
