"""The distribution that each target of a chunk was drawn from, and its derivative.

The logits have a row for each position. `rows` and `tokens` give each target's place among them.
"""

import torch
from torch import Tensor


class Softmax:
    """Over the whole vocabulary."""

    def __init__(self, logits: Tensor, scale: float, rows: Tensor, tokens: Tensor) -> None:
        scaled = logits if scale == 1 else logits.float() * scale
        self._table, self._places = scaled.log_softmax(-1, dtype=torch.float32), (rows, tokens)
        self.logprobs = self._table[self._places]

    def entropies(self) -> Tensor:
        """Call it once, before `backward`."""
        logprobs, self._table = self._table, self._table.exp()
        # A token that the model rules out gives 0 times infinity.
        return -logprobs.mul_(self._table).nansum(-1)[self._places[0]]

    def backward(self, weights: Tensor) -> Tensor:
        """The derivative of the weighted sum of the logprobs by the scaled logits."""
        totals = weights.new_zeros(len(self._table)).index_add_(0, self._places[0], weights)
        return self._table.mul_(-totals[:, None]).index_put_(self._places, weights, accumulate=True)


class CandidateSoftmax:
    """Over each target's own candidates, which come end to end, `counts` for each. It reads no other logit."""

    def __init__(
        self, logits: Tensor, scale: float, rows: Tensor, tokens: Tensor, counts: Tensor, candidates: Tensor
    ) -> None:
        self._shape, self._targets = logits.shape, len(tokens)
        owners = self._owners = torch.repeat_interleave(counts, output_size=len(candidates))
        self._places, self._is_sampled = (rows[owners], candidates), candidates == tokens[owners]
        scaled, sampled = logits[self._places].float() * scale, logits[rows, tokens].float() * scale
        largest = sampled.scatter_reduce(0, owners, scaled, "amax")
        shifted = scaled - largest[owners]
        log_sums = self._sum_by_target(shifted.exp()).log()
        self._of_candidates = shifted - log_sums[owners]
        self.logprobs = sampled - largest - log_sums

    def entropies(self) -> Tensor:
        return self._sum_by_target(torch.special.entr(self._of_candidates.exp()))

    def backward(self, weights: Tensor) -> Tensor:
        derivatives = (self._is_sampled.float() - self._of_candidates.exp()) * weights[self._owners]
        return weights.new_zeros(self._shape).index_put_(self._places, derivatives, accumulate=True)

    def _sum_by_target(self, values: Tensor) -> Tensor:
        return values.new_zeros(self._targets).index_add_(0, self._owners, values)
