"""Finds out, on a few random tokens, which shortcuts leave a model's answers as they are."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from noria._core import BadInput
from noria.learners.transformers.network import Network
from noria.learners.transformers.tree_attention import Tree

_logger = logging.getLogger("noria")

# These scale attention by a token's place in the row, and only from thousands of tokens on, where no probe reaches.
_BY_PLACE_IN_ROW = ("attn_temperature_tuning", "log_scaling_n_floor")


@dataclass(frozen=True)
class Abilities:
    shares_prefixes: bool
    # Samples may share a pass only if none is longer than this.
    longest_in_company: int
    # What the backward pass keeps for each token, without checkpointing.
    token_bytes: float


def probe(network: Network, max_positions: int) -> Abilities:
    """Raises BadInput for a model that cannot be trained exactly. It leaves gradients behind."""
    try:
        return _probe(network, max(1, min(8, max_positions // 8)))
    except (torch.OutOfMemoryError, torch.distributed.DistError):
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise BadInput(f"{type(network.model).__name__} cannot run forward and backward on tokens: {error}") from error


def _probe(network: Network, shared: int) -> Abilities:
    # Two sequences of these lengths share their start. In the tree the second's own tokens follow all of the first.
    first, second = 6 * shared, 3 * shared
    path = [*range(shared), *range(first, first + second - shared)]
    both = Tree.of([(0, first, list(range(first))), (first, second - shared, path)])
    vocabulary, name = network.config.vocab_size, type(network.model).__name__
    tokens = torch.randint(min(vocabulary, 20000), (1, path[-1] + 1), generator=torch.Generator().manual_seed(0))
    alone = tokens[:, path]
    # The second row's end stands for padding.
    side_by_side = torch.cat([tokens[:, :first], torch.cat([alone, tokens[:, second:first]], 1)])
    in_rows = list(range(first, first + second))

    with torch.no_grad():
        expected = network(lambda: network.own_logits(alone)[0]).float()
    tolerance = 1e-4 if network.dtype == torch.float32 else 0.1

    def agrees(inputs: Tensor, tree: Tree | None, places: list[int]) -> bool:
        with torch.no_grad():
            found = network(lambda: network.logits(network.hidden_states(inputs, tree)[places]))
        # The median, because a near tie between experts may fall either way for a token or two.
        error = float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
        _logger.debug("%s of shape %s is off by %.1e", "a tree" if tree else "a batch", list(inputs.shape), error)
        return error <= tolerance

    if not expected.isfinite().all():
        raise BadInput(f"the logits of this {name} are not finite, so its weights are damaged")
    if not agrees(alone, None, list(range(second))):
        raise BadInput(f"{name} gives other logits when its decoder runs apart from its output head")
    leak, token_bytes = _trace(network, side_by_side, None, in_rows)
    if leak > 1e-4:
        raise BadInput(f"the tokens of {name} see later ones; only causal language models can be trained")
    longest = _longest_in_company(network.config) if agrees(side_by_side, None, in_rows) else 0
    if not longest or any(getattr(network.config, key, None) for key in _BY_PLACE_IN_ROW):
        return Abilities(False, longest, token_bytes)
    if _fails(network, lambda: network.hidden_states(tokens, both)) or not agrees(tokens, both, path):
        return Abilities(False, longest, token_bytes)
    # A recurrent layer's trace of another branch may be fainter than rounding, but it is not zero.
    leak, tree_bytes = _trace(network, tokens, both, path)
    return Abilities(leak == 0, longest, token_bytes if leak else tree_bytes)


def _fails(network: Network, work: Callable[[], object]) -> bool:
    def attempt() -> bool:
        try:
            work()
        # A model with an attention or a mask of its own making may raise anything.
        except Exception as error:
            _logger.debug("prefixes cannot be shared: %r", error)
            return True
        return False

    with torch.no_grad():
        return bool(network(attempt))


def _trace(network: Network, tokens: Tensor, tree: Tree | None, sequence: list[int]) -> tuple[float, float]:
    """The gradient from one sequence to the other tokens, relative to that to its own, and the bytes kept a token."""
    nudges: list[Tensor] = []
    kept: dict[int, int] = {}

    def nudge(_: object, __: object, embedded: Tensor) -> Tensor:
        nudges.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + nudges[-1]

    def keep(saved: Tensor) -> Tensor:
        if not isinstance(saved if saved._base is None else saved._base, torch.nn.Parameter):
            kept[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved

    def work() -> Tensor:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda saved: saved):
            hidden = network.hidden_states(tokens, tree)[sequence]
        return (hidden * torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden)).sum()

    with network.model.get_input_embeddings().register_forward_hook(nudge), torch.enable_grad():
        total = network(work)
    if not nudges:
        raise BadInput(f"{type(network.model).__name__} does not read its tokens through its input embeddings")
    total.backward()
    reach = nudges[0].grad.reshape(tokens.numel(), -1).float().abs().amax(1)
    own = reach[sequence].max()
    reach[sequence] = 0
    return float(reach.max() / own) if own > 0 else 0.0, sum(kept.values()) / tokens.numel()


def _longest_in_company(config: Any) -> int:
    # An expert that is full drops tokens, so each would depend on the others in its pass.
    if any("capacity" in key and value for key, value in config.to_dict().items()):
        return 0
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [sys.maxsize]
    # These two change their frequencies for the whole pass once any position is past the limit.
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if settings.get("rope_type") == "longrope":
            limits.append(settings["original_max_position_embeddings"])
        elif settings.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(limits)
