"""TRL's GRPOTrainer on the engine's workloads."""

import contextlib
import functools
import itertools
import resource
import time
from pathlib import Path
from typing import Any

from workloads import GROUP_SIZE, RANK, Workload, distinct_rewards, make_rows

# Noria keeps the memory that it frees, so TRL gets that too.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_TOP_PAD_": str(64 << 20)}

# A setting is a micro-batch's samples and any of these, such as "16,static". Without them it is fp32 with SDPA.
OPTIONS: dict[str, dict[str, Any]] = {
    "static": {"cache_implementation": "static"},
    "bf16": {"bf16": True, "dtype": "bfloat16"},
    # Without autocast.
    "bf16 weights": {"dtype": "bfloat16"},
    "compiled": {"torch_compile": True},
    "continuous": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"max_memory_percent": 0.1, "max_batch_tokens": 512},
    },
    "eager experts": {"experts_implementation": "eager"},
    "grouped experts": {"experts_implementation": "grouped_mm"},
    "batched experts": {"experts_implementation": "batched_mm"},
}


def lora_config() -> Any:
    import peft

    return peft.LoraConfig(r=RANK, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")


def warm_the_heap() -> None:
    """A first step would otherwise pay for touching new pages. Every real workload needs more than this."""
    import torch

    torch.ones(2 << 30, dtype=torch.uint8)


def speed_arguments(setting: str, samples: int) -> dict[str, Any]:
    size, *options = setting.split(",")
    chosen = {"bf16": False, "dtype": "float32"} | {k: v for option in options for k, v in OPTIONS[option].items()}
    of_model = {key: chosen.pop(key) for key in ("dtype", "experts_implementation") if key in chosen}
    return chosen | {
        "per_device_train_batch_size": int(size),
        "gradient_accumulation_steps": samples // int(size),
        "model_init_kwargs": of_model | {"attn_implementation": "sdpa"},
    }


def _end_at_lengths(model: Any, workload: Workload) -> None:
    """For both ways in which TRL generates."""
    import torch
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    last = workload.prompt_tokens + torch.tensor(workload.lengths * workload.groups) - 1

    def force_end(tokens: Any, scores: Any) -> Any:
        scores[last == tokens.shape[1], model.config.eos_token_id] = 1e4
        return scores

    lengths, add_request = itertools.cycle(workload.lengths), ContinuousBatchingManager.add_request
    model.generate = functools.partial(model.generate, logits_processor=[force_end])
    ContinuousBatchingManager.add_request = lambda self, **request: add_request(
        self, **request | {"max_new_tokens": next(lengths)}
    )


def time_trl(model: Path, workload: Workload, setting: str, steps: int) -> dict[str, Any]:
    """The fastest of that many steps. Compiling gets one more."""
    import datasets
    import transformers
    import trl

    steps += "compiled" in setting
    starts, generated, ends, tokens = [], [], [], []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            starts.append(time.perf_counter())

        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    def rewards(completion_ids: list[list[int]], **_: object) -> list[float]:
        generated.append(time.perf_counter())
        tokens.extend(map(len, completion_ids))
        return distinct_rewards(completion_ids)

    config = trl.GRPOConfig(
        output_dir=str(model.parent / "trl"),
        use_cpu=True,
        activation_checkpointing=False,
        max_steps=steps,
        num_generations=GROUP_SIZE,
        max_completion_length=workload.completion_tokens,
        beta=0.0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **speed_arguments(setting, workload.samples),
    )
    rows = datasets.Dataset.from_list(make_rows(model, steps * workload.groups, workload.prompt_tokens))
    trainer = trl.GRPOTrainer(
        str(model), rewards, args=config, train_dataset=rows, peft_config=lora_config(), callbacks=[Clock()]
    )
    if workload.is_uneven:
        _end_at_lengths(trainer.model, workload)
    warm_the_heap()
    with contextlib.redirect_stdout(None):
        trainer.train()
    assert not trainer.model.is_activation_checkpointing
    workload.check_tokens(sum(tokens), steps)
    prompt_tokens = trainer.state.num_input_tokens_seen - sum(tokens)
    assert prompt_tokens == steps * workload.samples * workload.prompt_tokens, "the prompts have other lengths"
    step_s, generation_s = min((e - s, g - s) for s, g, e in zip(starts, generated, ends, strict=True))
    return {
        "step_s": step_s,
        "generation_s": generation_s,
        "memory_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "adapter_weights": trainer.model.num_parameters(only_trainable=True),
    }
