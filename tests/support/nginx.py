"""A real web host."""

import grp
import itertools
import os
import pwd
import shutil
import socket

from tests.support.s3_servers import S3Server

_CONFIGURATION = """
daemon off;
master_process off;
user {user} {group};
pid nginx.pid;
events {{ worker_connections 1000; }}
http {{
    access_log off;
    {temporary}
    server {{ listen 127.0.0.1:{port}; root files; }}
}}
"""
_TEMPORARY = "client_body", "fastcgi", "proxy", "scgi", "uwsgi"


def nginx_binary():
    return os.environ.get("SHARDWISE_TEST_NGINX") or shutil.which("nginx")


class Nginx(S3Server):
    def __init__(self, folder):
        super().__init__(folder)
        self.address, self._seconds = f"http://127.0.0.1:{self._port}", itertools.count(10**9)

    def put(self, key, data):
        """Each file gets a past second of its own, since nginx makes the ETag from that."""
        (file := self._folder / "files" / key).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        os.utime(file, (next(self._seconds),) * 2)

    def delete(self, key):
        (self._folder / "files" / key).unlink()

    def _command(self):
        temporary = " ".join(f"{name}_temp_path temporary;" for name in _TEMPORARY)
        file = self._folder / "nginx.conf"
        # As root it looks up the group "nobody", which not every system has.
        ours = {
            "user": pwd.getpwuid(os.getuid()).pw_name,
            "group": grp.getgrgid(os.getgid()).gr_name,
        }
        file.write_text(_CONFIGURATION.format(port=self._port, temporary=temporary, **ours))
        return [nginx_binary(), "-p", self._folder, "-c", file, "-e", "stderr"], {}

    def client(self):
        return None

    def _create_bucket(self, client):
        socket.create_connection(("127.0.0.1", self._port)).close()
