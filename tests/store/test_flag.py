"""`--forbidden-as-missing`, for a role that may read objects but not list them."""

import subprocess
import sys

import pytest

import shardwise


@pytest.mark.parametrize("kind", ["s3", "gcs", "http"])
def test_the_flag_reads_an_unwritten_shard_as_fill(server, kind):
    def read(*flags):
        command = [sys.executable, "-m", "shardwise", "read", getattr(server, kind)()[0]]
        command += ["--endpoint", server.address, "--anonymous", *flags]
        return subprocess.run(command, capture_output=True, text=True)

    url, options = server.s3()
    shardwise.create_array(url, shape=4, dtype="u1", fill_value=77, storage_options=options)
    server.inject(lambda request: request.key not in server.objects and 403, times=None)
    refused = read()
    assert refused.returncode and "--forbidden-as-missing" in refused.stderr
    done = read("--forbidden-as-missing")
    assert (done.returncode, done.stdout.split()[-2].strip("[,")) == (0, "77")
