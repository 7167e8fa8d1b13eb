"""The learner itself: run/learner.h, on rank 0, and the loop in which the other ranks follow it."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from noria import _core
from noria.config.options import trainer_options
from noria.config.settings import Config
from noria.learners.transformers.assembly import assemble
from noria.learners.transformers.optimizer import Optimizer
from noria.learners.transformers.plan import Planner
from noria.learners.transformers.ranks import Order, Ranks, on_device
from noria.learners.transformers.sharding import gathered
from noria.learners.transformers.shards import Shards
from noria.learners.transformers.step import Step, sum_logprobs
from noria.store.hub import ModelFiles
from noria.sync.tensors import RawTensor

_logger = logging.getLogger("noria")


class TransformersLearner(_core.Learner):
    """With a group, every rank makes one. Rank 0 then uses its own as if it were alone, and the others `assist`."""

    def __init__(self, files: ModelFiles, config: Config, device: str, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self._config, self._ranks, self._device = config, Ranks(group), torch.device(device)
        if self._device.type == "cuda" and self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        with self._on_device():
            self._parts = parts = assemble(files, config, self._device, self._ranks)
        self._planner = Planner(parts.network, parts.abilities, config, self._ranks.rank, self._ranks.count)
        self._optimizer = Optimizer(parts.trainables, trainer_options(config).optimizer, self._ranks)
        self._shards: Shards | None = None
        if parts.full and self._ranks.group:
            self._shards = Shards(parts, self._optimizer, self._ranks, config, files.folder, self._device)
        if not parts.abilities.shares_prefixes and self._ranks.rank == 0:
            _logger.info("this model's layers cannot share a prefix, so each sample computes its own prompt")
        self._ranks.start_greeting()

    def steps(self) -> int:
        return self._optimizer.steps

    def compute_gradients(self, batch: _core.Batch, between: Callable[[], object] | None = None) -> dict[str, float]:
        self._check_vocabulary(batch)
        # Each pass is an order of its own, so that giving up between two leaves the other ranks ready for any next.
        step = self._begin(batch)
        for _ in range(step.passes):
            if between:
                between()
            with self._order(Order.PASS):
                step.run_pass()
        with self._order(Order.FINISH):
            return step.finish()

    def sum_logprobs(self, own: _core.Batch | None) -> float:
        if own is not None:
            self._check_vocabulary(own)
        with self._order(Order.LOGPROBS):
            plan = self._planner.plan(self._ranks.from_leader(own))
            return sum_logprobs(plan, self._parts.network, self._ranks, self._config.temperature)

    def update(self, writer: _core.WeightWriter | None = None) -> dict[str, float]:
        with self._order(Order.UPDATE):
            record = self._optimizer.step()
            self._apply_masters(writer)
        return record

    def trains_adapter(self) -> bool:
        return self._parts.adapter is not None

    def adapter_files(self) -> dict[str, bytes]:
        return self._parts.adapter.files() if self._parts.adapter else {}

    def weights(self) -> list[RawTensor]:
        if not self._shards:
            return self._parts.full.host_copy() if self._parts.full else []
        with self._order(Order.WEIGHTS):
            outcome = self._shards.weights.gather()
        if isinstance(outcome, _core.Error):
            raise outcome
        return outcome

    def shards(self) -> Shards | None:
        return self._shards

    def state(self) -> list[RawTensor]:
        # Rank 0 has all of an adapter's state, and so can save it even after another rank has died.
        with self._order(Order.STATE) if self._optimizer.is_sharded else contextlib.nullcontext():
            return self._optimizer.gather()

    def restore(self, steps: int, tensors: Sequence[RawTensor]) -> None:
        if self._ranks.rank == 0:
            self._optimizer.check(tensors)
        with self._order(Order.RESTORE):
            self._optimizer.scatter(steps, tensors)
            self._apply_masters(None)

    def gradients(self) -> dict[str, Tensor]:
        """Copies on the host, under the names of `state`. An update clips them."""
        with self._order(Order.GRADIENTS):
            trained = self._parts.trainables.tensors
            return {each.name: gathered(each.live, each.gradient).to("cpu", copy=True) for each in trained}

    def assist(self) -> None:
        """Follows rank 0's orders until it calls `dismiss`."""
        step = None
        with self._on_device(), self._ranks.in_step():
            while (order := self._ranks.follow()) != Order.LEAVE:
                if order == Order.BEGIN:
                    step = self._begin(None)
                elif order == Order.PASS and step:
                    step.run_pass()
                elif order == Order.FINISH and step:
                    step.finish()
                elif order == Order.LOGPROBS:
                    self.sum_logprobs(None)
                elif order == Order.UPDATE:
                    # Rank 0 has this error too, and may want a checkpoint.
                    with contextlib.suppress(_core.NotFinite):
                        self.update()
                elif order == Order.STATE:
                    self.state()
                elif order == Order.WEIGHTS:
                    self.weights()
                elif order == Order.TASK and self._shards:
                    self._shards.tasks.follow()
                elif order == Order.GRADIENTS:
                    self.gradients()
                elif order == Order.RESTORE:
                    self.restore(0, [])
        if self._shards:
            self._shards.disconnect()

    def dismiss(self) -> None:
        with self._order(Order.LEAVE):
            pass

    def _begin(self, own: _core.Batch | None) -> Step:
        with self._order(Order.BEGIN):
            batch, parts = self._ranks.from_leader(own), self._parts
            return Step(batch, self._planner.plan(batch), parts.network, parts.trainables, self._ranks, self._config)

    def _apply_masters(self, writer: _core.WeightWriter | None) -> None:
        self._parts.trainables.refresh()
        if self._parts.full:
            self._parts.full.write(writer)
        if self._shards:
            self._shards.weights.forget_gathered()

    def _check_vocabulary(self, batch: _core.Batch) -> None:
        size = self._parts.network.config.vocab_size
        for tree in batch.micro_batches(0, 1, 2**62, True, True):
            tokens, candidates = tree.tokens + tree.target_tokens, tree.candidates
            for token in (min(tokens), max(tokens), candidates.min(initial=0), candidates.max(initial=0)):
                if not 0 <= token < size:
                    raise _core.BadInput(f"token id {token} is outside the vocabulary of {size}")

    @contextlib.contextmanager
    def _order(self, order: Order) -> Iterator[None]:
        with self._on_device(), self._ranks.order(order):
            yield

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        return on_device(self._device)
