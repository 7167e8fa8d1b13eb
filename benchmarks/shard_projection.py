"""A projection, not a measurement: from a step to serving it, for a trillion weights on 64 hosts a side."""

import json
import math
from pathlib import Path

WEIGHTS, DENSITY, HOSTS, PROCESSES_PER_HOST = 1e12, 0.003, 64, 8
# A process has 8 cores, and is taken to get the work of 4 from them.
CORES_OF_WORK = 4
HOST_BYTES_PER_S, ROUND_TRIP_S = 1.25e9, 0.05
# How much longer than the mean the slowest shard takes.
SLOWEST = 1.5
SMALL_REQUESTS_AT_ONCE, POLL_S = 64, 1.0
PAUSE = Path(__file__).parents[1] / "build/vllm_pause.json"


def describe(weights: int, result: dict[str, float], shards: int) -> str:
    """`result` is of that many publishers and followers."""
    processes = HOSTS * PROCESSES_PER_HOST
    scale = WEIGHTS / processes / (weights / shards) / CORES_OF_WORK * SLOWEST
    transfer_s = result["delta_bytes"] * WEIGHTS / weights / HOSTS / HOST_BYTES_PER_S * SLOWEST
    rounds = math.ceil(processes / SMALL_REQUESTS_AT_ONCE)
    stages = {
        "Encoding": result["publisher_cpu_s"] * scale,
        "Uploading the parts and receipts": transfer_s + 2 * ROUND_TRIP_S,
        "Reading the receipts, the lease, and writing the manifest": (rounds + 2) * ROUND_TRIP_S + POLL_S,
        "Finding the manifest, and two ranges of every part": POLL_S + (2 * rounds + 2) * ROUND_TRIP_S + transfer_s,
        "Decoding and verifying": result["follower_cpu_s"] * scale,
        "Agreeing to commit": 2 * ROUND_TRIP_S,
    }
    if PAUSE.exists():
        pause = json.loads(PAUSE.read_text())
        # A vLLM worker also keeps a copy of its share up to date, and works out where the changes go.
        in_vllm_s = pause["background_s"] * WEIGHTS / processes / pause["weights"] / CORES_OF_WORK * SLOWEST
        stages["Decoding and verifying"] = max(stages["Decoding and verifying"], in_vllm_s)
        per_change_s = (pause["pause_s"] - pause["fixed_s"]) / pause["changes"]
        stages["vLLM's pause"] = pause["fixed_s"] + per_change_s * WEIGHTS * DENSITY / processes * SLOWEST
    total = "In all" if PAUSE.exists() else "In all, without the pause: benchmarks/vllm_pause.py has not run"
    rows = [f"| {name} | {seconds:.2f} |" for name, seconds in [*stages.items(), (total, sum(stages.values()))]]
    return "\n".join(["| Projected for 1T weights | Seconds |", "|---|---:|", *rows])
