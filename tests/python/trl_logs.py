"""Logs in TRL's names, built from the five runs of Hugging Face's published case. What it did not give is absent."""

import json
import random

STEP, COMPUTE, WAIT = "perf/step_s", "perf/fwd_bwd_s", "perf/rollout_wait_s"
QUEUE, BACKPRESSURE, INFLIGHT = "sample/rollout_queue_size", "rollout/backpressure_s", "rollout/inflight"
SYNC, TOKENS, STALENESS = "perf/weight_sync_s", "rollout/generated_tok_s", "sample/staleness_mean"
RUNS = {
    1: {STEP: 22.9, COMPUTE: 21.9, WAIT: 0.02, QUEUE: 476, BACKPRESSURE: 15, INFLIGHT: 128}
    | {"batch/samples_per_row": 1, "perf/mfu_fwd_bwd": 3.9},
    2: {STEP: 5.9, COMPUTE: 5.6, WAIT: 0.04, QUEUE: 420, INFLIGHT: 128, "perf/fwd_s": 1.34},
    3: {COMPUTE: 4.6, WAIT: 0.6, QUEUE: 71, INFLIGHT: 128, TOKENS: 25_000, SYNC: 7.6},
    4: {COMPUTE: 4.6, INFLIGHT: 128, TOKENS: 26_000, SYNC: 5.8},
    5: {STEP: 4.8, COMPUTE: 4.6, WAIT: 0.03, QUEUE: 690, BACKPRESSURE: 5, STALENESS: 2.0, SYNC: 6.2},
}
LIMITS = {
    run: ["--queue-maxsize", queue, "--max-inflight", cap, "--replicas", replicas]
    for run, (queue, cap, replicas) in enumerate([(512, 128, 2)] * 3 + [(512, 128, 3), (768, 384, 3)], start=1)
}


def records(*phases, steps=40, noise=0.05, sync_every=4, speed=1, seed=0):
    """So many steps of each phase in turn. `speed` scales every time, as other hardware would."""
    generator, found = random.Random(seed), []
    for figures in phases:
        for _ in range(steps):
            record = {"step": len(found) + 1}
            for name, value in figures.items():
                if name != SYNC or record["step"] % sync_every == 0:
                    scale = 1 / speed if name.endswith("_s") and name != TOKENS else 1
                    record[name] = value if name == INFLIGHT else value * scale * generator.gauss(1, noise)
            found.append(record)
    return found


def write(path, found):
    path.write_text("".join(json.dumps(record) + "\n" for record in found))
    return path
