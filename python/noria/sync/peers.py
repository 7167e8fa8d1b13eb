"""The processes that hold one model between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from noria._core import BadInput, Corrupt, Error, NotFound, Retryable

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

T = TypeVar("T")
_KINDS = {kind.__name__: kind for kind in (BadInput, Corrupt, NotFound, Retryable)}


class Peers:
    """A torch.distributed group, by default the world. Without torch.distributed, or if `alone`, this process."""

    def __init__(self, group: ProcessGroup | None, *, alone: bool = False) -> None:
        import torch.distributed as dist

        self._group = group
        self.count = dist.get_world_size(group) if not alone and dist.is_available() and dist.is_initialized() else 1
        self.rank = dist.get_rank(group) if self.count > 1 else 0

    @property
    def device(self) -> torch.device:
        """Where the tensor for `take_maximum` must lie."""
        import torch

        on_host = self.count == 1 or "gloo" in torch.distributed.get_backend(self._group)
        return (None if on_host else torch.accelerator.current_accelerator(True)) or torch.device("cpu")

    def take_maximum(self, tensor: torch.Tensor) -> None:
        """Each element becomes the largest that any of them has there."""
        import torch.distributed as dist

        if self.count > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)

    def gather(self, compute: Callable[[], T]) -> list[T]:
        """Each one's result. If any raises, all do, so that none is left waiting in the next collective."""
        import torch.distributed as dist

        if self.count == 1:
            return [compute()]
        outcomes: list[tuple[str | None, T | str]] = [("", "")] * self.count
        try:
            result = compute()
        except Exception as error:
            dist.all_gather_object(outcomes, (type(error).__name__, str(error)), self._group)
            raise
        dist.all_gather_object(outcomes, (None, result), self._group)
        for rank, (kind, text) in enumerate(outcomes):
            if kind is not None:
                raise _KINDS.get(kind, Error)(f"rank {rank}: {text}")
        return [result for _, result in outcomes]  # type: ignore[misc]
