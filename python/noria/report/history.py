"""A run's records in bounded memory: the latest steps whole, and those before them summed over equal spans."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Record = dict[str, float]

WHOLE_RECORDS = 2048
_MOST_SPANS = 1024
_MOST_EVALUATIONS = 2048
_RETIRED_AT_ONCE = 128
# Figures that already cover the run so far, or name a state.
_LATEST = {"step", "time", "version", "train_runtime"}
_LATEST_PREFIXES = ("tokens/", "requests/", "eval/")
# Some trainers log these only when they happen.
_EVENTS = {"perf/weight_sync_s", "perf/checkpoint_s", "rollout/score_block_s"}


def _takes_latest(name: str) -> bool:
    return name in _LATEST or name.startswith(_LATEST_PREFIXES)


@dataclass(frozen=True)
class _Span:
    records: int
    # For each name, the sum of its values or the latest, and how many records have it.
    sums: Record
    counts: dict[str, int]

    @staticmethod
    def of(records: Sequence[Record]) -> "_Span":
        sums, counts = {}, {}
        for name in set().union(*records):
            values = [record[name] for record in records if name in record]
            sums[name], counts[name] = values[-1] if _takes_latest(name) else sum(values), len(values)
        return _Span(len(records), sums, counts)

    def then(self, later: "_Span") -> "_Span":
        sums, counts = self.sums | later.sums, self.counts | later.counts
        for name in self.sums.keys() & later.sums.keys():
            sums[name] += 0 if _takes_latest(name) else self.sums[name]
            counts[name] += self.counts[name]
        return _Span(self.records + later.records, sums, counts)

    def record(self) -> Record:
        """Counts such as `sample/dropped_stale_total` are summed, and other figures are means."""
        record = {}
        for name, total in self.sums.items():
            if _takes_latest(name) or name.endswith("_total"):
                record[name] = total
            else:
                record[name] = total / (self.records if name in _EVENTS else self.counts[name])
        return {name: value for name, value in record.items() if math.isfinite(value)}


@dataclass(frozen=True)
class _Spans:
    """All but the last hold `width` records."""

    spans: tuple[_Span, ...] = ()
    width: int = 4

    def extended(self, records: Sequence[Record]) -> "_Spans":
        spans, width, start = list(self.spans), self.width, 0
        while start < len(records):
            if len(spans) == _MOST_SPANS and spans[-1].records == width:
                spans, width = [a.then(b) for a, b in zip(spans[::2], spans[1::2], strict=True)], 2 * width
            begun = spans.pop() if spans and spans[-1].records < width else _Span(0, {}, {})
            end = start + width - begun.records
            spans.append(begun.then(_Span.of(records[start:end])))
            start = end
        return _Spans(tuple(spans), width)


class History:
    """One record a step. Where a restart logged a step again, the later figures count, unless it is already summed."""

    def __init__(self) -> None:
        self._whole: dict[float, Record] = {}
        self._earlier = _Spans()
        self._summed_until = -math.inf
        self._evaluations: dict[float, float] = {}
        self._step = 0.0

    def add(self, record: Record) -> None:
        self._step = step = record.setdefault("step", self._step + 1)
        if "eval/reward" in record:
            self._evaluations[step] = record["eval/reward"]
            if len(self._evaluations) > _MOST_EVALUATIONS:
                self._evaluations = dict(_thinned(self.evaluations()))
        if step in self._whole:
            self._whole[step] = self._whole[step] | record
        elif step > self._summed_until:
            self._whole[step] = record
        if len(self._whole) >= WHOLE_RECORDS + _RETIRED_AT_ONCE:
            oldest = sorted(self._whole)[:_RETIRED_AT_ONCE]
            self._earlier = self._earlier.extended([self._whole.pop(each) for each in oldest])
            self._summed_until = oldest[-1]

    def latest(self) -> list[Record]:
        return [self._whole[step] for step in sorted(self._whole)]

    def overview(self) -> tuple[list[Record], int]:
        """The whole run, and how many logged records each of these stands for."""
        if not self._earlier.spans:
            return self.latest(), 1
        whole = self._earlier.extended(self.latest())
        return [span.record() for span in whole.spans], whole.width

    def evaluations(self) -> list[tuple[float, float]]:
        """Steps and held-out rewards. Of very many, the first, the best and the last are always among them."""
        return sorted(self._evaluations.items())


def _thinned(evaluations: Sequence[tuple[float, float]]) -> Iterable[tuple[float, float]]:
    """Keeps the first of each stretch of steps, so that the beginning of a run is thinned no more than its end."""
    stretch = (evaluations[-1][0] - evaluations[0][0]) / (_MOST_EVALUATIONS // 2)
    firsts = (next(group) for _, group in itertools.groupby(evaluations, lambda each: each[0] // stretch))
    return [*firsts, max(evaluations, key=lambda each: each[1]), evaluations[-1]]
