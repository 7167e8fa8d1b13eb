"""The output head, a chunk of positions at a time, so that a pass's logits never exist whole."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from noria.learners.transformers.network import Network
from noria.learners.transformers.passes import Targets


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
        # Those whose hidden states the methods take. Samples that share a prefix share its positions.
        self.positions = positions.to(network.device)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def logprobs(self, hidden: Tensor) -> Tensor:
        logprobs = torch.empty(len(self._tokens), device=hidden.device)
        for positions, targets, places in self._chunks():
            logprobs[targets] = self._log_softmax(self._network.logits(hidden[positions]))[places]
        return logprobs

    def backward(self, hidden: Tensor, derive: Callable[[slice, Tensor, Tensor], Tensor]) -> Tensor:
        """Adds to the gradients of the head's own weights, and returns that of `hidden`.

        `derive` gets some targets with their logprobs and entropies, and returns the loss's derivative by each logprob.
        """
        d_hidden = torch.empty_like(hidden)
        for positions, targets, places in self._chunks():
            chunk = hidden[positions].detach().requires_grad_()
            logits = self._network.logits(chunk)
            with torch.no_grad():
                table = self._log_softmax(logits)
                logprobs, probabilities = table[places], table.exp()
                # A token that the model rules out gives 0 times infinity.
                entropies = -table.mul_(probabilities).nansum(-1)
                del table
                d_scaled = derive(targets, logprobs, entropies[places[0]]) * self._scale
                totals = torch.zeros_like(entropies).index_add_(0, places[0], d_scaled)
                d_logits = probabilities.mul_(-totals[:, None]).index_put_(places, d_scaled, accumulate=True)
            logits.backward(d_logits.to(logits.dtype))
            d_hidden[positions] = chunk.grad
        return d_hidden

    def _chunks(self) -> Iterator[tuple[slice, slice, tuple[Tensor, Tensor]]]:
        """Each one's positions, its targets, and their places in its table of logits."""
        for i in range(len(self._cuts) - 1):
            positions, targets = slice(*self._cuts[i : i + 2]), slice(*self._target_cuts[i : i + 2])
            yield positions, targets, (self._rows[targets] - positions.start, self._tokens[targets])

    def _log_softmax(self, logits: Tensor) -> Tensor:
        scaled = logits if self._scale == 1 else logits.float() * self._scale
        return scaled.log_softmax(-1, dtype=torch.float32)
