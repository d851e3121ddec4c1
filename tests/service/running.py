"""`shardwise serve` in a process of its own, and a client that sends paths as they are typed."""

import email
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.server import ACCESS_KEY, SECRET_KEY

SERVE = sys.executable, "-m", "shardwise", "serve"


class Response(NamedTuple):
    status: int
    headers: object
    body: bytes

    def json(self):
        return json.loads(self.body)

    def parts(self):
        return multipart(self.headers["Content-Type"], self.body)


def multipart(content_type, body):
    """`(Content-Range, bytes)` of each part, by the standard library's parser."""
    message = email.message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body)
    assert message.get_content_type() == "multipart/byteranges"
    assert not message.defects
    return [
        (part["Content-Range"], part.get_payload(decode=True)) for part in message.get_payload()
    ]


def s3_environment(endpoint):
    return {
        "SHARDWISE_ENDPOINT": endpoint,
        "SHARDWISE_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    }


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


class Running:
    def __init__(self, *arguments, env=None, command=SERVE, trust=None, probe="/healthz"):
        """`trust` is a client's SSL context, for a service with TLS."""
        self.trust = trust
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._folder.name, name) for name in ("out", "err"))
        settings = {"SHARDWISE_HOST": "127.0.0.1", "SHARDWISE_PORT": "0"}
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                env=os.environ | settings | (env or {}),
                stdout=out,
                stderr=err,
            )
        try:
            self.url, port = until(self._announced, 60).groups()
            self.port = int(port)
            assert self.get(probe).status == 200
        except BaseException:
            self.process.kill()
            raise

    def _announced(self):
        assert self.process.poll() is None, self.errors()
        return re.search(r"Serving on (https?://127\.0\.0\.1:(\d+))\n", self.errors())

    def connect(self):
        if self.trust:
            return http.client.HTTPSConnection(
                "127.0.0.1", self.port, timeout=60, context=self.trust
            )
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def get(self, path, method="GET", **headers):
        connection = self.connect()
        try:
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method, path, headers=named)
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())
        finally:
            connection.close()

    def metric(self, name, **headers):
        found = re.search(
            rf"^shardwise_{re.escape(name)} (.*)",
            self.get("/metrics", **headers).body.decode(),
            re.M,
        )
        return float(found[1]) if found else 0

    def log(self):
        return [json.loads(line) for line in self._out.read_text().split("\n")[:-1]]

    def errors(self):
        return self._err.read_text()

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
            if not failed:
                assert "Traceback" not in self.errors(), self.errors()
                assert not [line for line in self.log() if line.get("status") == 500]
        finally:
            self.process.kill()
            self._folder.cleanup()
