"""S3 servers that others wrote: MinIO, moto where MinIO is absent, and SeaweedFS."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.server import ACCESS_KEY, SECRET_KEY, s3_options

BUCKET = "tests"


def minio_binary():
    return os.environ.get("SHARDWISE_TEST_MINIO") or shutil.which("minio")


def seaweedfs_binary():
    return os.environ.get("SHARDWISE_TEST_SEAWEEDFS") or shutil.which("weed")


class S3Server:
    """MinIO or moto in a process of its own, with one bucket. `stop` and `start` keep the port."""

    def __init__(self, folder):
        self._folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.options = s3_options(f"http://127.0.0.1:{self._port}")

    def __getstate__(self):
        """Another process can reach it, but not stop it."""
        return {"options": self.options}

    def _command(self):
        """The arguments, and more environment variables."""
        if binary := minio_binary():
            command = [binary, "server", "--quiet", "--address", f"127.0.0.1:{self._port}"]
            command += ["--certs-dir", self._folder / "certs", self._folder / "data"]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", f"-p{self._port}"]
        settings = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
        settings |= {f"MINIO_{name}": "off" for name in ("UPDATE", "BROWSER", "CALLHOME_ENABLE")}
        return command, settings

    def start(self):
        command, settings = self._command()
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                command, env=os.environ | settings, stdout=log, stderr=log
            )
        try:
            self._make_bucket()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        self._process.kill()
        self._process.wait()

    def client(self):
        """boto3's, as an independent witness."""
        import boto3
        from botocore.config import Config

        return boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.options["endpoint"],
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=Config(retries={"total_max_attempts": 1}),
        )

    def _create_bucket(self, client):
        with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
            client.create_bucket(Bucket=BUCKET)

    def _make_bucket(self):
        client, deadline = self.client(), time.monotonic() + 60
        while True:
            try:
                return self._create_bucket(client)
            except Exception as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError((self._folder / "log").read_text()) from error
                time.sleep(0.1)


class SeaweedServer(S3Server):
    """Master, volume server, filer and S3 gateway in one process, with two ports each."""

    def start(self):
        for attempts_left in (2, 1, 0):  # another process may take a port before it is bound
            self._choose_ports()
            try:
                return super().start()
            except RuntimeError:
                if not attempts_left:
                    raise

    def stop(self):
        super().stop()
        for port in self._ports.values():  # it has no flag to put these elsewhere
            for socket_file in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                socket_file.unlink(missing_ok=True)

    def _choose_ports(self):
        self._ports = {}
        with contextlib.ExitStack() as held:  # so that they all differ
            for part in ("master", "volume", "filer", "s3"):
                for name in (f"{part}.port", f"{part}.port.grpc"):
                    probe = held.enter_context(socket.create_server(("127.0.0.1", 0)))
                    self._ports[name] = probe.getsockname()[1]
        self.options = s3_options(f"http://127.0.0.1:{self._ports['s3.port']}")

    def _command(self):
        flags = self._ports | {
            "dir": tempfile.mkdtemp(dir=self._folder),
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "s3": "true",
            "s3.port.iceberg": 0,
            "volume.max": 32,
            "volume.preStopSeconds": 0,
        }
        command = [seaweedfs_binary(), f"-logdir={self._folder}", "server"]
        command += [f"-{name}={value}" for name, value in flags.items()]
        return command, {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
