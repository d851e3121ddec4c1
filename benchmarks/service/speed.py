"""The service under wrk on loopback, beside nginx and aiohttp's static file handler.

    python -m benchmarks.service.speed [--seconds 3] [--rounds 3] [raw] [flat] [planes]

Needs wrk and nginx. Each server has one worker and, unless its row says so, no access log. The
rounds take turns among the servers, and the table has each one's median round. Caches are warm.
"""

import argparse
import contextlib
import getpass
import re
import socket
import subprocess
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import shardwise
from benchmarks import servers
from tests.service.running import Running, s3_environment, until

CHUNK, CHUNKS = 64 << 10, 1024

STATIC = """
import sys, uvloop
from aiohttp import web
app = web.Application()
app.router.add_static("/raw/a", sys.argv[1])
loop = uvloop.new_event_loop()
web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]), access_log=None, print=None, loop=loop)
"""
NGINX = """
daemon off; master_process off; user {user}; pid {home}/pid; events {{}}
http {{
    access_log off; sendfile on; tcp_nopush on; keepalive_requests 1000000;
    upstream far {{ server 127.0.0.1:{upstream}; keepalive 128; }}
    proxy_cache_path {home}/cache keys_zone=kept:8m use_temp_path=off;
    server {{
        listen 127.0.0.1:{port};
        location /raw/a/ {{ alias {folder}/; }}
        location /raw/far/ {{
            proxy_pass http://far/data/; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_buffering off; proxy_buffer_size 128k; proxy_buffers 4 128k;
        }}
        location /raw/kept/ {{
            proxy_pass http://far/data/; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_cache kept; proxy_cache_valid 1h; proxy_cache_lock on;
            sendfile off; output_buffers 1 128k;  # or most answers wait 40 ms for an ACK
        }}
    }}
}}
"""
SCRIPT = """
local all = {{}}
init = function() for n = 0, {chunks} - 1 do all[n + 1] = wrk.format("GET", {request}) end end
request = function() return all[math.random(#all)] end
done = function(s, latency)
    local e = s.errors
    print("RESULT", s.requests / s.duration * 1e6, latency:percentile(50) / 1e3,
        latency:percentile(99) / 1e3, e.connect + e.read + e.write + e.status + e.timeout)
end
"""


@contextlib.contextmanager
def started(command_for):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command_for(port)) as process:
        try:
            until(listens)
            yield port
        finally:
            process.kill()


def wrk(home, port, path, seconds, connections):
    """Requests a second, p50 and p99. `path` is of a shard, or ends in "/" and takes a chunk."""
    span = f'{{Range = "bytes=" .. n * {CHUNK} .. "-" .. (n + 1) * {CHUNK} - 1}}'
    request = f'"{path}" .. n' if path.endswith("/") else f'"{path}", {span}'
    (home / "script.lua").write_text(SCRIPT.format(chunks=CHUNKS, request=request))
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", home / "script.lua"]
    output = subprocess.check_output([*command, f"http://127.0.0.1:{port}"], text=True)
    *figures, errors = map(float, re.search("RESULT(.*)", output)[1].split())
    assert not errors, output
    return figures


def check_and_warm(port, path, values):
    def ask(n):
        flat, start = path.endswith("/"), n * CHUNK
        headers = {} if flat else {"Range": f"bytes={start}-{start + CHUNK - 1}"}
        url = f"http://127.0.0.1:{port}{path}{str(n) * flat}"
        with urllib.request.urlopen(urllib.request.Request(url, None, headers)) as response:
            assert response.read() == values[start : start + CHUNK].tobytes()

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(ask, range(CHUNKS)))


def neighbouring_planes(home):
    """What the store sends for ten planes of 0.5 MB in a row, of a volume in the default layout."""
    values = np.random.default_rng(0).integers(0, 4096, (128, 512, 512), "u2")
    shardwise.create_array(home / "volume", data=values)
    print("\n| Ten neighbouring planes | Requests | MB |\n| --- | ---: | ---: |")
    with servers.simulated(home / "volume") as upstream:
        servers.set_link(upstream, {"first_byte": 0.03})
        env = s3_environment(f"http://127.0.0.1:{upstream}")
        for flag in "--cache-bytes=0", "--max-age=0", "--max-age=60":
            with Running("far=s3://data", flag, env=env) as service:
                for z in range(10):
                    got = service.get(f"/slice/far?select={z}&format=raw")
                    assert got.body == values[z].tobytes()
                requests, size = (
                    service.metric(f'upstream_{what}_total{{mount="far"}}')
                    for what in ("requests", "bytes")
                )
            print(f"| `{flag}` | {requests:.0f} | {size / 1e6:.0f} |", flush=True)


def compare(title, contestants, values, home, options, connections):
    for target in contestants.values():
        check_and_warm(*target, values)
    rounds = {name: [] for name in contestants}
    for _ in range(options.rounds):
        for name, target in contestants.items():
            rounds[name].append(wrk(home, *target, options.seconds, connections))
    print(f"\n| {title}, {connections} connections | Requests/s | Ratio | p50 ms | p99 ms |")
    print("| --- | ---: | ---: | ---: | ---: |")
    medians = {name: sorted(some)[len(some) // 2] for name, some in rounds.items()}
    base = next(iter(medians.values()))[0]
    for name, (rate, p50, p99) in medians.items():
        print(f"| {name} | {rate:,.0f} | {rate / base:.2f} | {p50:.2f} | {p99:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["raw", "flat", "planes"])
    parser.add_argument("--seconds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        home = Path(enter(tempfile.TemporaryDirectory()))
        folder, values = home / "a", np.random.default_rng(0).integers(0, 256, CHUNK * CHUNKS, "u1")
        layout = {"chunks": (CHUNK,), "shards": values.shape, "compressors": None}
        shardwise.create_array(folder, data=values, **layout)
        upstream = enter(servers.simulated(folder))
        servers.set_link(upstream, {"first_byte": 0.03})

        def nginx_command(port):
            places = {"home": home, "folder": folder, "port": port, "upstream": upstream}
            settings = NGINX.format(user=getpass.getuser(), **places)
            (home / "nginx.conf").write_text(settings)
            return ["nginx", "-e", "stderr", "-c", home / "nginx.conf"]

        env = s3_environment(f"http://127.0.0.1:{upstream}")
        nginx = enter(started(nginx_command))
        if "raw" in options.tables:
            ours = enter(Running(folder, "--no-access-log")).port
            static = enter(started(lambda port: [sys.executable, "-c", STATIC, folder, str(port)]))
            ports = {"aiohttp's static handler": static, "shardwise /raw": ours}
            ports |= {"shardwise /raw, with its access log": enter(Running(folder)).port}
            local = {
                name: (port, "/raw/a/c/0") for name, port in (ports | {"nginx": nginx}).items()
            }
            compare("Local shard", local, values, home, options, 32)
        if "flat" in options.tables:
            far = {
                "nginx, passing ranges on": (nginx, "/raw/far/c/0"),
                "nginx, with its cache": (nginx, "/raw/kept/c/0"),
            }
            for flag in "--max-age=3600", "--max-age=0", "--cache-bytes=0":
                port = enter(Running("far=s3://data", "--no-access-log", flag, env=env)).port
                far[f"shardwise /raw {flag}"] = port, "/raw/far/c/0"
                far[f"shardwise /flat {flag}"] = port, "/flat/far/c/"
            compare("S3 at 30 ms", far, values, home, options, 32)
        if "planes" in options.tables:
            neighbouring_planes(home)


if __name__ == "__main__":
    main()
