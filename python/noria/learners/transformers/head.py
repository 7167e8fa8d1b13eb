"""The output head, a chunk of positions at a time, so that a pass's logits never exist whole."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from noria.learners.transformers.network import Network
from noria.learners.transformers.passes import Targets
from noria.learners.transformers.softmax import CandidateSoftmax, Softmax


def chunk_positions(network: Network) -> int:
    logits = 1 << (24 if network.device.type == "cpu" else 28)
    return max(128, min(4096, logits // int(network.config.vocab_size)))


class Head:
    """Of one pass's targets, at the sampling temperature."""

    def __init__(self, network: Network, targets: Targets, temperature: float) -> None:
        self._network, self._scale = network, 1 / temperature
        positions, rows = targets.position.unique_consecutive(return_inverse=True)
        count = -(-len(positions) // chunk_positions(network))
        self._cuts = [i * len(positions) // max(count, 1) for i in range(count + 1)]
        self._target_cuts = torch.searchsorted(rows, torch.tensor(self._cuts)).tolist()
        self._rows, self._tokens = rows.to(network.device), targets.token.to(network.device)
        self._candidates, self._candidate_counts = targets.candidates, targets.candidate_count
        # Those whose hidden states the methods take. Samples that share a prefix share its positions.
        self.positions = positions.to(network.device)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def logprobs(self, hidden: Tensor) -> Tensor:
        logprobs = torch.empty(len(self._tokens), device=hidden.device)
        for positions, targets in self._chunks():
            logprobs[targets] = self._softmax(self._network.logits(hidden[positions]), positions, targets).logprobs
        return logprobs

    def backward(self, hidden: Tensor, derive: Callable[[slice, Tensor, Tensor], Tensor]) -> Tensor:
        """Adds to the gradients of the head's own weights, and returns that of `hidden`.

        `derive` gets some targets with their logprobs and entropies, and returns the loss's derivative by each logprob.
        """
        d_hidden = torch.empty_like(hidden)
        for positions, targets in self._chunks():
            chunk = hidden[positions].detach().requires_grad_()
            logits = self._network.logits(chunk)
            with torch.no_grad():
                softmax = self._softmax(logits, positions, targets)
                d_logits = softmax.backward(derive(targets, softmax.logprobs, softmax.entropies()) * self._scale)
            logits.backward(d_logits.to(logits.dtype))
            d_hidden[positions] = chunk.grad
        return d_hidden

    def _chunks(self) -> Iterator[tuple[slice, slice]]:
        """Each one's positions and targets."""
        for i in range(len(self._cuts) - 1):
            yield slice(*self._cuts[i : i + 2]), slice(*self._target_cuts[i : i + 2])

    def _softmax(self, logits: Tensor, positions: slice, targets: slice) -> Softmax | CandidateSoftmax:
        rows, tokens = self._rows[targets] - positions.start, self._tokens[targets]
        if not len(self._candidates):
            return Softmax(logits, self._scale, rows, tokens)
        counts = self._candidate_counts[targets]
        first = int(self._candidate_counts[: targets.start].sum())
        candidates = self._candidates[first : first + int(counts.sum())].to(logits.device)
        return CandidateSoftmax(logits, self._scale, rows, tokens, counts.to(logits.device), candidates)
