"""TRL's AsyncGRPOTrainer on the engine's workloads, its whole loop, with a server that generates for it.

As for Noria, the clock runs from an empty pipeline to an empty one: no sample is generated before it starts, and none
is generated that would be trained after it stops. The loop starts with the pacing that it would have learned.
"""

import contextlib
import dataclasses
import itertools
import time
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import transformers
import trl
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop
from trl_on_cpu import stand_in_for_the_gpu
from trl_peer import lora_config, warm_the_heap
from workloads import GROUP_SIZE, STALENESS, Workload, distinct_rewards, make_rows

FILLER = -1


class Finished(Exception):
    pass


class FiniteLoop(AsyncRolloutLoop):
    def __init__(self, groups: int, tokens_per_rollout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        # Until it knows this, it generates one group at a time.
        self._tokens_per_rollout, self._groups_left = tokens_per_rollout, groups

    def _fits_token_allowance(self) -> bool:
        """A group starts each time that this is true."""
        starts = self._groups_left > 0 and super()._fits_token_allowance()
        self._groups_left -= starts
        return starts


class FiniteQueue:
    """After the last sample it gives fillers of a whole row each, because the trainer reads ahead of what it trains."""

    def __init__(self, queue: Any, samples: int, row_tokens: int) -> None:
        self._queue, self._left, self._row_tokens, self._filler_ids = queue, samples, row_tokens, itertools.count()
        self.qsize, self.start = queue.qsize, 0.0

    def get(self, timeout: float) -> Any:
        self.start = self.start or time.perf_counter()
        if self._left:
            self._last = self._queue.get(timeout=timeout)
            self._left -= 1
            return self._last
        by_token = ("completion_mask", "old_log_probs", "sampling_mask_counts", "sampler_ids", "sampler_log_probs")
        arrays = {name: getattr(self._last, name)[-1:].repeat(self._row_tokens, 0) for name in by_token}
        tokens = np.full(self._row_tokens, next(self._filler_ids))
        return dataclasses.replace(self._last, input_ids=tokens, group_id=FILLER, model_version=2**30, **arrays)


def time_trl_async(
    model: Path, workload: Workload, url: str, row_groups: int, steps: int, bf16: bool
) -> dict[str, Any]:
    """A micro-batch has room for `row_groups` groups. A sample that is dropped as stale does not count."""
    stand_in_for_the_gpu()
    row_tokens = row_groups * (workload.prompt_tokens + sum(workload.lengths))
    sample_tokens = workload.prompt_tokens + sum(workload.lengths) / GROUP_SIZE
    trained, busy = [], []

    class Trainer(trl.AsyncGRPOTrainer):
        loop_cls = FiniteLoop
        _rollout_loop_kwargs = {"groups": steps * workload.groups, "tokens_per_rollout": sample_tokens}  # noqa: RUF012

        def get_train_dataloader(self) -> Any:
            loader, ahead = super().get_train_dataloader(), int(STALENESS * workload.samples * sample_tokens)
            self._rollout_dataset.lookahead_tokens = self.rollout_worker.token_allowance.value = ahead
            return loader

        def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any) -> Any:
            start = time.perf_counter()
            if FILLER in inputs["global_group_ids"]:
                raise Finished(start)
            loss = super().training_step(model, inputs, num_items_in_batch)
            trained.append(int(inputs["global_n_tokens"][0]))
            busy.append(time.perf_counter() - start)
            return loss

    config = trl.AsyncGRPOConfig(
        output_dir=str(model.parent / "trl-async"),
        vllm_server_base_url=url,
        use_cpu=True,
        bf16=bf16,
        dtype="bfloat16" if bf16 else "float32",
        activation_checkpointing=False,
        score_centering=False,
        # The first filler ends the run.
        max_steps=2**20,
        token_budget=row_tokens,
        gradient_accumulation_steps=workload.groups // row_groups,
        num_generations=GROUP_SIZE,
        max_completion_length=workload.completion_tokens,
        max_staleness=STALENESS,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = make_rows(model, steps * workload.groups, workload.prompt_tokens)
    chats = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    trainer = Trainer(str(model), distinct_rewards, config, chats, tokenizer, peft_config=lora_config())
    trainer.rollout_queue = queue = FiniteQueue(trainer.rollout_queue, steps * workload.samples, row_tokens)
    warm_the_heap()
    try:
        with contextlib.redirect_stdout(None):
            trainer.train()
    except Finished as finished:
        seconds = finished.args[0] - queue.start
    assert not trainer.model.is_activation_checkpointing
    logs = [
        *trainer.state.log_history,
        {key: sum(v) for key, v in trainer._metrics["train"].items() if "stale_" in key},
    ]
    dropped = sum(log.get("sample/dropped_stale_count", 0) for log in logs)
    if not dropped:
        workload.check_tokens(sum(trained), steps)
    steps_trained = sum(trained) / (workload.groups * sum(workload.lengths))
    return {
        "step_s": seconds / steps_trained,
        "fwd_bwd_s": sum(busy) / steps_trained,
        "dropped_samples": dropped,
        "adapter_weights": trainer.model.num_parameters(only_trainable=True),
    }
