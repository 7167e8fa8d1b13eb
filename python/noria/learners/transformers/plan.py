"""How one rank's share of a step is cut into passes, and which of them are checkpointed. See docs/training.md."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from noria import _core
from noria.config.settings import Config
from noria.engine import memory_of
from noria.learners.transformers.head import chunk_positions
from noria.learners.transformers.network import Network
from noria.learners.transformers.passes import Pass, padded_passes, tree_pass
from noria.learners.transformers.probe import Abilities
from noria.models.structure import layers

# Checkpointing adds a forward pass to LoRA's two passes, or to full training's three.
_CHECKPOINTED_COST = 1.4
# A saving smaller than this is not worth more memory.
_WORTHWHILE = 1.03


@dataclass(frozen=True)
class Plan:
    passes: list[Pass]
    token_budget: int
    # A pass of more tokens is checkpointed.
    most_plain: int

    def checkpoints(self, one: Pass) -> bool:
        return bool(one.tokens.numel() > self.most_plain)

    @property
    def cost(self) -> float:
        return float(
            sum(one.tokens.numel() * (_CHECKPOINTED_COST if self.checkpoints(one) else 1) for one in self.passes)
        )


class Planner:
    def __init__(self, network: Network, abilities: Abilities, config: Config, rank: int, ranks: int) -> None:
        self._network, self._abilities, self._config = network, abilities, config
        self._rank, self._ranks = rank, ranks
        self._layers = max(1, len(layers(network.model)))
        # Measured at the first step, when any replicas on this machine have taken their memory.
        self._bytes: float | None = None

    def plan(self, batch: _core.Batch) -> Plan:
        def cut(budget: int, shared: bool) -> list[_core.MicroBatch]:
            # The KL term pulls on samples without an advantage too.
            return batch.micro_batches(self._rank, self._ranks, budget, self._config.beta != 0, shared)

        singles = cut(1, False)
        longest = max((len(single.tokens) for single in singles), default=0)
        plain, checkpointed = self._token_limits(longest)
        choice = self._config.gradient_checkpointing
        most_plain = plain if choice is None else 0 if choice else sys.maxsize
        most = plain if choice is False else checkpointed
        most_as_is = most if choice else min(plain, most)
        efficient = 1024 if self._network.device.type == "cpu" else 16384
        budget = self._config.token_budget or min(efficient, most_as_is)
        if longest > self._abilities.longest_in_company:
            return Plan(list(padded_passes(singles, 1)), budget, most_plain)
        if not self._abilities.shares_prefixes:
            return Plan(list(padded_passes(singles, budget)), budget, most_plain)

        def trees(budget: int) -> Plan:
            return Plan([tree_pass(one) for one in cut(budget, True)], budget, most_plain)

        best = trees(budget)
        if self._config.token_budget or len(best.passes) < 2:
            return best
        least = len(cut(sys.maxsize, True)[0].tokens) * (_CHECKPOINTED_COST if choice else 1)
        return _grown(best, trees, least, most_as_is, most)

    def _token_limits(self, longest: int) -> tuple[int, int]:
        """The tokens that fit a pass, without checkpointing and with it."""
        network, config = self._network, self._network.config
        if self._bytes is None and self._config.activation_memory_gib:
            self._bytes = self._config.activation_memory_gib * 2**30
        elif self._bytes is None:
            # The ranks of a CPU run may share one host. The head holds four tables of logits at its peak.
            free = memory_of(str(network.device)).free / (self._ranks if network.device.type == "cpu" else 1)
            self._bytes = (free - 16 * chunk_positions(network) * config.vocab_size) / 2
        layer = self._abilities.token_bytes / self._layers
        if network.keeps_attention_weights:
            layer += 8 * getattr(config, "num_attention_heads", 0) * longest
        # One layer is live twice over, as activations and as their gradients.
        plain, checkpointed = (self._layers + 1) * layer, 2 * layer + 4 * self._layers * config.hidden_size
        return max(1, int(self._bytes / plain)), max(1, int(self._bytes / checkpointed))


def _grown(best: Plan, trees: Callable[[int], Plan], least_cost: float, most_as_is: int, most: int) -> Plan:
    """Doubles the budget while that shares enough more prefixes."""
    budget = best.token_budget
    while best.cost > _WORTHWHILE * least_cost and budget < most:
        budget = min(2 * budget, most_as_is if budget < most_as_is else most)
        larger = trees(budget)
        if _WORTHWHILE * larger.cost < best.cost:
            best = larger
        if len(larger.passes) == 1:
            break
    return best
