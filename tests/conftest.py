"""Fixtures for all tests. A "place" is `(url, storage_options)` of a fresh, empty folder.

server     Our own S3, GCS and web host on loopback, new for each test (tests/support/server.py):
           places `.s3(path)`, `.gcs(path)`, `.http(path)`; `.put`, `.get`, `.load(folder, prefix)`;
           `.take_log()`, `.uploads`, `.most_in_flight`; `.inject`, `.inject_randomly`, `.latency`.
           The habits of odd hosts are attributes (tests/support/objects.py).
s3         A place on MinIO ($SHARDWISE_TEST_MINIO, or `minio` on PATH), else on moto.
minio      A place on MinIO, or a skip. Use it for races, which moto gets wrong.
s3_server  The server behind those two; `.client()` is boto3's.
seaweedfs  A place on SeaweedFS ($SHARDWISE_TEST_SEAWEEDFS, or `weed` on PATH), or a skip.
azure      A place on Azurite ($SHARDWISE_TEST_AZURITE, or `azurite-blob` on PATH), or a skip.
nginx      nginx ($SHARDWISE_TEST_NGINX, or `nginx` on PATH), or a skip: `.address`, `.put`.
tls_server As `server`, behind a certificate of its own, whose PEM is `.certificate`.
writable   A place on each writable backend in turn: memory, local, s3, gcs.
steady     No hedges, and a link that is not measured, so the machine's load changes no request.
           Only for tests that count reads, or script a single fault that a hedge would get past.
short_lease  A writer that stalls loses its claim in under a second.
corpus     The folder ../shared/corpus, or a skip.

The environment, which subprocesses inherit, holds no cloud credentials or proxies, and every
metadata service is switched off or points at loopback.
"""

import os
import socket
import uuid
from pathlib import Path

import pytest

from shardwise.concurrency import runtime
from shardwise.concurrency.tuning import Rule
from tests.support.azurite import Azurite, azurite_binary
from tests.support.nginx import Nginx, nginx_binary
from tests.support.s3_servers import BUCKET, S3Server, SeaweedServer, minio_binary, seaweedfs_binary
from tests.support.server import Server
from tests.support.tls import self_signed
from tests.support.tuning import restoring, tune

GRACE = 0.4  # seconds; all that the servers' fixtures change of the users' tuning


def pytest_configure(config):
    for name in [*os.environ]:
        if name.upper().startswith(
            ("AWS_", "AZUR", "GOOGLE_", "GCE_", "IDENTITY_")
        ) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    deaf = socket.socket()  # holds a port, and refuses every connection to it
    deaf.bind(("127.0.0.1", 0))
    config.add_cleanup(deaf.close)
    nowhere = f"127.0.0.1:{deaf.getsockname()[1]}"
    no_file = str(Path(__file__).with_name("no-such-file"))
    os.environ.update(
        AWS_CONFIG_FILE=no_file,
        AWS_SHARED_CREDENTIALS_FILE=no_file,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_EC2_METADATA_SERVICE_ENDPOINT=f"http://{nowhere}",
        AWS_METADATA_ENDPOINT=f"http://{nowhere}",
        AZURE_CONFIG_DIR=no_file,
        AZURE_POD_IDENTITY_AUTHORITY_HOST=f"http://{nowhere}",
        CLOUDSDK_CONFIG=no_file,
        GCE_METADATA_HOST=nowhere,
        GCE_METADATA_IP=nowhere,
        GCE_METADATA_ROOT=nowhere,
    )


@pytest.fixture(autouse=True)
def restore_runtime():
    with restoring():
        yield


@pytest.fixture
def server():
    tune(grace=GRACE)
    yield (server := Server())
    server.close()


@pytest.fixture
def steady():
    """A slow answer is otherwise asked for twice, and makes the link seem far."""
    latency = runtime.current().tuning.latency or 0.001
    tune(without={Rule.HEDGE, Rule.MEASURE_RATE}, latency=latency)


@pytest.fixture
def short_lease():
    tune(lease=0.6)


@pytest.fixture
def tls_server(tmp_path):
    context, certificate = self_signed(tmp_path)
    server = Server(context)
    server.certificate = certificate
    tune(grace=GRACE)
    yield server
    server.close()


@pytest.fixture(scope="session")
def seaweedfs_server(tmp_path_factory):
    if not seaweedfs_binary():
        pytest.skip("needs SeaweedFS")
    server = SeaweedServer(tmp_path_factory.mktemp("seaweedfs"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def seaweedfs(seaweedfs_server):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}", dict(seaweedfs_server.options)


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    if not azurite_binary():
        pytest.skip("needs Azurite")
    server = Azurite(tmp_path_factory.mktemp("azurite"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def azure(azurite):
    return f"az://{BUCKET}/{uuid.uuid4().hex}", dict(azurite.options)


@pytest.fixture(scope="session")
def nginx(tmp_path_factory):
    if not nginx_binary():
        pytest.skip("needs nginx")
    server = Nginx(tmp_path_factory.mktemp("nginx"))
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def s3(s3_server):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}", dict(s3_server.options)


@pytest.fixture
def minio(request):
    if not minio_binary():
        pytest.skip("needs MinIO")
    return request.getfixturevalue("s3")


@pytest.fixture(params=["memory", "local", "s3", "gcs"])
def writable(request, tmp_path):
    if request.param == "memory":
        return f"memory://{uuid.uuid4().hex}/data", None
    if request.param == "local":
        return str(tmp_path / "data"), None
    if request.param == "s3":
        return request.getfixturevalue("s3")
    return request.getfixturevalue("server").gcs()


@pytest.fixture(scope="session")
def corpus():
    folder = Path(__file__).resolve().parents[2] / "shared" / "corpus"
    if not folder.is_dir():
        pytest.skip("needs the corpus")
    return folder
