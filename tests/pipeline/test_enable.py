"""`enable` changes the whole process, so each test runs in one of its own."""

import subprocess
import sys

import pytest

import shardwise.zarr

PROGRAM = """
import multiprocessing, subprocess, sys
import shardwise.zarr

def chosen():
    import zarr
    array = zarr.create_array({}, shape=1, dtype="u1")
    pipeline = type(array.async_array.codec_pipeline)
    return pipeline.__module__, zarr.config.get("codec_pipeline.max_age", 0)

def remote_worker(cluster):
    '''As on another machine, it inherits none of our variables.'''
    command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
    options = ["--no-nanny", "--no-dashboard", "--host", "127.0.0.1"]
    return subprocess.Popen(command + options, env={"PYTHONPATH": ":".join(sys.path)})

def on_a_cluster(enable_first):
    from distributed import Client, LocalCluster
    if enable_first:
        shardwise.zarr.enable(max_age=7)
    options = dict(processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None)
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster) as client:
        if not enable_first:
            shardwise.zarr.enable(max_age=7)
        worker = remote_worker(cluster)
        try:
            return client.submit(chosen).result()
        finally:
            worker.kill()

if __name__ == "__main__":
    if sys.argv[1] in ("spawn", "forkserver"):
        context = multiprocessing.get_context(sys.argv[1])
        context.Pool(1).apply(int)
        shardwise.zarr.enable(max_age=7)
        print(context.Pool(1).apply(chosen))
    else:
        print(on_a_cluster(sys.argv[1] == "later client"))
"""


@pytest.mark.parametrize("where", ["spawn", "forkserver", "open client", "later client"])
def test_it_reaches_other_processes(tmp_path, where):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, tmp_path / "program.py", where]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, cwd=tmp_path)
    assert done.stdout.strip() == "('shardwise.zarr', 7)", done.stderr


def test_bad_settings_are_refused():
    with pytest.raises(TypeError, match="max_ages"):
        shardwise.zarr.enable(max_ages=1)
    with pytest.raises(ValueError, match="max_age"):
        shardwise.zarr.enable(max_age=-1)
