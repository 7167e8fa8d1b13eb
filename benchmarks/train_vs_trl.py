"""Samples per second of LoRA GRPO, end to end: `noria train` beside TRL's GRPOTrainer on the same cores.

Both get the same model, prompts and adapter shape. Every completion has full length and a non-zero advantage, and the
prompts share no prefix, so neither side can skip a sample.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from flop_floor import needed_flops, plain_product_rates
from trl_peer import ALLOCATOR, OPTIONS, time_trl
from workloads import (
    GROUP_SIZE,
    GROUPS,
    HAS_BF16,
    RANK,
    SAMPLES,
    WORKLOADS,
    Workload,
    distinct_rewards,
    endless_model,
    in_fresh_process,
    make_rows,
    record,
)

# The fastest that were found, to which bf16 is added if the CPU has it. docs/benchmarks.md lists the others.
TRL_SETTINGS = {"short": "16,static,compiled", "long_prompt": "4,static", "long_completion": "4,static"}
# Timed steps, of Noria and of TRL.
STEPS = {"short": (20, 3), "long_prompt": (12, 2), "long_completion": (2, 2)}


def time_noria(model: Path, workload: Workload, steps: int, bf16: bool) -> dict[str, float]:
    """The mean of all steps, from an empty and cold pipeline to an empty one.

    Generation runs ahead of training, so a median step, or one after a warm-up, would lack some of its generation.
    """
    import noria

    config = {
        "model": str(model),
        "output_dir": tempfile.mkdtemp(dir=model.parent),
        "max_steps": steps,
        "device": "cpu",
        "kv_cache_gib": 2.0,
        "per_device_train_batch_size": SAMPLES,
        "num_generations": GROUP_SIZE,
        "max_completion_length": workload.completion_tokens,
        "lora_r": RANK,
        "bf16": bf16,
    }
    rows = make_rows(model, steps * GROUPS, workload.prompt_tokens)
    with contextlib.redirect_stdout(None):
        output = noria.train(config, dataset=rows, reward_funcs=distinct_rewards).parent
    records = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    trained = {record["batch/trained_tokens_per_step"] for record in records}
    assert trained == {SAMPLES * workload.completion_tokens}, "a sample was short or skipped"
    times = [record["perf/step_s"] for record in records]
    return {
        "step_s": statistics.fmean(times),
        "memory_gib": records[-1]["perf/memory_gib"],
    }


def timed(label: str, *call: Any, environment: dict[str, str] | None = None) -> dict[str, float]:
    result: dict[str, float] = in_fresh_process(*call, environment=environment)
    figures = ", ".join(f"{key} {value:.2f}" for key, value in result.items())
    print(f"  {label:<40}{SAMPLES / result['step_s']:6.2f} samples/s; {figures}", flush=True)
    return result


def _label(bf16: bool) -> str:
    return "Noria, bf16" if bf16 else "Noria"


def time_against_floor(model: Path, key: str, bf16: bool) -> dict[str, float]:
    """The plain products are timed before and after, because a shared machine's speed drifts."""
    dtype, workload = "bfloat16" if bf16 else "float32", WORKLOADS["short"]
    before = in_fresh_process(plain_product_rates, dtype, environment=ALLOCATOR)
    ours = timed(_label(bf16), time_noria, model, workload, STEPS["short"][0], bf16)
    after = in_fresh_process(plain_product_rates, dtype, environment=ALLOCATOR)
    rates = {name: (before[name] + after[name]) / 2 for name in before}
    rate = needed_flops(model, workload) / ours["step_s"]
    record({key: rate / max(rates.values())}, **{key: {"noria": ours, "flops_per_s": {"noria": rate, **rates}}})
    return ours


def compare(model: Path, name: str, settings: list[str]) -> None:
    workload, (our_steps, their_steps) = WORKLOADS[name], STEPS[name]
    print(f"{name}: {workload}", flush=True)
    if name == "short":
        if HAS_BF16:
            time_against_floor(model, "flop_floor_fp32", bf16=False)
        ours = time_against_floor(model, "flop_floor", HAS_BF16)
    else:
        ours = timed(_label(HAS_BF16), time_noria, model, workload, our_steps, HAS_BF16)
    theirs = {
        setting: timed(f"TRL, {setting}", time_trl, model, workload, setting, their_steps, environment=ALLOCATOR)
        for setting in settings
    }
    ratio = min(result["step_s"] for result in theirs.values()) / ours["step_s"]
    record({f"train_{name}": ratio}, **{f"train_{name}": {"noria": ours, "trl": theirs}})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--trl", nargs="+", metavar="SETTING", help=f"Such as 8 or 16,{','.join(OPTIONS)}")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = endless_model(Path(scratch) / "model")
        for name in arguments.only:
            compare(model, name, arguments.trl or [TRL_SETTINGS[name] + (",bf16" if HAS_BF16 else "")])


if __name__ == "__main__":
    main()
