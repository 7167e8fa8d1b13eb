"""TRL's two trainers on a task of the learning benchmark. Each leaves adapters to be evaluated afterwards."""

import contextlib
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl
from learn_results import Case
from learn_tasks import TASKS, read_rows
from trl_on_cpu import stand_in_for_the_gpu
from trl_peer import lora_config, speed_arguments, warm_the_heap
from workloads import GROUP_SIZE, HAS_BF16, STALENESS

# Noria's default.
WARMUP_STEPS = 5
MICRO_BATCH, ROW_TOKENS = 16, 1024


@dataclass(frozen=True)
class CountingReward:
    """It counts tokens in a file, because the async trainer scores in another process."""

    task: str
    file: Path
    __name__ = "reward"

    def __call__(self, completion_ids: list[list[int]], **columns: Any) -> list[float]:
        with self.file.open("a") as counts:
            print(sum(map(len, completion_ids)), file=counts)
        return TASKS[self.task].reward(**columns)

    def tokens(self) -> int:
        return sum(map(int, self.file.read_text().split()))


class Keeper(transformers.TrainerCallback):
    """Saves adapters, off the clock, and ends the run at the cap."""

    def __init__(self, case: Case, folder: Path, reward: CountingReward) -> None:
        self._scale, self._folder, self._reward = case.scale, folder, reward
        self.points: list[dict[str, float]] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.monotonic()

    def on_step_end(self, _: Any, state: Any, control: Any, model: Any, **__: Any) -> None:
        step, seconds = state.global_step, time.monotonic() - self._start
        control.should_training_stop |= seconds >= self._scale.cap_s
        if step % self._scale.eval_steps == 0 or step == self._scale.steps or control.should_training_stop:
            self.points.append({"step": step, "seconds": seconds, "tokens": self._reward.tokens()})
            model.save_pretrained(self._folder / f"step-{step}")
            self._start = time.monotonic() - seconds


def _step_tokens(case: Case, rows: list[dict[str, Any]]) -> float:
    """What a step of that many samples would pack if its answers, at half the longest length, shared nothing."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.scale.model)
    prompts = tokenizer.apply_chat_template([row["prompt"] for row in rows], add_generation_prompt=True)["input_ids"]
    shared = next(place for place, tokens in enumerate(zip(*prompts, strict=False)) if len(set(tokens)) > 1)
    own = sum(map(len, prompts)) / len(prompts) - shared
    return case.scale.samples * (own / GROUP_SIZE + TASKS[case.task].max_completion_length / 2)


def train(case: Case, folder: Path, url: str | None) -> list[dict[str, float]]:
    """With a server's `url` it is the async trainer."""
    rows, reward = read_rows(folder / "train.jsonl"), CountingReward(case.task, folder / "tokens")
    keeper = Keeper(case, folder, reward)
    common = {
        "output_dir": str(folder / "run"),
        "use_cpu": True,
        "seed": case.seed,
        "max_steps": case.scale.steps,
        "learning_rate": case.rate,
        "lr_scheduler_type": "constant",
        "warmup_steps": min(WARMUP_STEPS, case.scale.steps // 8),
        "num_generations": GROUP_SIZE,
        "max_completion_length": TASKS[case.task].max_completion_length,
        "activation_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if url:
        stand_in_for_the_gpu()
        micro_batches = -int(-(tokens := _step_tokens(case, rows)) // ROW_TOKENS)
        kind, config = (
            trl.AsyncGRPOTrainer,
            trl.AsyncGRPOConfig(
                **common,
                vllm_server_base_url=url,
                bf16=HAS_BF16,
                dtype="bfloat16" if HAS_BF16 else "float32",
                max_staleness=STALENESS,
                token_budget=max(256, int(tokens / micro_batches)),
                gradient_accumulation_steps=micro_batches,
            ),
        )
    else:
        setting = f"{min(MICRO_BATCH, case.scale.samples)},static" + ",bf16" * HAS_BF16
        kind, config = trl.GRPOTrainer, trl.GRPOConfig(**common, **speed_arguments(setting, case.scale.samples))
    transformers.set_seed(case.seed)
    dataset = datasets.Dataset.from_list(rows).shuffle(seed=case.seed)
    trainer = kind(
        case.scale.model, reward, args=config, train_dataset=dataset, peft_config=lora_config(), callbacks=[keeper]
    )
    warm_the_heap()
    with contextlib.redirect_stdout(None):
        try:
            trainer.train()
        except RuntimeError as error:
            # The async trainer gives up once no group has a signal, as after too high a rate.
            if "were all dropped" not in f"{error} {error.__cause__}":
                raise
            print(f"it ended early: {error}", file=sys.stderr)
    return keeper.points
