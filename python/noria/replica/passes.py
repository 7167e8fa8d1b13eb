"""The forward passes of a step, with a cache or without one."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from noria.replica.batches import Padding, PassLimits, Span, batches
from noria.replica.cache import CacheShape, CacheStore, Placement


@dataclass(frozen=True)
class Method:
    """One way to compute a model's steps. Which are exact depends on the model."""

    # None computes each sequence from its start, for every token.
    cache: CacheShape | None
    padding: Padding
    # False runs one row at a time.
    batched: bool = True
    # False if a recurrent state can only be advanced by one token in a pass.
    chunked: bool = True

    def __str__(self) -> str:
        if not self.batched:
            rows = "one sequence at a time"
        else:
            rows = "padded batches" if self.padding.contexts or self.padding.tokens else "batches of equal length"
        return f"{rows} and {'a' if self.cache else 'no'} cache"


class CachedPasses:
    def __init__(self, method: Method, limits: PassLimits, slots: int, cells: int) -> None:
        assert method.cache
        self._method, self._shape, self._limits = method, method.cache, limits
        self.store = CacheStore(method.cache, slots, cells)

    def run(self, model: Any, spans: Sequence[Span]) -> list[Tensor]:
        """For each span, a row of logits for each of its outputs."""
        logits: list[list[Tensor]] = [[] for _ in spans]
        pieces = [[span] if self._method.chunked or not span.context else _single_tokens(span) for span in spans]
        for turn in range(max(map(len, pieces))):
            owners = [index for index, own in enumerate(pieces) if turn < len(own)]
            now = [pieces[index][turn] for index in owners]
            for batch in batches(now, self._method.padding, self._limits, recurrent=bool(self._shape.states)):
                rows = self.one_pass(model, [now[index] for index in batch])
                for index, own in zip(batch, rows, strict=True):
                    logits[owners[index]].append(own)
        return [own[0] if len(own) == 1 else torch.cat(own) for own in logits]

    def one_pass(self, model: Any, spans: Sequence[Span], least_past: int = 0) -> list[Tensor]:
        past, length = max(least_past, *(s.context for s in spans)), max(len(s.tokens) for s in spans)
        device = model.device
        cache = self.store.open(spans, Placement.of(spans, past, length, device))
        inputs = {self._shape.keyword: cache, "use_cache": True}
        if self._method.padding.contexts:
            contexts, ends = torch.tensor([[s.context, len(s.slots)] for s in spans], device=device).T[:, :, None]
            inputs["attention_mask"] = (torch.arange(past + length, device=device) >= past - contexts).long()
            if "position_ids" in inspect.signature(model.forward).parameters:
                inputs["position_ids"] = torch.minimum(contexts + torch.arange(length, device=device), ends - 1)
        logits = last_logits(model, spans, **inputs)
        self.store.keep_states(spans, cache)
        return logits


class FreshPasses:
    """Its slots hold the tokens themselves."""

    def __init__(self, method: Method, limits: PassLimits, slots: int) -> None:
        self._padding = method.padding
        self._limits = limits if method.batched else PassLimits(limits.width, 0, limits.overhead)
        self._tokens = torch.empty(slots, dtype=torch.int64)

    def run(self, model: Any, spans: Sequence[Span]) -> list[Tensor]:
        """For each span, a row of logits for each of its outputs."""
        for span in spans:
            self._tokens[span.slots[span.context :]] = torch.tensor(span.tokens)
        wanted = [(tuple(self._tokens[span.slots].tolist()), span.outputs) for span in spans]
        distinct = [Span(list(tokens), list(tokens), outputs) for tokens, outputs in dict.fromkeys(wanted) if outputs]
        logits: dict[tuple[tuple[int, ...], int], Tensor] = {}
        for batch in batches(distinct, self._padding, self._limits, recurrent=False):
            rows = [distinct[index] for index in batch]
            keys = [(tuple(row.tokens), row.outputs) for row in rows]
            logits.update(zip(keys, last_logits(model, rows, use_cache=False), strict=True))
        return [logits.get(key, torch.empty(0)) for key in wanted]


def last_logits(model: Any, spans: Sequence[Span], **inputs: Any) -> list[Tensor]:
    """The head sees only each span's outputs, and the model still scales or caps what the head gives."""
    # A span with none still gets one, so that no head is given an empty input.
    rows, counts = [span.tokens for span in spans], [max(1, span.outputs) for span in spans]
    length = max(map(len, rows))
    tokens = torch.tensor([row + row[-1:] * (length - len(row)) for row in rows], device=model.device)
    # From the end, since an adapter may put tokens of its own in front.
    places = [(i, len(row) - length - back) for i, row in enumerate(rows) for back in range(counts[i], 0, -1)]
    last = tuple(torch.tensor(places, device=model.device).T)
    head, narrowed = model.get_output_embeddings(), False

    def narrow(_: object, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        nonlocal narrowed
        narrowed = True
        return arguments[0][last][:, None], *arguments[1:]

    hook = None if head is None else head.register_forward_pre_hook(narrow)
    try:
        logits: Tensor = model(input_ids=tokens, **inputs).logits
    finally:
        if hook:
            hook.remove()
    parts = (logits[:, 0] if narrowed else logits[last]).split(counts)
    return [part[: span.outputs] for part, span in zip(parts, spans, strict=True)]


def _single_tokens(span: Span) -> list[Span]:
    return [
        span._replace(
            tokens=[token],
            slots=span.slots[:end],
            outputs=int(len(span.slots) - end < span.outputs),
            snapshot=span.snapshot if end == len(span.slots) else None,
        )
        for end, token in enumerate(span.tokens, span.context + 1)
    ]
