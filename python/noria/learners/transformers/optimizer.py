"""AdamW with gradient clipping. As in transformers, biases and norms do not decay."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from noria import _core
from noria.learners.transformers.ranks import Ranks
from noria.learners.transformers.sharding import gathered, is_sharded, own_part
from noria.learners.transformers.trained import Trainables, Trained
from noria.sync.tensors import RawTensor, to_raw


class Optimizer:
    def __init__(self, trainables: Trainables, options: _core.OptimizerOptions, ranks: Ranks) -> None:
        self._trainables, self._options, self._ranks = trainables, options, ranks
        self._means = {each: torch.zeros_like(each.master) for each in trainables.tensors}
        self._squares = {each: torch.zeros_like(each.master) for each in trainables.tensors}
        self._guard = self._new_guard()
        self.steps = 0

    def step(self) -> dict[str, float]:
        """Changes the masters. Raises NotFinite, with nothing changed, if they might not be finite afterwards."""
        options, norm = self._options, self._trainables.gradient_norm()
        self._guard.check(self.steps, norm, self._trainables.largest_weight)
        rate = _core.learning_rate_at(options, self.steps)
        if 0 < options.max_grad_norm < norm:
            self._trainables.scale_gradients(options.max_grad_norm / (norm + 1e-6))
        for decays in (True, False):
            held = [each for each in self._means if each.master.numel() and (each.master.dim() > 1) == decays]
            if not held:
                continue
            adamw(
                [each.master for each in held],
                [each.gradient for each in held],
                [self._means[each] for each in held],
                [self._squares[each] for each in held],
                [],
                [each.master.new_full((), self.steps) for each in held],
                fused=True,
                amsgrad=False,
                beta1=options.adam_beta1,
                beta2=options.adam_beta2,
                lr=rate,
                weight_decay=options.weight_decay if decays else 0.0,
                eps=options.adam_epsilon,
                maximize=False,
            )
        self.steps += 1
        return {"grad_norm": norm, "learning_rate": rate}

    @property
    def is_sharded(self) -> bool:
        """If so, every rank must call `gather`."""
        return any(is_sharded(each.live) for each in self._means)

    def gather(self) -> list[RawTensor]:
        """On rank 0's host."""
        state = []
        for name, each, part in self.parts():
            whole = gathered(each.live, part)
            if self._ranks.rank == 0:
                state.append(to_raw(name, whole))
        return state

    def check(self, state: Sequence[RawTensor]) -> None:
        """Raises Corrupt unless it has exactly the tensors of `gather`."""
        found = {name: (dtype, list(shape)) for name, dtype, shape, _ in state}
        expected = {name: ("F32", list(each.live.shape)) for name, each, _ in self.parts()}
        if len(state) != len(expected):
            raise _core.Corrupt(f"the checkpoint has {len(state)} tensors, and this trainer {len(expected)}")
        for name, form in expected.items():
            if found.get(name) != form:
                raise _core.Corrupt(f"the checkpoint lacks {name}, or has it in another shape")

    def scatter(self, steps: int, state: Sequence[RawTensor]) -> None:
        """Every rank calls it, and rank 0's arguments count."""
        arrays = {name: array for name, _, _, array in state}
        for name, each, part in self.parts():
            whole = torch.empty(each.live.shape, dtype=torch.float32)
            if self._ranks.rank == 0:
                whole.view(-1).numpy().view("uint8")[:] = arrays[name]
            part.copy_(own_part(each.live, self._ranks.broadcast(whole)))
        self.go_on_from(self._ranks.from_leader(steps))

    def go_on_from(self, steps: int) -> None:
        """Once the `parts` have been overwritten."""
        self.steps, self._guard = steps, self._new_guard()

    def parts(self) -> Iterator[tuple[str, Trained, Tensor]]:
        """Each tensor of the state: its name, what it belongs to, and this rank's memory of it."""
        for each in self._means:
            yield each.name, each, each.master
            yield f"{each.name}.exp_avg", each, self._means[each]
            yield f"{each.name}.exp_avg_sq", each, self._squares[each]

    def _new_guard(self) -> _core.OverflowGuard:
        types = {dtype for each in self._means for dtype in (each.published_as, each.live.dtype)}
        return _core.OverflowGuard(self._options, min(torch.finfo(dtype).max for dtype in types))
