"""transformers and PEFT, as the judge of logprobs and gradients."""

from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from noria.check.device import Device
from noria.check.figure import Figure, Figures, share
from noria.check.roles import Completion, Group

# Rounding in fp32 stays under a tenth of this, and a product in TF32 or bf16 goes past it.
_FP32_LIMIT = 1e-4
# In bf16 the limit is a multiple of the error that transformers itself makes in bf16.
BF16_MARGIN = 1.5
_STANDARD_ERRORS = 5


def load(folder: Path, adapter: Path | None, device: Device, dtype: Any, attention: str = "eager") -> Any:
    """The adapter gets the same dtype."""
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation=attention, device_map=device.name, local_files_only=True
    )
    if adapter is None:
        return model
    return peft.PeftModel.from_pretrained(
        model, adapter, is_trainable=True, autocast_adapter_dtype=False, torch_device=device.name
    )


def trained_parameters(model: Any) -> dict[str, Any]:
    """By the names that Noria's trainer uses."""
    return {name.replace(".default", ""): weight for name, weight in model.named_parameters() if weight.requires_grad}


def relative_error(actual: dict[str, Any], exact: dict[str, Any]) -> float:
    """Over all of `exact`'s tensors as one vector."""
    pairs = [(torch.as_tensor(actual[name]).double(), torch.as_tensor(exact[name]).double()) for name in exact]
    error = sum(float((ours - theirs).square().sum()) for ours, theirs in pairs)
    return float(share(error, sum(float(theirs.square().sum()) for _, theirs in pairs)) ** 0.5)


class Reference:
    """A model in fp32. For a device that computes in bf16, a second one in bf16 shows how much error to allow."""

    def __init__(self, folder: Path, adapter: Path | None, device: Device) -> None:
        self._exact = load(folder, adapter, device, torch.float32)
        self._rounded = load(folder, adapter, device, torch.bfloat16) if device.bf16 else None

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def logprobs(self, prompt: list[int], tokens: list[int]) -> list[float]:
        return list(_logprobs(self._exact, prompt, tokens).tolist())

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def logprob_limit(self, completions: list[Completion]) -> float:
        """For the root mean square of the errors in these tokens' logprobs."""
        if self._rounded is None:
            return _FP32_LIMIT
        errors = [
            _logprobs(self._rounded, c.prompt, c.tokens) - _logprobs(self._exact, c.prompt, c.tokens)
            for c in completions
        ]
        return BF16_MARGIN * _rms(errors)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def judge_samples(self, completions: list[Completion]) -> Figures:
        """Whether the logprobs are right, and the tokens as likely as ones drawn at temperature 1."""
        errors, excess, variance = [], 0.0, 0.0
        for completion in completions:
            table = _distributions(self._exact, completion.prompt, completion.tokens)
            exact = table[range(len(table)), completion.tokens]
            errors.append(exact.new_tensor(completion.logprobs) - exact)
            expected = (table.exp() * table).sum(1)
            excess += float((exact - expected).sum())
            variance += float((table.exp() * (table - expected[:, None]).square()).sum())
        return {
            "logprob_error": Figure(_rms(errors), self.logprob_limit(completions)),
            "sampling_bias": Figure(share(abs(excess), variance**0.5), _STANDARD_ERRORS),
        }

    def judge_gradients(self, groups: list[Group], gradients: dict[str, Any]) -> list[Figure]:
        """The error of the whole gradient, and then of each tensor's, where a small tensor's mistake shows."""
        exact = _gradients(self._exact, groups)
        rounded = None if self._rounded is None else _gradients(self._rounded, groups)

        def judge(part: dict[str, Any], margin: float) -> Figure:
            limit = _FP32_LIMIT if rounded is None else margin * relative_error(rounded, part)
            return Figure(relative_error(gradients, part), limit)

        # A single tensor's error varies more.
        return [judge(exact, BF16_MARGIN), *(judge({name: exact[name]}, 2 * BF16_MARGIN) for name in exact)]


def _distributions(model: Any, prompt: list[int], tokens: list[int]) -> Any:
    inputs = torch.tensor([prompt + tokens[:-1]], device=model.device)
    return model(inputs, logits_to_keep=len(tokens), use_cache=False).logits[0].float().log_softmax(1)


def _logprobs(model: Any, prompt: list[int], tokens: list[int]) -> Any:
    return _distributions(model, prompt, tokens)[range(len(tokens)), tokens]


def _gradients(model: Any, groups: list[Group]) -> dict[str, Any]:
    """Each sample goes through the model alone, and the loss is one mean over all tokens."""
    model.zero_grad()
    losses = []
    for prompt, samples in groups:
        for tokens, old, advantage in samples:
            logprobs = _logprobs(model, prompt, tokens)
            losses.append(-advantage * (logprobs - logprobs.new_tensor(old)).exp())
    torch.cat(losses).mean().backward()
    return {name: weight.grad.float().cpu() for name, weight in trained_parameters(model).items()}


def _rms(parts: list[Any]) -> float:
    return float(torch.cat(parts).square().mean().sqrt())
