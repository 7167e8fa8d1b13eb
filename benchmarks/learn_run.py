"""One run of the learning benchmarks. No trainer evaluates: one replica answers for all their adapters afterwards."""

import json
import os
import platform
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import learn_tasks
from learn_results import Case, Curve
from learn_tasks import TASKS, read_rows
from noria.store.buckets import open_bucket
from noria.store.versions import fetch_weights
from servers import KV_CACHE_GIB, noria_server
from trl_peer import ALLOCATOR
from workloads import HAS_BF16, RANK, in_fresh_process

from noria import _core

TRL_SIDES = ("trl_async", "trl_sync")
CONTEXT = 512


def run_case(case: Case, data: Path, keep: Path | None = None) -> dict[str, Any]:
    """The last adapter goes to `keep`."""
    print(f"running {case}", flush=True)
    facts = {"host": host(), "calibration_s": in_fresh_process(calibrate), "at": time.strftime("%F %T")}
    with tempfile.TemporaryDirectory(dir=keep and keep.parent) as scratch:
        TASKS[case.task].write(data, folder := Path(scratch))
        for split, most in (("train", case.scale.train_rows), ("test", case.scale.held_out_rows)):
            file = folder / f"{split}.jsonl"
            file.write_text("".join(file.read_text().splitlines(keepends=True)[:most]))
        used = _cpu_of_children()
        points = (_train_trl if case.side in TRL_SIDES else _train_noria)(case, folder)
        facts["cpu_s"] = _cpu_of_children() - used
        curve = _evaluate(case, folder, [{"step": 0, "seconds": 0, "tokens": 0}, *points])
        if keep:
            (folder / f"step-{curve[-1]['step']}").rename(keep)
    print("  " + " ".join(f"{point['reward']:.2f}" for point in curve), f"in {curve[-1]['seconds']:.0f} s", flush=True)
    return facts | {"curve": curve}


def host() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    # Rented machines of one name differ in speed.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:4]
    return f"{name[1] if name else platform.machine()}, {cores} cores{', bf16' * HAS_BF16}, boot {boot}"


def calibrate() -> float:
    """The median seconds of a product of a layer's size, on every core and in the type that the trainers use."""
    import torch

    dtype, times = torch.bfloat16 if HAS_BF16 else torch.float32, []
    rows, weights = torch.ones(2048, 576, dtype=dtype), torch.ones(576, 1536, dtype=dtype)
    for _ in range(15):
        start = time.perf_counter()
        rows @ weights
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _replica(case: Case) -> Any:
    sizes = f"--kv-cache-gib={KV_CACHE_GIB}", f"--max-lora-rank={RANK}", f"--max-model-len={CONTEXT}"
    return noria_server(case.scale.model, HAS_BF16, *sizes)


def _trl_in_this_process(*arguments: Any) -> Curve:
    import learn_trl

    return learn_trl.train(*arguments)


def _train_trl(case: Case, folder: Path) -> Curve:
    with _replica(case) if case.side == "trl_async" else nullcontext() as url:
        return in_fresh_process(_trl_in_this_process, case, folder, url, environment=ALLOCATOR)


def _train_noria(case: Case, folder: Path) -> Curve:
    task, scale, metrics = TASKS[case.task], case.scale, folder / "run/metrics.jsonl"
    config = {
        "model": scale.model,
        "dataset": "train.jsonl",
        "reward_funcs": [f"{learn_tasks.__file__}:{task.reward.__name__}"],
        "output_dir": "run",
        "device": "cpu",
        "bf16": HAS_BF16,
        "seed": case.seed,
        "max_steps": scale.steps,
        "per_device_train_batch_size": scale.samples,
        "max_completion_length": task.max_completion_length,
        "keep_versions": 0,
    }
    # A rate that is given turns off the default warm-up.
    config |= {"learning_rate": case.rate, "warmup_steps": min(5, scale.steps // 8)} if case.rate else {}
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in (config | dict(case.settings)).items())
    (folder / "run.toml").write_text("".join(lines))

    def records() -> list[dict[str, float]]:
        return list(map(json.loads, metrics.read_text().split("\n")[:-1])) if metrics.exists() else []

    command = [sys.executable, "-m", "noria", "train", folder / "run.toml"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not any(record["time"] >= scale.cap_s for record in records()[-1:]):
                time.sleep(1)
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, command)
        finally:
            process.terminate()
    bucket, points = open_bucket(str(folder / "run/bucket")), []
    published = set(_core.list_versions(bucket).values())
    steps = [record for record in records() if record["step"] in published]
    for record in steps:
        if (step := int(record["step"])) % scale.eval_steps == 0 or record is steps[-1]:
            fetch_weights(bucket, folder / f"step-{step}", Path, None, step)
            point = {"step": step, "seconds": record["time"], "tokens": record["tokens/generated_total"]}
            points.append(point | {"no_signal_tokens": record["tokens/no_signal_total"]})
    return points


def _evaluate(case: Case, folder: Path, points: Curve) -> Curve:
    """Adds the mean reward of each point's greedy answers."""
    import transformers

    task, rows = TASKS[case.task], read_rows(folder / "test.jsonl")
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.scale.model)
    prompts = tokenizer.apply_chat_template(columns["prompt"], add_generation_prompt=True)["input_ids"]

    def post(route: str, **body: Any) -> bytes:
        request = urllib.request.Request(url + route, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as reply:
            return reply.read()

    curve = []
    with _replica(case) as url:
        for point in points:
            name = f"step-{point['step']}" if point["step"] else case.scale.model
            if point["step"]:
                post("/v1/load_lora_adapter", lora_name=name, lora_path=str(folder.resolve() / name))
            asked = {"prompt": prompts, "temperature": 0, "max_tokens": task.max_completion_length}
            choices = json.loads(post("/v1/completions", model=name, **asked))["choices"]
            answers = [[{"content": choice["text"]}] for choice in sorted(choices, key=lambda each: each["index"])]
            curve.append(point | {"reward": statistics.fmean(task.reward(completions=answers, **columns))})
    return curve
