"""Finding the fastest method that gives a model's own logits, by trying each on a few short sequences."""

import logging
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from noria.replica.batches import Padding, PassLimits, Span
from noria.replica.cache import CacheShape
from noria.replica.passes import CachedPasses, FreshPasses, Method

_logger = logging.getLogger("noria")

ALONE = Method(None, Padding(contexts=False, tokens=False), batched=False)

# Where each sequence's chunks end, step by step. Lengths and contexts are equal in some rows and differ in others.
_ENDS = [(9, 12, 13), (4, 7, 8), (4, 7, 8), (1, 2, 3)]
_ROOM = 16
# Beyond the distances at which models begin to treat positions differently.
_FAR = 8448


def find_method(model: Any, vocabulary: int, max_positions: int) -> Method:
    probe = _Probe(model, vocabulary, max_positions)
    for method in _candidates(model):
        try:
            if probe.passes(method):
                return method
            _logger.debug("%s: the logits differ", method)
        # A model that does not expect such inputs raises what it likes.
        except Exception:
            _logger.debug("%s: it fails", method, exc_info=True)
    return ALONE


def _candidates(model: Any) -> Iterator[Method]:
    if shape := _cache_shape(model):
        # Padding after a row's tokens would run on into its recurrent state.
        if not shape.states:
            yield Method(shape, Padding(contexts=True, tokens=True))
        for contexts in (True, False):
            for chunked in (True, False) if shape.states else (True,):
                yield Method(shape, Padding(contexts, tokens=False), chunked=chunked)
    for tokens in (True, False):
        yield Method(None, Padding(contexts=False, tokens=tokens))


def _cache_shape(model: Any) -> CacheShape | None:
    try:
        output = model(input_ids=torch.tensor([[3, 4]], device=model.device), use_cache=True)
        return next((CacheShape(name, value) for name, value in output.items() if isinstance(value, Cache)), None)
    except Exception:
        _logger.debug("the model's cache cannot be used", exc_info=True)
        return None


class _Probe:
    def __init__(self, model: Any, vocabulary: int, max_positions: int) -> None:
        self._model, self._max_positions = model, max_positions
        # Special tokens are mostly at the two ends of a vocabulary.
        draw = random.Random(0)
        self._tokens = [[draw.randrange(vocabulary // 8, vocabulary // 2) for _ in range(e[-1] + 1)] for e in _ENDS]
        self._expected = [
            model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
            for tokens in self._tokens
        ]
        # Of the logits' spread.
        self._tolerance = 1e-4 if model.dtype == torch.float32 else 0.15

    def passes(self, method: Method) -> bool:
        slots, limits = len(_ENDS) * _ROOM, PassLimits(self._max_positions, area=_FAR, overhead=_FAR)
        cached = CachedPasses(method, limits, slots, len(_ENDS)) if method.cache else None
        passes = cached or FreshPasses(method, limits, slots)
        for step in range(len(_ENDS[0])):
            spans = [self._span(row, ends[step - 1] if step else 0, ends[step]) for row, ends in enumerate(_ENDS)]
            if not self._agree(spans, passes.run(self._model, spans)):
                return False
        if not (cached and method.padding.contexts):
            return True
        # As beside a much longer sequence.
        spans = [self._span(0, _ENDS[0][-1], _ENDS[0][-1] + 1)]
        return self._agree(spans, cached.one_pass(self._model, spans, min(_FAR, self._max_positions - 1)))

    def _span(self, row: int, start: int, end: int) -> Span:
        return Span(self._tokens[row][start:end], list(range(row * _ROOM, row * _ROOM + end)), state=row)

    def _agree(self, spans: Sequence[Span], logits: Sequence[Tensor]) -> bool:
        for span, (found,) in zip(spans, logits, strict=True):
            expected = self._expected[span.state][len(span.slots) - 1].float()
            # A model may rule some tokens out.
            allowed = expected > -1e4
            if not (found - expected)[allowed].std() <= self._tolerance * expected[allowed].std():
                return False
        return True
