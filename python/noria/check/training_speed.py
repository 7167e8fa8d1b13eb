"""The time of whole LoRA steps, and the work that they are credited with."""

import math
import random
import statistics
from dataclasses import dataclass
from typing import Any

from noria import _core
from noria.check.device import Device
from noria.check.random_model import RandomModel
from noria.check.roles import Group, make_trainer
from noria.check.shapes import Work

GROUP_SIZE = 8


@dataclass(frozen=True)
class Batch:
    """A step in which each micro-batch is one prompt and its 8 completions."""

    micro_batches: int
    micro_batch_tokens: int
    prompt_tokens: int

    @property
    def completion_tokens(self) -> int:
        """A completion's last token is never an input."""
        return (self.micro_batch_tokens - self.prompt_tokens) // GROUP_SIZE + 1

    def groups(self, model: RandomModel) -> list[Group]:
        rng, length = random.Random(0), self.completion_tokens
        old = [-math.log(model.shape.vocab)] * length
        return [
            (prompt, [(tokens, old, rng.uniform(0.5, 1.5)) for tokens in model.distinct_runs(rng, GROUP_SIZE, length)])
            for prompt in model.distinct_runs(rng, self.micro_batches, self.prompt_tokens)
        ]

    def work_as_trees(self) -> Work:
        """As Noria computes it: each prompt once, and after the last attention only what predicts a sampled token."""
        prompt, continued = self.prompt_tokens, self.completion_tokens - 1
        tokens, predicting = prompt + GROUP_SIZE * continued, 1 + GROUP_SIZE * continued
        attended = _triangle(prompt) + GROUP_SIZE * (_triangle(prompt + continued) - _triangle(prompt))
        return Work(*(self.micro_batches * count for count in (tokens, predicting, predicting, attended)))

    def work_as_sequences(self) -> Work:
        """As transformers computes it: every sample with its own copy of the prompt."""
        tokens = self.prompt_tokens + self.completion_tokens - 1
        counts = tokens, tokens, self.completion_tokens, _triangle(tokens)
        return Work(*(self.micro_batches * GROUP_SIZE * count for count in counts))


class Training:
    """Noria's trainer on the model's adapter, with the same batch for every step."""

    def __init__(self, model: RandomModel, device: Device, batch: Batch) -> None:
        self._trainer = make_trainer(model.folder, model.adapter, device, token_budget=batch.micro_batch_tokens)
        self._device, self._groups, self._tokens = device, batch.groups(model), batch.work_as_trees().tokens

    def gradients(self) -> dict[str, Any]:
        """Before an update clips them."""
        self._trainer.compute_gradients(_core.Batch(self._groups))
        return dict(self._trainer.gradients())

    def step(self) -> dict[str, float]:
        metrics = self._trainer.compute_gradients(_core.Batch(self._groups)) | self._trainer.update()
        if (computed := metrics["batch/forwarded_tokens_per_step"]) != self._tokens:
            raise _core.Error(f"the trainer computed {computed:.0f} tokens, and the MFU would count {self._tokens}")
        return metrics

    def step_seconds(self, steps: int) -> float:
        """The median. Take one step first, to warm up."""
        return statistics.median(self._device.seconds(self.step) for _ in range(steps))


def _triangle(tokens: int) -> int:
    return tokens * (tokens + 1) // 2
