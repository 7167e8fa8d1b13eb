"""Induces each bottleneck in a real run, asks `noria doctor`, follows its first advice and measures the gain.

The model is small and random. The trainer, the router and the replicas are real. Slow replicas, a slow bucket and a
slow reward are made by waiting (slow_parts.py), and the trainer has a core to itself, as on a machine of its own.
"""

import argparse
import asyncio
import io
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from typing import Any

from slow_parts import LateMirror, Throttle

import noria
from noria import _core, engine

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/python"))
from tiny import make_model

Settings = dict[str, Any]
# These describe the world around the run, and every other key is the run's config. Delays are in training steps, as
# measured at the start, so that each case means the same on any machine.
WORLD = {"step_s": 0, "replicas": 1, "slots": 512, "request": 0, "bucket": 0, "reward": 0, "reward_funcs": "def"}
CASES: dict[str, tuple[str, Settings]] = {
    "trainer": ("gradient checkpointing", {"gradient_checkpointing": True}),
    "generation": ("8 slots a replica, 0.9 steps a request", {"slots": 8, "request": 0.9}),
    "inflight_cap": ("8 in flight, 0.75 steps a request", {"max_inflight_tasks": 8, "request": 0.75}),
    "reward": ("a reward that sleeps 0.75 steps", {"reward": 0.75}),
    "sync": ("manifests show 5 steps late", {"bucket": 5, "max_staleness": 1}),
    "staleness": ("on-policy, 2 steps a request", {"max_staleness": 0, "request": 2}),
}
STEPS_BEFORE, STEPS_AFTER = 30, 60
TRAINER_CORE, *OTHER_CORES = sorted(os.sched_getaffinity(0))


def move_trainer_to_its_core() -> None:
    for thread in threading.enumerate():
        if thread.name.startswith("trainer"):
            os.sched_setaffinity(thread.native_id, [TRAINER_CORE])


def score(completion_ids: list[list[int]]) -> list[float]:
    return [statistics.fmean(ids) / 256 for ids in completion_ids]


def make_reward(seconds: float, kind: str, on_call: Callable[[], None]) -> Callable[..., Any]:
    def blocking(completion_ids: list[list[int]], **_: Any) -> list[float]:
        on_call()
        time.sleep(seconds)
        return score(completion_ids)

    async def awaiting(completion_ids: list[list[int]], **_: Any) -> list[float]:
        on_call()
        await asyncio.sleep(seconds)
        return score(completion_ids)

    return {"def": blocking, "async def": awaiting}[kind]


def start_replica(model: Path, bucket: Path, world: Settings, resources: ExitStack) -> Throttle:
    options = _core.ServeOptions()
    options.served_model_name, options.bucket, options.port = str(model), str(bucket), 0
    options.kv_cache_gib, options.max_loras = 0.25, 24
    replica = resources.enter_context(closing(engine.Replica(model, options, engine.TextCodec())))
    return resources.enter_context(closing(Throttle(replica.url, world["slots"], world["request"] * world["step_s"])))


