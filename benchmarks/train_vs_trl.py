"""Samples per second of LoRA GRPO, end to end: `noria train` beside TRL's GRPOTrainer on the same cores.

Both get the same model, prompts and adapter shape. Every completion has full length and a non-zero advantage, and the
prompts share no prefix, so neither side can skip a sample. TRL runs in several settings and its fastest counts, by the
median step after a warm-up step. Noria's stages overlap, so its time is the mean of all its steps, cold ones included.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, GROUP_SIZE, RANK = 4, 8, 8
SAMPLES = GROUPS * GROUP_SIZE
# Noria has malloc keep freed memory, so TRL gets that too.
TRL_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_TOP_PAD_": str(64 << 20)}
# All in fp32 and without checkpointing. TRL defaults to bf16 and checkpointing, which are both slower on a CPU.
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "one batch": {"per_device_train_batch_size": SAMPLES},
    "batches of 8": {"per_device_train_batch_size": 8, "gradient_accumulation_steps": SAMPLES // 8},
    "batches of 4, static cache": {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": SAMPLES // 4,
        "cache_implementation": "static",
    },
}


def endless_model(folder: Path) -> Path:
    """The model with an end token that it never samples."""
    from noria.hub import model_folder

    source = model_folder(MODEL)
    token = "<jupyter_script>"
    token_id = json.loads((source / "vocab.json").read_text())[token]
    changes = {
        "config.json": {"eos_token_id": token_id},
        "generation_config.json": {"eos_token_id": token_id},
        "tokenizer_config.json": {"eos_token": token},
        "special_tokens_map.json": {"eos_token": token},
    }
    folder.mkdir()
    for file in source.iterdir():
        if file.name in changes:
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | changes[file.name]))
        else:
            (folder / file.name).symlink_to(file)
    return folder


def make_rows(model: Path, count: int, tokens: int) -> list[dict[str, str]]:
    """Prompts of words that are one token each."""
    vocabulary = json.loads((model / "vocab.json").read_text())
    words = [
        " " + w[1:] for w, i in vocabulary.items() if i < 5000 and w[0] == "Ġ" and w[1:].isalpha() and w[1:].isascii()
    ]
    rng = random.Random(0)
    return [{"prompt": first + "".join(rng.choices(words, k=tokens - 1))} for first in rng.sample(words, count)]


def distinct_rewards(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [float(i % GROUP_SIZE) for i in range(len(completion_ids))]


def time_noria(model: Path, arguments: argparse.Namespace, replicas: int) -> float:
    import noria

    steps, output = arguments.noria_steps, model.parent / f"noria-{replicas}"
    config = {
        "model": str(model),
        "output_dir": str(output),
        "replicas": replicas,
        "max_steps": steps,
        "per_device_train_batch_size": SAMPLES,
        "num_generations": GROUP_SIZE,
        "max_completion_length": arguments.completion_tokens,
        "lora_r": RANK,
    }
    with contextlib.redirect_stdout(None):
        noria.train(
            config, dataset=make_rows(model, steps * GROUPS, arguments.prompt_tokens), reward_funcs=distinct_rewards
        )
    records = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    trained = sum(record["batch/trained_tokens_per_step"] for record in records)
    assert trained == steps * SAMPLES * arguments.completion_tokens, "a sample was short or skipped"
    return statistics.fmean(record["perf/step_s"] for record in records)


def time_trl(model: Path, arguments: argparse.Namespace, settings: dict[str, Any]) -> float:
    import datasets
    import peft
    import transformers
    import trl

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    steps = arguments.trl_steps + 1
    config = trl.GRPOConfig(
        output_dir=str(model.parent / "trl"),
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        model_init_kwargs={"dtype": "float32", "attn_implementation": "sdpa"},
        max_steps=steps,
        num_generations=GROUP_SIZE,
        max_completion_length=arguments.completion_tokens,
        beta=0.0,
        save_strategy="no",
        report_to="none",
        logging_steps=1,
        disable_tqdm=True,
        **settings,
    )
    trainer = trl.GRPOTrainer(
        str(model),
        reward_funcs=distinct_rewards,
        args=config,
        train_dataset=datasets.Dataset.from_list(make_rows(model, steps * GROUPS, arguments.prompt_tokens)),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    )
    with contextlib.redirect_stdout(None):
        trainer.train()
    tokens = trainer.state.log_history[steps - 1]["num_tokens"]
    assert tokens == steps * SAMPLES * (arguments.prompt_tokens + arguments.completion_tokens), "lengths differ"
    return statistics.median(end - start for start, end in pairwise(ends))


def in_fresh_process(label: str, *call: Any) -> float:
    """Neither side inherits the other's allocator or thread settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        rate = SAMPLES / float(pool.submit(*call).result())
    print(f"{label:<36}{rate:6.2f} samples/s", flush=True)
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--completion-tokens", type=int, default=24)
    parser.add_argument("--noria-steps", type=int, default=8)
    parser.add_argument("--trl-steps", type=int, default=2)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("build/train-vs-trl.json"))
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        model = endless_model(Path(scratch) / "model")
        ours = in_fresh_process(
            f"Noria, {arguments.replicas} replicas", time_noria, model, arguments, arguments.replicas
        )
        os.environ.update(TRL_ALLOCATOR)
        theirs = {
            name: in_fresh_process(f"TRL, {name}", time_trl, model, arguments, settings)
            for name, settings in TRL_SETTINGS.items()
        }
    ratio = ours / max(theirs.values())
    print(f"Noria is {ratio:.2f} times as fast as TRL's best setting")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(
        json.dumps({"samples_per_s": {"noria": ours, "trl": theirs}, "ratio": ratio}, indent=2) + "\n"
    )


if __name__ == "__main__":
    main()
