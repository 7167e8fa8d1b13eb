"""The same training step in transformers and PEFT, written for speed.

It has SDPA with no mask or padding, bf16 adapters, no checkpointing, fused AdamW, and a loss that goes forward and
backward on a few samples' logits at a time. Compiled, one graph serves every decoder layer and another the loss.
"""

from collections.abc import Callable

import torch
from noria.check.device import Device
from noria.check.random_model import RandomModel
from noria.check.reference import load, trained_parameters
from noria.check.roles import Group

_LOSS_POSITIONS = 4096


def _layer(layer: torch.nn.Module, hidden: torch.Tensor, rotation: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return layer(hidden, attention_mask=None, position_embeddings=rotation)


def _loss(
    norm: torch.nn.Module,
    head: torch.Tensor,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    old: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    logits = torch.nn.functional.linear(norm(hidden).flatten(0, 1), head)
    logprobs = -torch.nn.functional.cross_entropy(logits.float(), targets.flatten(), reduction="none")
    return -((logprobs.view_as(old) - old).exp() * weights).sum()


class PeftPeer:
    def __init__(self, model: RandomModel, device: Device) -> None:
        adapted = load(model.folder, model.adapter, device, torch.bfloat16, "sdpa").train()
        self._device, self._parameters = device.name, trained_parameters(adapted)
        self._start = {name: weight.detach().clone() for name, weight in self._parameters.items()}
        self._decoder, self._head = adapted.get_base_model().model, adapted.get_output_embeddings().weight

    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: weight.grad.float().cpu() for name, weight in self._parameters.items()}

    def begin(self, groups: list[Group], micro_batch: int, compiled: bool) -> Callable[[], dict[str, float]]:
        """Goes back to the first adapter, and returns a step. Prompts must have one length, and so must completions."""
        with torch.no_grad():
            for name, weight in self._parameters.items():
                weight.copy_(self._start[name])
        parameters = list(self._parameters.values())
        optimizer = torch.optim.AdamW(parameters, lr=1e-6, weight_decay=0, fused=True)
        # With fullgraph, what cannot be compiled is an error and not a slower peer.
        layer, loss = (torch.compile(f, fullgraph=True, dynamic=False) if compiled else f for f in (_layer, _loss))

        samples = [(prompt, *sample) for prompt, group in groups for sample in group]
        inputs = torch.tensor([prompt + tokens[:-1] for prompt, tokens, _, _ in samples], device=self._device)
        targets = torch.tensor([tokens for _, tokens, _, _ in samples], device=self._device)
        old = torch.tensor([logprobs for _, _, logprobs, _ in samples], device=self._device)
        weights = torch.tensor([[advantage / targets.numel()] for *_, advantage in samples], device=self._device)

        def step() -> dict[str, float]:
            optimizer.zero_grad()
            parts = zip(*(column.split(micro_batch) for column in (inputs, targets, old, weights)), strict=True)
            total = sum(self._accumulate(layer, loss, *part) for part in parts)
            # No limit, so that gradients() shows what Noria's does. The cost is the same.
            norm = torch.nn.utils.clip_grad_norm_(parameters, 1e30)
            optimizer.step()
            return {"loss": float(total), "grad_norm": float(norm)}

        return step

    def _accumulate(
        self, layer: Callable, loss: Callable, inputs: torch.Tensor, *columns: torch.Tensor
    ) -> torch.Tensor:
        # With a gradient on its input, the first layer can use the others' graph.
        hidden = self._decoder.embed_tokens(inputs).requires_grad_()
        rotation = self._decoder.rotary_emb(hidden, torch.arange(inputs.shape[1], device=inputs.device)[None])
        for module in self._decoder.layers:
            hidden = layer(module, hidden, rotation)

        length = columns[0].shape[1]
        predicting = hidden[:, -length:]
        # A power of two, as the micro-batches are, so that every chunk has one shape.
        samples = 2 ** (max(1, _LOSS_POSITIONS // length).bit_length() - 1)
        total, gradients = 0, []
        for chunk, *rest in zip(*(x.split(samples) for x in (predicting.detach(), *columns)), strict=True):
            chunk = chunk.contiguous().requires_grad_()
            part = loss(self._decoder.norm, self._head, chunk, *rest)
            gradients += torch.autograd.grad(part, chunk)
            total += part.detach()
        predicting.backward(torch.cat(gradients))
        return total
