"""From a step's spans, which have no padding, to the rectangles that transformers takes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Span(NamedTuple):
    """Consecutive tokens of one sequence, as the scheduler hands them out."""

    tokens: list[int]
    # Where the cache holds each token of the sequence, up to the last of these.
    slots: list[int]
    # The logits after so many of the last tokens are wanted.
    outputs: int = 1
    adapter: Any = None
    # The cell of its recurrent state, and one that gets a copy afterwards.
    state: int = 0
    snapshot: int | None = None

    @property
    def context(self) -> int:
        return len(self.slots) - len(self.tokens)


@dataclass(frozen=True)
class Padding:
    """Which rows may share a pass. A row is its context, padded on the left, then its tokens, padded on the right."""

    contexts: bool
    tokens: bool


@dataclass(frozen=True)
class PassLimits:
    # Of a row, padding included.
    width: int
    # Rows times their width. One row may exceed it.
    area: int
    # One more pass costs as much as this many tokens.
    overhead: int


def batches(spans: Sequence[Span], padding: Padding, limits: PassLimits, *, recurrent: bool) -> Iterator[list[int]]:
    """The indices of the spans of each pass."""
    kinds: dict[tuple[int, ...], list[int]] = {}
    for index, span in enumerate(spans):
        context = int(recurrent and span.context > 0) if padding.contexts else span.context
        kinds.setdefault((context, 0 if padding.tokens else len(span.tokens)), []).append(index)
    for indices in kinds.values():
        for similar in _by_length(spans, indices, limits.overhead):
            yield from _within_limits(spans, similar, limits)


def _by_length(spans: Sequence[Span], indices: list[int], overhead: int) -> list[list[int]]:
    """The split for which padding and passes together cost the least."""

    def length(index: int) -> int:
        return len(spans[index].tokens)

    ordered = sorted(indices, key=length)
    ends = itertools.accumulate(len(list(same)) for _, same in itertools.groupby(ordered, length))
    # For the rows up to each end, the cost and the split.
    best: dict[int, tuple[int, list[list[int]]]] = {0: (0, [])}
    for end in ends:
        longest = length(ordered[end - 1])
        cost, start = min((so_far + overhead + (end - start) * longest, start) for start, (so_far, _) in best.items())
        best[end] = cost, [*best[start][1], ordered[start:end]]
    return best[len(ordered)][1]


def _within_limits(spans: Sequence[Span], indices: list[int], limits: PassLimits) -> Iterator[list[int]]:
    batch: list[int] = []
    longest = 0
    for index in sorted(indices, key=lambda index: -spans[index].context):
        length = len(spans[index].tokens)
        if batch:
            width = spans[batch[0]].context + max(longest, length)
            if width > limits.width or (len(batch) + 1) * width > limits.area:
                yield batch
                batch, longest = [], 0
        batch.append(index)
        longest = max(longest, length)
    yield batch