def train(model: Path, folder: Path, settings: Settings, add_replica_at: int | None = None) -> list[dict[str, float]]:
    world = WORLD | settings
    shutil.rmtree(folder, ignore_errors=True)
    generator = random.Random(0)
    rows = [{"prompt": "".join(generator.choices("cdefghij ", k=64))} for _ in range(1024)]
    groups = iter(range(10**9))
    with ExitStack() as resources, redirect_stdout(io.StringIO()):
        bucket = folder / "bucket"
        if world["bucket"]:
            resources.enter_context(closing(LateMirror(bucket, folder / "mirror", world["bucket"] * world["step_s"])))
            bucket = folder / "mirror"
        replicas = [start_replica(model, bucket, world, resources) for _ in range(world["replicas"])]
        if add_replica_at:
            replicas.append(start_replica(model, bucket, world, resources))
            replicas[-1].up = False

        def on_reward() -> None:
            move_trainer_to_its_core()
            if add_replica_at and next(groups) == 4 * add_replica_at:
                replicas[-1].up = True

        config = {
            "model": str(model),
            "output_dir": str(folder),
            "replicas": [replica.url for replica in replicas],
            "device": "cpu",
            "max_steps": STEPS_BEFORE,
            "max_completion_length": 4,
            "per_device_train_batch_size": 32,
            # Short rows give the trainer more arithmetic than the replicas, which must all fit on the other cores.
            "token_budget": 73,
            "learning_rate": 1e-5,
            "keep_versions": 0,
            "threads": 1,
        } | {key: value for key, value in settings.items() if key not in WORLD}
        noria.train(
            config,
            dataset=rows,
            reward_funcs=make_reward(world["reward"] * world["step_s"], world["reward_funcs"], on_reward),
        )
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def step_seconds(records: list[dict[str, float]]) -> float:
    """By the clock, without the steps that fill and drain the pipeline."""
    first, last = records[len(records) // 4], records[-1 - len(records) // 10]
    return (last["time"] - first["time"]) / (last["step"] - first["step"])


def doctor(folder: Path) -> dict[str, Any]:
    return json.loads(subprocess.check_output([sys.executable, "-m", "noria", "doctor", folder, "--json"]))


def cure(model: Path, work: Path, case: str, step_s: float) -> dict[str, Any]:
    settings = CASES[case][1] | {"step_s": step_s}
    before = step_seconds(train(model, work / case, settings))
    verdict = doctor(work / case)
    advice = verdict["advice"][0]
    if verdict["bottleneck"] != case or advice["setting"] == "device":
        sys.exit(f"{case}: the verdict is {verdict['bottleneck']}, and the advice is {advice['text']}")
    after = step_seconds(
        train(model, work / f"{case}-after", settings | {advice["setting"]: advice["value"], "max_steps": STEPS_AFTER})
    )
    return {"advice": advice, "before_s": before, "after_s": after, "error": before / after / advice["gain"] - 1}


def median_cure(model: Path, work: Path, case: str, step_s: float, repeats: int) -> dict[str, Any]:
    """A shared machine's speed can change by a quarter between the run before and the run after."""
    tries = sorted((cure(model, work, case, step_s) for _ in range(repeats)), key=lambda result: result["error"])
    middle = tries[len(tries) // 2]
    advice, errors = middle["advice"], ", ".join(f"{result['error']:+.0%}" for result in tries)
    print(
        f"| {CASES[case][0]} | `{case}` | `{advice['setting']} = {json.dumps(advice['value'])}` "
        f"| {advice['gain']:.2f} | {middle['before_s'] / middle['after_s']:.2f} | {errors} |",
        flush=True,
    )
    return {"tries": tries, "passed": abs(middle["error"]) <= 0.2}


def join(model: Path, work: Path, step_s: float) -> dict[str, Any]:
    records = train(
        model, work / "join", {"step_s": step_s, "slots": 16, "request": 2, "max_steps": 50}, add_replica_at=18
    )
    print("\n| Replicas | Steps | In-flight limit | Step, s |\n|---|---|---|---|")
    result = {}
    for count in (1, 2):
        steps = [record for record in records[:-5] if record.get("replicas/up") == count]
        limit = statistics.fmean(record["rollout/inflight_cap"] for record in steps[len(steps) // 4 :])
        result[count] = {"limit": limit, "step_s": step_seconds(steps)}
        print(f"| {count} | {steps[0]['step']} to {steps[-1]['step']} | {limit:.0f} | {step_seconds(steps):.3f} |")
    return result | {"passed": result[1]["step_s"] > 1.6 * result[2]["step_s"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*CASES, "join"], default=[*CASES, "join"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("build/bench/doctor"))
    parser.add_argument("--json", type=Path, default=Path("build/doctor.json"))
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    os.sched_setaffinity(0, OTHER_CORES)
    engine.use_threads(1)
    model = make_model(work / "model", "llama", hidden_size=192, intermediate_size=512, num_hidden_layers=4)
    step_s = statistics.median(r["perf/fwd_bwd_s"] for r in train(model, work / "plain", {"max_steps": 12}))
    print(f"A training step takes {step_s:.3f} s.\n")

    print("| Induced | Verdict | Advice | Predicted gain | Gain | Error of each try |\n|---|---|---|---:|---:|---|")
    results = {
        case: median_cure(model, work, case, step_s, arguments.repeats) for case in CASES if case in arguments.only
    }
    if "join" in arguments.only:
        results["join"] = join(model, work, step_s)
    arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    if failed := [case for case, result in results.items() if not result["passed"]]:
        sys.exit(f"missed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
