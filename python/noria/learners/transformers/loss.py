"""The loss of one optimizer step, however its tokens are spread over passes and ranks. See docs/training.md."""

import torch
from torch import Tensor

from noria import _core
from noria.config.settings import Config
from noria.learners.transformers.head import Head
from noria.learners.transformers.passes import Targets

_MEANS = ("ratio", "kl", "entropy", "clip_ratio/low_mean", "clip_ratio/high_mean", "reference_kl")
_ENTROPY = 1 + _MEANS.index("entropy")


class Loss:
    def __init__(self, config: Config, batch: _core.Batch, device: torch.device) -> None:
        self._config, self._samples, self._tokens = config, batch.samples, batch.tokens
        self._sums = torch.zeros(1 + len(_MEANS), device=device)

    def backward(self, head: Head, hidden: Tensor, targets: Targets, reference: Tensor | None) -> Tensor:
        """Returns the gradient of `hidden`. `reference` has the starting model's logprobs, if beta is set."""
        weights, sequence_ratios = 1 / self._divisors(targets.sample_length), None
        if self._config.importance_sampling_level == "sequence":
            # A sample's tokens lie in several chunks, so this takes a pass of the head of its own.
            log_ratios = head.logprobs(hidden) - targets.sampler_logprob
            totals = torch.zeros_like(log_ratios).index_add_(0, targets.sample, log_ratios)
            counts = torch.zeros_like(log_ratios).index_add_(0, targets.sample, torch.ones_like(log_ratios))
            sequence_ratios = (totals[targets.sample] / counts[targets.sample]).exp()

        def derive(part: slice, logprob: Tensor, entropy: Tensor) -> Tensor:
            if self._config.objective == "sft":
                self._sums[0] -= (logprob * weights[part]).sum()
                self._sums[_ENTROPY] += entropy.sum()
                return -weights[part]
            log_ratio = logprob - targets.sampler_logprob[part]
            token_ratio = log_ratio.exp()
            ratio = token_ratio if sequence_ratios is None else sequence_ratios[part]
            loss, derivative, low, high = self._policy_term(logprob, ratio, targets.advantage[part])
            kl = torch.zeros_like(loss)
            if reference is not None:
                kl, d_kl = self._kl_term(reference[part] - logprob, token_ratio)
                loss, derivative = loss + self._config.beta * kl, derivative + self._config.beta * d_kl
            columns = loss * weights[part], token_ratio, log_ratio.expm1() - log_ratio, entropy, low, high, kl
            self._sums += torch.stack(columns).sum(1)
            return derivative * weights[part]

        return head.backward(hidden, derive)

    def sums(self) -> list[float]:
        """Over this rank's targets so far."""
        return list(self._sums.tolist())

    def metrics(self, sums: list[float], targets: float) -> dict[str, float]:
        """From all ranks' sums. With no targets there are no means."""
        if not targets:
            return {"loss": sums[0]}
        if self._config.objective == "sft":
            return {"loss": sums[0], "entropy": sums[_ENTROPY] / targets}
        record = {"loss": sums[0]} | {name: total / targets for name, total in zip(_MEANS, sums[1:], strict=True)}
        record["clip_ratio/region_mean"] = record["clip_ratio/low_mean"] + record["clip_ratio/high_mean"]
        if not self._config.beta:
            del record["reference_kl"]
        return record

    def _divisors(self, sample_lengths: Tensor) -> Tensor:
        if self._config.loss_type == "grpo":
            return self._samples * sample_lengths
        if self._config.loss_type == "dr_grpo":
            return torch.full_like(sample_lengths, self._samples * self._config.max_completion_length)
        return torch.full_like(sample_lengths, self._tokens)

    def _policy_term(self, logprob: Tensor, ratio: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each token's loss, its derivative by the logprob, and whether it is clipped below and above."""
        epsilon = self._config.epsilon
        epsilon_high = epsilon if self._config.epsilon_high is None else self._config.epsilon_high
        if self._config.loss_type == "cispo":
            derivative = -ratio.clamp_max(epsilon_high) * advantage
            high = (ratio > epsilon_high) & (advantage > 0)
            return derivative * logprob, derivative, torch.zeros_like(high), high
        low, high = (ratio < 1 - epsilon) & (advantage < 0), (ratio > 1 + epsilon_high) & (advantage > 0)
        loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon_high) * advantage)
        # An unclipped token's loss is its own derivative. That holds for a sequence's ratio too: each of its n tokens
        # moves it by 1/n, and it stands in n equal terms.
        return loss, loss.masked_fill(low | high, 0), low, high

    def _kl_term(self, gap: Tensor, token_ratio: Tensor) -> tuple[Tensor, Tensor]:
        """And its derivative by the logprob, where `gap` is the reference's logprob less that."""
        if self._config.use_bias_correction_kl:
            return (gap.expm1() - gap) * token_ratio, -gap * token_ratio
        return gap.expm1() - gap, -gap.expm1()
