"""A transformers model in two halves, so that its logits can be computed a chunk at a time."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from noria._core import BadInput
from noria.learners.transformers.tree_attention import IMPLEMENTATIONS, Tree, attending_to
from noria.models.structure import layers

T = TypeVar("T")


class Network(nn.Module):  # type: ignore[misc]
    """The body makes hidden states. The head is the model's own forward pass with the body's work already done, and
    so has whatever scale, cap or further layers that family gives its logits."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.device, self.dtype = model, device, dtype
        self.config = model.config.get_text_config(decoder=True)
        self.checkpointing = False
        # The time that checkpointed layers have spent on running again.
        self.recompute_s = 0.0
        self._attention: str = self.config._attn_implementation
        self.keeps_attention_weights = self._attention == "eager"
        self._body_name = ""
        self._body_output: Callable[..., object] = dict
        # The load-balancing loss would be computed for nothing.
        if getattr(self.config, "output_router_logits", False):
            self.config.output_router_logits = False
        for layer in layers(model):
            layer.forward = self._checkpointable(layer.forward)

    def forward(self, work: Callable[[], T]) -> T:
        """Whatever reads weights runs inside this call, for which FSDP gathers those that are in no layer."""
        return work()

    def release(self) -> None:
        """Drops those gathered weights, which FSDP would keep until a backward pass, however the shards change."""
        if isinstance(self, FSDPModule):
            self.reshard()

    def own_logits(self, tokens: Tensor) -> Tensor:
        """By the model's own forward pass, which also shows where its body ends. Call it before the other methods."""
        head, finished = self.model.get_output_embeddings(), []
        hooks = [
            module.register_forward_hook(lambda _, __, output, name=name: finished.append((name, output)))
            for name, module in self.model.named_modules()
            if isinstance(module, transformers.PreTrainedModel) and name and head not in module.modules()
        ]
        logits = self.model(input_ids=tokens.to(self.device), use_cache=False).logits
        for hook in hooks:
            hook.remove()
        if not finished or getattr(finished[-1][1], "last_hidden_state", None) is None:
            raise BadInput(f"{type(self.model).__name__} has no decoder that can run apart from its output head")
        self._body_name, self._body_output = finished[-1][0], type(finished[-1][1])
        return logits

    def hidden_states(self, tokens: Tensor, tree: Tree | None) -> Tensor:
        """One for each token, row by row."""
        body, tokens = self.model.get_submodule(self._body_name), tokens.to(self.device)
        # It stays set, since checkpointed layers run again in the backward pass.
        self.config._attn_implementation = IMPLEMENTATIONS[self._attention] if tree else self._attention
        if tree is None:
            return body(input_ids=tokens, use_cache=False).last_hidden_state.flatten(0, 1)
        # Without a padding mask transformers would take each branch for a sequence of its own.
        inputs = {"position_ids": tree.positions[None].to(self.device), "attention_mask": torch.ones_like(tokens)}
        with attending_to(tree):
            return body(input_ids=tokens, use_cache=False, **inputs).last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        body = self.model.get_submodule(self._body_name)
        body.forward = lambda *_, **__: self._body_output(last_hidden_state=hidden[None])
        try:
            tokens = torch.zeros((1, len(hidden)), dtype=torch.long, device=self.device)
            return self.model(input_ids=tokens, use_cache=False).logits.squeeze(0)
        finally:
            del body.forward

    def _checkpointable(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """transformers' own checkpointing works only in training mode, which would turn dropout on."""

        def run(*arguments: Any, **options: Any) -> Any:
            if not (self.checkpointing and torch.is_grad_enabled()):
                return forward(*arguments, **options)
            return checkpoint(
                lambda *given: forward(*given, **options),
                *arguments,
                use_reentrant=False,
                preserve_rng_state=False,
                context_fn=lambda: (contextlib.nullcontext(), self._recomputing()),
            )

        return run

    @contextlib.contextmanager
    def _recomputing(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.recompute_s += time.perf_counter() - start
