"""TRL's GRPOTrainer on the engine's workloads."""

import contextlib
import resource
import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from workloads import GROUP_SIZE, GROUPS, RANK, SAMPLES, Workload, distinct_rewards, make_rows

# Noria keeps the memory that it frees, so TRL gets that too.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_TOP_PAD_": str(64 << 20)}


# A setting is a batch size and any of these, such as "16,static". Without them it is fp32 and not checkpointed.
OPTIONS: dict[str, dict[str, Any]] = {
    "static": {"cache_implementation": "static"},
    "bf16": {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16", "attn_implementation": "sdpa"}},
    # Without autocast.
    "bf16 weights": {"model_init_kwargs": {"dtype": "bfloat16", "attn_implementation": "sdpa"}},
    "compiled": {"torch_compile": True},
    "continuous": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"num_blocks": 128, "max_batch_tokens": 512},
    },
}


def _arguments(setting: str) -> dict[str, Any]:
    size, *options = setting.split(",")
    plain = {
        "per_device_train_batch_size": int(size),
        "gradient_accumulation_steps": SAMPLES // int(size),
        "bf16": False,
        "model_init_kwargs": {"dtype": "float32", "attn_implementation": "sdpa"},
    }
    return plain | {key: value for option in options for key, value in OPTIONS[option].items()}


def time_trl(model: Path, workload: Workload, setting: str, steps: int) -> dict[str, float]:
    """Medians over that many steps, after one to warm up."""
    import datasets
    import peft
    import transformers
    import trl

    ends: list[float] = []
    generated: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    def rewards(**columns: Any) -> list[float]:
        generated.append(time.perf_counter())
        return distinct_rewards(**columns)

    config = trl.GRPOConfig(
        output_dir=str(model.parent / "trl"),
        use_cpu=True,
        activation_checkpointing=False,
        max_steps=steps + 1,
        num_generations=GROUP_SIZE,
        max_completion_length=workload.completion_tokens,
        beta=0.0,
        save_strategy="no",
        report_to="none",
        logging_steps=1,
        disable_tqdm=True,
        **_arguments(setting),
    )
    trainer = trl.GRPOTrainer(
        str(model),
        reward_funcs=rewards,
        args=config,
        train_dataset=datasets.Dataset.from_list(make_rows(model, (steps + 1) * GROUPS, workload.prompt_tokens)),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    )
    with contextlib.redirect_stdout(None):
        trainer.train()
    tokens = trainer.state.log_history[steps]["num_tokens"]
    assert tokens == (steps + 1) * SAMPLES * (workload.prompt_tokens + workload.completion_tokens), "lengths differ"
    return {
        "step_s": statistics.median(end - start for start, end in pairwise(ends)),
        "generation_s": statistics.median(end - start for start, end in zip(ends, generated[1:], strict=False)),
        "memory_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
