"""S3 servers that others wrote: MinIO, and moto where MinIO is absent."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time

from tests.support.server import ACCESS_KEY, SECRET_KEY, s3_options

BUCKET = "tests"


def minio_binary():
    return os.environ.get("SHARDWISE_TEST_MINIO") or shutil.which("minio")


class S3Server:
    """MinIO or moto in a process of its own, with one bucket. `stop` and `start` keep the port."""

    def __init__(self, folder):
        self._folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.options = s3_options(f"http://127.0.0.1:{self._port}")

    def start(self):
        if binary := minio_binary():
            command = [binary, "server", "--quiet", "--address", f"127.0.0.1:{self._port}"]
            command += ["--certs-dir", self._folder / "certs", self._folder / "data"]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", f"-p{self._port}"]
        settings = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
        settings |= {f"MINIO_{name}": "off" for name in ("UPDATE", "BROWSER", "CALLHOME_ENABLE")}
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

    def _make_bucket(self):
        client, deadline = self.client(), time.monotonic() + 60
        while True:
            try:
                with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
                    client.create_bucket(Bucket=BUCKET)
                return
            except Exception as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError((self._folder / "log").read_text()) from error
                time.sleep(0.1)
