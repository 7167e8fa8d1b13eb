"""The tensors that a learner trains, as far as this rank holds them."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from noria.learners.transformers.ranks import Ranks
from noria.learners.transformers.sharding import is_sharded, local

_ROW = 256


@dataclass(eq=False)
class Trained:
    name: str
    live: nn.Parameter
    # What the optimizer updates, in fp32.
    master: Tensor
    # Replicas get the master in this type, so the forward pass reads it rounded to that too.
    published_as: torch.dtype
    # In fp32, whatever the type of `live`.
    gradient: Tensor = field(init=False)


class Trainables:
    def __init__(self, tensors: list[Trained], ranks: Ranks, keep_start: bool) -> None:
        self.tensors, self._ranks = tensors, ranks
        self._sharded = self._give_gradients([each for each in tensors if is_sharded(each.live)])
        self._whole = self._give_gradients([each for each in tensors if not is_sharded(each.live)])
        for each in tensors:
            each.live.register_post_accumulate_grad_hook(functools.partial(_collect, each.gradient))
        self.refresh()
        self._start = [local(each.live).clone() for each in tensors] if keep_start else []

    def refresh(self) -> None:
        """Brings the masters into the forward pass."""
        for each in self.tensors:
            local(each.live).copy_(each.master.to(each.published_as))

    def is_fresh(self) -> bool:
        """Whether the forward pass still has what `refresh` gave it, on every rank."""
        rounded = ((local(each.live), each.master.to(each.published_as)) for each in self.tensors)
        return bool(self._ranks.from_each([all(live.equal(x.to(live.dtype)) for live, x in rounded)]).all())

    @contextlib.contextmanager
    def as_at_start(self) -> Iterator[None]:
        """Inside, the forward pass is that of the model before its first update."""
        for each, start in zip(self.tensors, self._start, strict=True):
            local(each.live).copy_(start)
        try:
            yield
        finally:
            self.refresh()

    def zero_gradients(self) -> None:
        self._sharded.zero_()
        self._whole.zero_()

    def sum_gradients(self) -> None:
        """Over the ranks, where FSDP has not done so."""
        if self._whole.numel():
            self._ranks.sum(self._whole)

    def scale_gradients(self, factor: float) -> None:
        self._sharded.mul_(factor)
        self._whole.mul_(factor)

    def gradient_norm(self) -> float:
        """The same number on every rank."""
        # Row by row first: one fp32 sum over millions of squares loses the small ones.
        own = [float(rows.norm(dim=-1).double().square().sum()) for rows in (self._sharded, self._whole)]
        squares = self._ranks.from_each(own)
        return float((squares[:, 0].sum() + squares[0, 1]).sqrt())

    def largest_weight(self) -> float:
        """On any rank."""
        own = [each.master.norm(torch.inf) for each in self.tensors if each.master.numel()]
        return float(self._ranks.from_each([float(torch.stack(own).max()) if own else 0]).max())

    def _give_gradients(self, tensors: list[Trained]) -> Tensor:
        """They lie in one table, each from the start of a row."""
        rows = [-(-each.master.numel() // _ROW) for each in tensors]
        table = self.tensors[0].master.new_zeros((sum(rows), _ROW))
        for each, part in zip(tensors, table.split(rows) if rows else (), strict=True):
            each.gradient = part.view(-1)[: each.master.numel()].view_as(each.master)
        return table


def _collect(gradient: Tensor, live: nn.Parameter) -> None:
    gradient.add_(local(live.grad))
    live.grad = None
