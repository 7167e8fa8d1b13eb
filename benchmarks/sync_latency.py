"""What a distant bucket costs a run: real `noria train` and three replicas, on SeaweedFS behind a delaying proxy.

A version's latency runs from the first byte of its upload until the last replica reports serving it. The same run
with no delay gives the time for transfer and processing, so the difference counts round trips.
"""

import argparse
import http.client
import io
import json
import os
import queue
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from delay_proxy import DelayProxy

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests/python"))
from runs import read_metrics, write_run  # noqa: E402
from s3_server import WRITER, S3Server, aws_environment  # noqa: E402

# Given to the run, so that its servers can be watched.
KEY = secrets.token_hex(32)
# Four groups make a step, so this holds a step to a second or more without taking the cores.
PACED_REWARD = """
import threading, time

turn = threading.Lock()

def paced(completion_ids, **_):
    with turn:
        time.sleep(len(completion_ids) / 32)
    return [sum(ids) % 101 / 100 for ids in completion_ids]
"""


def get_json(connection: http.client.HTTPConnection, path: str) -> Any:
    connection.request("GET", path, headers={"Authorization": f"Bearer {KEY}"})
    return json.loads(connection.getresponse().read())


def watch(router: str, uploads: queue.SimpleQueue, latencies: list[float]) -> None:
    """Asks the replicas every 2 ms, but only while a version is on its way."""
    upstreams = get_json(http.client.HTTPConnection(urlsplit(router).netloc), "/proxy/upstreams")["upstreams"]
    replicas = [http.client.HTTPConnection(urlsplit(upstream["url"]).netloc) for upstream in upstreams]
    try:
        while upload := uploads.get():
            version, began = upload
            for replica in replicas:
                while get_json(replica, "/server_info")["follower"]["version"] < version:
                    time.sleep(0.002)
            latencies.append(time.monotonic() - began)
    except (OSError, http.client.HTTPException):
        pass  # The run has ended, and its replicas with it.


def train(s3: S3Server, model: Path, folder: Path, use_peft: bool, round_trip_s: float, steps: int) -> dict[str, float]:
    uploads: queue.SimpleQueue = queue.SimpleQueue()
    seen = {0}

    def note(request: bytes) -> None:
        if (match := re.match(rb"PUT \S+/objects/v(\d+)-", request)) and (version := int(match[1])) not in seen:
            seen.add(version)
            uploads.put((version, time.monotonic()))

    folder.mkdir()
    (folder / "paced.py").write_text(PACED_REWARD)
    config = write_run(
        folder,
        model,
        bucket=f"s3://bench/{folder.name}",
        reward_funcs=["paced.py:paced"],
        replicas=3,
        use_peft=use_peft,
        learning_rate=1e-4 if use_peft else 3e-6,
        max_steps=steps,
        max_staleness=1,
        save_steps=10,
        kv_cache_gib=0.05,
    )
    environment = os.environ | aws_environment(DelayProxy(s3.port, round_trip_s, note).url) | {"COLUMNS": "500"}
    environment["NORIA_API_KEY"] = KEY
    command, output, latencies = [sys.executable, "-m", "noria", "train", config], [], []
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        for line in run.stdout:
            output.append(line)
            if router := re.search(r"behind (http://\S+)", line):
                threading.Thread(target=watch, args=[router[1], uploads, latencies], daemon=True).start()
    uploads.put(None)
    if run.returncode != 0 or len(latencies) < steps // 2:
        sys.exit(f"the run failed, or {len(latencies)} versions are too few:\n{''.join(output)}")
    records = read_metrics(folder / "out")
    wall_s = records[-1]["time"]
    held_s = {key: sum(record.get(f"perf/{key}_s", 0) for record in records) for key in ("weight_sync", "checkpoint")}
    return {
        "step_s": wall_s / len(records),
        "sync_share": held_s["weight_sync"] / wall_s,
        "checkpoint_share": held_s["checkpoint"] / wall_s,
        "versions": len(latencies),
        "median_s": statistics.median(latencies),
        "worst_s": max(latencies),
    }


def transfer(s3: S3Server, round_trip_s: float, size: int) -> dict[str, dict[str, float]]:
    """One large object up and down, beside boto3's transfer manager with the same parts and concurrency."""
    import boto3
    from boto3.s3.transfer import TransferConfig
    from noria.store.buckets import open_bucket

    endpoint = DelayProxy(s3.port, round_trip_s).url
    os.environ.update(aws_environment(endpoint))
    bucket, content = open_bucket("s3://bench"), os.urandom(size)
    bucket.check_writable()
    client = boto3.Session(*WRITER).client("s3", endpoint_url=endpoint)
    parts = TransferConfig(multipart_chunksize=32 << 20, max_concurrency=8, io_chunksize=1 << 20)
    ways = {
        ("Noria", "up"): lambda key: bucket.put(f"ours-{key}", content),
        ("boto3", "up"): lambda key: client.upload_fileobj(io.BytesIO(content), "bench", f"peer-{key}", Config=parts),
        ("Noria", "down"): lambda key: bucket.get(f"ours-{key}"),
        ("boto3", "down"): lambda key: client.download_fileobj("bench", f"peer-{key}", io.BytesIO(), Config=parts),
    }
    best: dict[str, dict[str, float]] = {"Noria": {}, "boto3": {}}
    for key in range(2):
        for (who, direction), move in ways.items():
            start = time.monotonic()
            move(key)
            best[who][direction] = max(best[who].get(direction, 0), size / 1e6 / (time.monotonic() - start))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--round-trip-ms", type=float, default=50)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--megabytes", type=int, default=200, help="of the large object; 0 leaves it out")
    parser.add_argument("--json", type=Path, default=ROOT / "build/sync_latency.json")
    arguments = parser.parse_args()
    round_trip_s = arguments.round_trip_ms / 1000
    results: dict[str, Any] = {"round_trip_s": round_trip_s}

    with tempfile.TemporaryDirectory() as scratch, S3Server(Path(scratch, "s3")) as s3:
        import torch
        from tiny import make_model

        sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
        model = make_model(Path(scratch, "model"), "llama", torch.bfloat16, **sizes)
        s3.create_bucket("bench")
        print(
            "| Run | Step | Held by sync | By checkpoints | Publish to serving | Worst | With no delay | Round trips |"
        )
        print("|---" * 8 + "|")
        for name in "LoRA", "Full":
            near, far = (
                train(s3, model, Path(scratch, f"{name}-{delay}"), name == "LoRA", delay, arguments.steps)
                for delay in (0, round_trip_s)
            )
            round_trips = (far["median_s"] - near["median_s"]) / round_trip_s
            results[name] = {"near": near, "far": far, "round_trips": round_trips}
            times = " | ".join(
                f"{1000 * value:.0f} ms" for value in (far["median_s"], far["worst_s"], near["median_s"])
            )
            shares = f"{far['sync_share']:.3%} | {far['checkpoint_share']:.3%}"
            print(f"| {name} | {far['step_s']:.2f} s | {shares} | {times} | {round_trips:.1f} |", flush=True)
        if arguments.megabytes:
            rates = results["megabytes_per_s"] = transfer(s3, round_trip_s, arguments.megabytes * 10**6)
            print(f"\n| {arguments.megabytes} MB | Noria | boto3 | Ratio |\n|---|---|---|---|")
            for direction in "up", "down":
                ours, peer = rates["Noria"][direction], rates["boto3"][direction]
                print(f"| {direction} | {ours:.0f} MB/s | {peer:.0f} MB/s | {ours / peer:.2f} |")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
