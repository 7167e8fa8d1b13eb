"""The forward and backward passes of one rank's share of a step, and their metrics."""

import time

import torch
from torch import Tensor

from noria import _core
from noria.config.settings import Config
from noria.engine import memory_of
from noria.learners.transformers.head import Head
from noria.learners.transformers.loss import Loss
from noria.learners.transformers.network import Network
from noria.learners.transformers.passes import Pass, idle_pass
from noria.learners.transformers.plan import Plan
from noria.learners.transformers.ranks import Ranks
from noria.learners.transformers.trained import Trainables


class Step:
    """Every rank makes it, and calls `run_pass` as often as the rank with the most passes."""

    def __init__(
        self, batch: _core.Batch, plan: Plan, network: Network, trainables: Trainables, ranks: Ranks, config: Config
    ) -> None:
        self._plan, self._network, self._trainables, self._ranks = plan, network, trainables, ranks
        self._temperature, self._needs_reference = config.temperature, config.beta != 0
        self._loss = Loss(config, batch, network.device)
        self._waiting, self._forward_s = iter(plan.passes), 0.0
        self.passes = int(ranks.from_each([len(plan.passes)]).max())
        network.recompute_s = 0.0
        trainables.zero_gradients()

    def run_pass(self) -> None:
        network, one = self._network, next(self._waiting, None) or idle_pass()
        head, reference = Head(network, one.targets, self._temperature), None
        if self._needs_reference:
            with self._trainables.as_at_start(), torch.no_grad():
                reference = network(lambda: head.logprobs(_hidden(network, one, head)))
                network.release()

        def forward() -> Tensor:
            start = time.perf_counter()
            hidden = _hidden(network, one, head)
            self._forward_s += time.perf_counter() - start
            d_hidden = self._loss.backward(head, hidden.detach(), one.targets.to(network.device), reference)
            # The gradient of this sum by the hidden states is the loss's.
            return (hidden * d_hidden).sum()

        network.checkpointing = self._plan.checkpoints(one)
        with torch.enable_grad():
            total = network(forward)
        # It does not if only the head is trained.
        if total.requires_grad:
            total.backward()
        network.release()

    def finish(self) -> dict[str, float]:
        self._trainables.sum_gradients()
        plan, memory = self._plan, memory_of(str(self._network.device))
        own = {
            "passes": len(plan.passes),
            "checkpointed": sum(map(plan.checkpoints, plan.passes)),
            "tokens": sum(one.token_count for one in plan.passes),
            "longest": max((one.token_count for one in plan.passes), default=0),
            "targets": sum(len(one.targets) for one in plan.passes),
            "samples": sum(one.samples for one in plan.passes),
            "budget": plan.token_budget,
            "cost": plan.cost,
            "forward_s": self._forward_s,
            "recompute_s": self._network.recompute_s,
        }
        table = self._ranks.from_each([*own.values(), *self._loss.sums()])
        total, most = (dict(zip(own, row.tolist(), strict=False)) for row in (table.sum(0), table.amax(0)))
        record = self._loss.metrics(table.sum(0)[len(own) :].tolist(), total["targets"]) | {
            "batch/microbatches_per_step": total["passes"],
            "batch/forwarded_tokens_per_step": total["tokens"],
            "batch/trained_tokens_per_step": total["targets"],
            "batch/samples_with_signal": total["samples"],
            "batch/token_budget": most["budget"],
            "batch/ranks": float(self._ranks.count),
            "perf/memory_gib": memory.peak / 2**30,
            "perf/memory_total_gib": memory.total / 2**30,
        }
        if passes := total["passes"]:
            record |= {
                "batch/samples_per_row": total["samples"] / passes,
                "batch/row_tokens_mean": total["tokens"] / passes,
                "batch/row_tokens_max": most["longest"],
                "batch/row_fill_frac": total["tokens"] / passes / most["budget"],
                "batch/row_imbalance": most["cost"] * self._ranks.count / total["cost"],
                "batch/checkpointed_frac": total["checkpointed"] / passes,
            }
        # On other devices the host's clock sees only the launches.
        if self._network.device.type == "cpu":
            record |= {"perf/fwd_s": most["forward_s"], "perf/recompute_s": most["recompute_s"]}
        return record


def sum_logprobs(plan: Plan, network: Network, ranks: Ranks, temperature: float) -> float:
    """Of all ranks' targets, by forward passes alone. Every rank calls it."""

    def of_pass(one: Pass) -> float:
        head = Head(network, one.targets, temperature)
        with torch.no_grad():
            logprobs = network(lambda: head.logprobs(_hidden(network, one, head)))
        network.release()
        return float(logprobs.sum())

    idle = int(ranks.from_each([len(plan.passes)]).max()) - len(plan.passes)
    return float(ranks.from_each([sum(map(of_pass, [*plan.passes, *[idle_pass()] * idle]))]).sum())


def _hidden(network: Network, one: Pass, head: Head) -> Tensor:
    return network.hidden_states(one.tokens, one.tree).index_select(0, head.positions)
