"""The input of one forward and backward pass: a prefix tree, or plain sequences side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from noria import _core
from noria.learners.transformers.tree_attention import Tree


@dataclass(frozen=True)
class Targets:
    """A value for each sampled token, in the order of the positions that predict them."""

    # Among the tokens of the pass, read row by row.
    position: Tensor
    token: Tensor
    sampler_logprob: Tensor
    advantage: Tensor
    # Which sample of the pass it belongs to, and how many targets that has.
    sample: Tensor
    sample_length: Tensor
    # How many tokens it was drawn from, or 0 for the whole vocabulary, and those tokens of all targets end to end.
    candidate_count: Tensor
    candidates: Tensor

    def __len__(self) -> int:
        return len(self.token)

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(getattr(self, column.name).to(device) for column in fields(self)))


@dataclass(frozen=True)
class Pass:
    """On the host."""

    # One row for a tree. Otherwise a row for each sequence, padded on the right, where no earlier token sees it.
    tokens: Tensor
    tree: Tree | None
    targets: Targets
    samples: int
    # Without the padding.
    token_count: int


def tree_pass(batch: _core.MicroBatch) -> Pass:
    tokens = torch.tensor([batch.tokens])
    return Pass(tokens, Tree.of(batch.spans), _targets([batch], 0), batch.samples, tokens.numel())


def padded_passes(singles: Sequence[_core.MicroBatch], token_budget: int) -> Iterator[Pass]:
    """From micro-batches of one sample each. Those of like length go together, and padding counts as tokens."""
    rest = sorted(((single.tokens, single) for single in singles), key=lambda pair: -len(pair[0]))
    while rest:
        width = len(rest[0][0])
        # No row is more than half padding.
        rows = [pair for pair in rest[: max(1, token_budget // width)] if 2 * len(pair[0]) >= width]
        del rest[: len(rows)]
        tokens = torch.tensor([row + [0] * (width - len(row)) for row, _ in rows])
        targets = _targets([single for _, single in rows], width)
        yield Pass(tokens, None, targets, sum(single.samples for _, single in rows), sum(len(row) for row, _ in rows))


def idle_pass() -> Pass:
    """Adds nothing to any gradient. A rank that has run out of samples must still go through the layers."""
    indices, values = torch.zeros(0, dtype=torch.long), torch.zeros(0)
    targets = Targets(indices, indices, values, values, indices, indices, indices, indices)
    return Pass(torch.zeros((1, 2), dtype=torch.long), None, targets, 0, 0)


def _targets(rows: Sequence[_core.MicroBatch], width: int) -> Targets:
    def column(name: str, dtype: type, step: int = 0) -> Tensor:
        parts: list[NDArray[Any]] = [np.array(getattr(row, name), dtype) + i * step for i, row in enumerate(rows)]
        return torch.from_numpy(np.concatenate(parts))

    return Targets(
        column("target_positions", np.int64, width),
        column("target_tokens", np.int64),
        column("sampler_logprobs", np.float32),
        column("advantages", np.float32),
        column("target_samples", np.int64, 1),
        column("sample_lengths", np.int64),
        column("candidate_counts", np.int64),
        column("candidates", np.int64),
    )
