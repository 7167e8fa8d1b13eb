"""A trainer and a replica in this process, as the checks and the benchmarks use them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noria import _core, engine
from noria.check.device import Device
from noria.fleet.calls import Endpoint

BASE, ADAPTER = "base", "adapter"
# A prompt and its samples, each as tokens, their logprobs when sampled, and an advantage.
Group = tuple[list[int], list[tuple[list[int], list[float], float]]]


def make_trainer(
    folder: Path, adapter: Path | None, device: Device, *, learning_rate: float = 1e-6, token_budget: int | None = None
) -> _core.Trainer:
    """Trains the adapter, or every weight if there is none."""
    options = _core.TrainerOptions()
    device.configure(options.model)
    options.model_name, options.token_budget, options.optimizer.learning_rate = BASE, token_budget, learning_rate
    # Unclipped, because a rounding error that moves a token across the clip changes its whole gradient.
    options.loss.epsilon, options.loss.epsilon_high = 1.0, 1e9
    return _core.Trainer(engine.NativeLearner(folder, options, adapter), folder)


@dataclass(frozen=True)
class Completion:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]


class Client(Endpoint):
    def load_adapter(self, folder: Path) -> None:
        self.post("/v1/load_lora_adapter", lora_name=ADAPTER, lora_path=str(folder.resolve())).expect_success()

    def generate(self, prompts: list[list[int]], tokens: int, n: int = 1, **fields: Any) -> list[dict[str, Any]]:
        """One request, whose completions all have this many tokens. The temperature is 1 unless a field says so."""
        reply = self.post("/v1/completions", prompt=prompts, max_tokens=tokens, n=n, ignore_eos=True, **fields).json()
        made, wanted = reply["usage"]["completion_tokens"], len(prompts) * n * tokens
        if made != wanted:
            raise _core.Error(f"the replica generated {made} tokens where {wanted} were asked for")
        return list(reply["choices"])

    def sample(self, prompts: list[list[int]], tokens: int, n: int = 1, **fields: Any) -> list[Completion]:
        choices = self.generate(prompts, tokens, n, logprobs=0, return_token_ids=True, seed=0, **fields)
        return [Completion(c["prompt_token_ids"], c["token_ids"], c["logprobs"]["token_logprobs"]) for c in choices]


@contextlib.contextmanager
def serving(folder: Path, device: Device, **settings: object) -> Iterator[Client]:
    """A replica on a free loopback port. The settings are those of ServeOptions."""
    options = _core.ServeOptions()
    device.configure(options.model)
    for name, value in {"served_model_name": BASE, "port": 0, "kv_cache_gib": 1 / 16, **settings}.items():
        setattr(options, name, value)
    with contextlib.closing(engine.Replica(folder, options, engine.TextCodec())) as replica:
        yield Client(replica.url, timeout_s=600)
