"""`noria train` on the engine's workloads."""

import contextlib
import json
import math
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from servers import KV_CACHE_GIB, replica
from workloads import GROUP_SIZE, RANK, STALENESS, Workload, distinct_rewards, in_fresh_process, make_rows


def _train(config: dict[str, Any], rows: list[dict[str, str]]) -> int:
    import noria

    with contextlib.redirect_stdout(None):
        noria.train(config, dataset=rows, reward_funcs=distinct_rewards)
    return os.getpid()


def time_noria(model: Path, workload: Workload, steps: int, bf16: bool, changes: dict[str, Any]) -> dict[str, Any]:
    """The mean of all steps, from an empty and cold pipeline to an empty one. `changes` are to the run's settings.

    Generation runs ahead of training, so a median step, or one after a warm-up, would lack some of its generation.
    """
    from safetensors import safe_open

    output = Path(tempfile.mkdtemp(dir=model.parent))
    config = {
        "model": str(model),
        "output_dir": str(output),
        "max_steps": steps,
        "device": "cpu",
        "trainer": "native",
        "per_device_train_batch_size": workload.samples,
        "num_generations": GROUP_SIZE,
        "max_completion_length": workload.completion_tokens,
        "max_staleness": STALENESS,
        "lora_r": RANK,
        "bf16": bf16,
    }
    with contextlib.ExitStack() as servers:
        if workload.is_uneven:
            config["bucket"] = bucket = tempfile.mkdtemp(dir=model.parent)
            config["replicas"] = [servers.enter_context(replica(model, workload, bf16, f"--bucket={bucket}"))]
        else:
            config["kv_cache_gib"] = KV_CACHE_GIB
        pid = in_fresh_process(
            _train, config | changes, make_rows(model, steps * workload.groups, workload.prompt_tokens)
        )

    metrics = output / "metrics.jsonl"
    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    workload.check_tokens(sum(record["batch/trained_tokens_per_step"] for record in records), steps)
    means = {
        key: statistics.fmean(record[f"perf/{key}"] for record in records)
        for key in ("step_s", "rollout_wait_s", "fwd_bwd_s")
    }
    with safe_open(output / "adapter/adapter_model.safetensors", "numpy") as adapter:
        weights = sum(math.prod(adapter.get_slice(name).get_shape()) for name in adapter.keys())  # noqa: SIM118
    end = metrics.stat().st_mtime - time.time() + time.monotonic()
    return means | {
        "forwarded_tokens": statistics.fmean(record["batch/forwarded_tokens_per_step"] for record in records),
        "memory_gib": records[-1]["perf/memory_gib"],
        "adapter_weights": weights,
        "timed": {"trainer": pid, "start": end - steps * means["step_s"], "end": end},
    }
