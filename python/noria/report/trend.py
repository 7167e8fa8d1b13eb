"""Levels and changes of a logged figure, set against its noise from step to step."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_SHORTEST_WINDOW = 4


def mean(values: Iterable[float]) -> float:
    """NaN for none, so that any comparison with it is false."""
    every = list(values)
    return sum(value / len(every) for value in every) if every else math.nan


@dataclass(frozen=True)
class Level:
    """A mean and its standard error."""

    value: float
    error: float
    step: float = math.nan

    def above(self, other: "Level", errors: float) -> bool:
        """By more than so many standard errors of the difference."""
        margin = errors * math.hypot(self.error, other.error) + 1e-9 * abs(self.value)
        return self.value - other.value > margin

    def far_above(self, other: "Level", errors: float, share: float) -> bool:
        """And by that share of the larger one, since a long run shows the slightest drift beyond its noise."""
        return self.above(other, errors) and self.value - other.value > share * max(abs(self.value), abs(other.value))


class Trend:
    """With no points, every level is NaN."""

    def __init__(self, points: Sequence[tuple[float, float]]) -> None:
        self._steps, self.values = [step for step, _ in points], [value for _, value in points]
        self.noise = noise_of(self.values)
        self.window = max(_SHORTEST_WINDOW, len(points) // 5)
        self.start, self.end = self.level(0, self.window), self.level(len(points) - self.window, len(points))

    def __len__(self) -> int:
        return len(self.values)

    def level(self, begin: int, end: int) -> Level:
        part = slice(max(begin, 0), end)
        if not (values := self.values[part]):
            return Level(math.nan, math.nan)
        return Level(mean(values), self.noise / math.sqrt(len(values)), self._steps[part][len(values) // 2])

    def around(self, step: float) -> Level:
        place = sum(each <= step for each in self._steps)
        reach = max(_SHORTEST_WINDOW, self.window // 2)
        return self.level(place - reach, place + reach)

    def beginnings(self) -> list[Level]:
        """Of several lengths, since a run may make its whole change in its first few steps."""
        return [self.level(0, count) for count in {min(self.window, 4**power) for power in range(6)}]

    def peak(self) -> Level:
        """The highest stretch before the last."""
        length = max(_SHORTEST_WINDOW, self.window // 4)
        starts = range(0, len(self) - self.window - length + 1, max(1, length // 4))
        return max((self.level(at, at + length) for at in starts), key=lambda level: level.value, default=self.end)

    def rose(self, errors: float) -> bool:
        """At once, late, or slowly all along."""
        half = len(self) // 2
        slowly = self.level(half, len(self)).above(self.level(0, half), errors)
        return slowly or any(self.end.above(beginning, errors) for beginning in self.beginnings())

    def is_rising(self, errors: float) -> bool:
        """Over its later half."""
        return self.end.above(self.level(len(self) // 2 - self.window, len(self) // 2), errors)


def noise_of(values: Sequence[float]) -> float:
    """The deviation of one value. It comes from neighbours' differences, so that a trend does not count as noise."""
    if len(values) < 2:
        return math.nan
    return math.hypot(*(b - a for a, b in itertools.pairwise(values))) / math.sqrt(2 * (len(values) - 1))
