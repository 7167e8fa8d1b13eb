"""What a request costs in `noria route`, an aiohttp proxy, vllm-router and nginx, and the router's memory.

Each proxy is pinned to one core. wrk and two replicas, which are nginx with a fixed answer, share another.
"""

import argparse
import contextlib
import json
import os
import random
import re
import resource
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

HERE = Path(__file__).parent
PEERS = [sys.executable, HERE / "router_peers.py"]
NORIA = "noria route"
PROXY_CORE, *_, LOAD_CORE = sorted(os.sched_getaffinity(0))
OPEN_REQUESTS = 10_000


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def local(port):
    return f"http://127.0.0.1:{port}"


def get(port, path):
    with urllib.request.urlopen(local(port) + path, timeout=60) as reply:
        return reply.read().decode()


def pinned(core, command):
    return ["taskset", "--cpu-list", str(core), *map(str, command)]


@contextlib.contextmanager
def serving(core, command, port):
    with subprocess.Popen(pinned(core, command), stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 60
            while True:
                with contextlib.suppress(OSError):
                    get(port, "/v1/models")
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{command} did not start")
                time.sleep(0.1)
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def nginx(folder, name, servers):
    temporary = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = folder / f"{name}.conf"
    config.write_text(f"""daemon off; master_process off; pid {folder}/{name}.pid; events {{ worker_connections 4096; }}
        http {{ access_log off; {temporary} keepalive_requests 100000000; client_body_buffer_size 64k; {servers} }}""")
    return [shutil.which("nginx") or "/usr/sbin/nginx", "-e", "stderr", "-c", config]


def replicas(folder, ports):
    choice = {"token_ids": [12345] * 128, "logprobs": {"token_logprobs": [-0.123456789] * 128}, "finish_reason": "stop"}
    return nginx(
        folder,
        "replicas",
        f"""server {{ {"".join(f"listen 127.0.0.1:{port};" for port in ports)} default_type application/json;
            location = /v1/completions {{ return 200 '{json.dumps({"choices": [choice]})}'; }}
            location = /metrics {{ return 200 ''; }}
            location / {{ return 200 '{json.dumps({"data": [{"id": "base"}]})}'; }} }}""",
    )


def noria(port, upstreams):
    return [sys.executable, "-m", "noria", "route", f"--port={port}", *(f"--upstream={local(p)}" for p in upstreams)]


def proxies(folder, upstreams, vllm_router):
    """The command of each, given its port."""
    urls = [local(port) for port in upstreams]

    def vllm(policy):
        return lambda port: [
            *(vllm_router, "--host=127.0.0.1", f"--port={port}", f"--policy={policy}", "--log-level=error"),
            *("--disable-retries", "--disable-circuit-breaker", "--worker-startup-check-interval=1"),
            *("--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}", "--worker-urls", *urls),
        ]

    return {
        NORIA: lambda port: noria(port, upstreams),
        "aiohttp": lambda port: [*PEERS, "forward", port, *urls],
        "vllm-router, round robin": vllm("round_robin"),
        "vllm-router, cache aware": vllm("cache_aware"),
        "nginx": lambda port: nginx(
            folder,
            "proxy",
            f"""upstream replicas {{ {"".join(f"server 127.0.0.1:{p};" for p in upstreams)}
                keepalive 512; keepalive_requests 100000000; }}
            server {{ listen 127.0.0.1:{port}; location / {{
                proxy_pass http://replicas; proxy_http_version 1.1; proxy_set_header Connection ""; }} }}""",
        ),
    }


def wrk(port, connections, seconds):
    options = ["--threads=1", f"--connections={connections}", f"--duration={seconds}s", "--timeout=30s"]
    command = ["wrk", *options, f"--script={HERE / 'router.lua'}", local(port), "--", random.getrandbits(30)]
    result = json.loads(subprocess.check_output(pinned(LOAD_CORE, command), text=True).splitlines()[-1])
    if result["errors"] or not result["requests"]:
        sys.exit(f"requests to port {port} failed: {result}")
    return result


def cpu_seconds(process):
    return sum(sum(member.cpu_times()[:2]) for member in [process, *process.children(recursive=True)])


def measure_speed(folder, arguments):
    upstreams = [free_port(), free_port()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(serving(LOAD_CORE, replicas(folder, upstreams), upstreams[0]))
        running = {}
        for name, command in proxies(folder, upstreams, arguments.vllm_router).items():
            port = free_port()
            running[name] = port, stack.enter_context(serving(PROXY_CORE, command(port), port))
            wrk(port, 128, 1)
        rounds = {name: [] for name in running}
        for _ in range(arguments.rounds):
            direct = wrk(upstreams[0], 1, 2)
            for name, (port, process) in running.items():
                before = cpu_seconds(process)
                requests = wrk(port, 128, arguments.seconds)["requests"]
                rate = requests / (cpu_seconds(process) - before)
                alone = wrk(port, 1, 2)
                added = {f"added_{key}": alone[key] - direct[key] for key in ("p50_us", "p99_us")}
                rounds[name].append({"requests_per_cpu_second": rate, **added})
    return {name: {key: statistics.median(r[key] for r in runs) for key in runs[0]} for name, runs in rounds.items()}


def wait_until_open(port, requests):
    """Returns how many of them wait in the router, for want of sockets."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        figures = re.findall(r"^noria:router_(?:held_requests|upstream_inflight)\S* (\d+)", get(port, "/metrics"), re.M)
        held, forwarded = map(int, figures)
        if held + forwarded == requests:
            return held
    sys.exit(f"{held + forwarded} of {requests} requests are open")


def measure_memory():
    """Each request has a prompt of its own, which is the most that the index can be asked to keep."""
    replica, port = free_port(), free_port()
    ids = ", ".join(str(random.randrange(150_000)) for _ in range(999))
    with (
        serving(LOAD_CORE, [*PEERS, "hold", replica], replica),
        serving(PROXY_CORE, noria(port, [replica]), port) as router,
        contextlib.ExitStack() as sockets,
    ):
        idle = router.memory_info().rss
        clients = []
        for number in range(1, OPEN_REQUESTS + 1):
            body = f'{{"model": "base", "prompt": [{number}, {ids}]}}'
            clients.append(sockets.enter_context(socket.create_connection(("127.0.0.1", port))))
            clients[-1].sendall(f"POST /v1/completions HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
            if number % 500 == 0:
                held = wait_until_open(port, number)
        get(replica, "/release")
        answered = sum(client.recv(4096).startswith(b"HTTP/1.1 200") for client in clients)
        peak = next(line for line in Path(f"/proc/{router.pid}/status").read_text().splitlines() if "VmHWM" in line)
    return {"idle_mb": idle / 1e6, "peak_mb": int(peak.split()[1]) * 1024 / 1e6, "held": held, "answered": answered}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-router", default="build/vllm-router/bin/vllm-router")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=5, help="of load on each proxy in each round")
    parser.add_argument("--json", type=Path, default=Path("build/router.json"))
    arguments = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    with tempfile.TemporaryDirectory() as folder:
        speed = measure_speed(Path(folder), arguments)
    print("| Proxy | Requests per CPU second | Noria's ratio to it | Added p50, µs | Added p99, µs |")
    print("|---|---|---|---|---|")
    for name, row in speed.items():
        rate = row["requests_per_cpu_second"]
        ratio = speed[NORIA]["requests_per_cpu_second"] / rate
        print(f"| {name} | {rate:,.0f} | {ratio:.2f} | {row['added_p50_us']:,.0f} | {row['added_p99_us']:,.0f} |")

    memory = measure_memory()
    print("\n| Open requests | Of those, waiting in the router | Answered | Idle RSS, MB | Peak RSS, MB |")
    print("|---|---|---|---|---|")
    print("| {:,} | {held:,} | {answered:,} | {idle_mb:.0f} | {peak_mb:.0f} |".format(OPEN_REQUESTS, **memory))
    arguments.json.write_text(json.dumps({"speed": speed, "memory": memory, "open_file_limit": most_files}, indent=1))


if __name__ == "__main__":
    main()
