"""What a check finds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    value: float
    limit: float

    @property
    def passed(self) -> bool:
        """NaN does not pass."""
        return self.value <= self.limit


Figures = dict[str, Figure]


def worst(figures: Iterable[Figure]) -> Figure:
    """The one that is furthest past its limit, or else nearest to it."""
    return max(figures, key=lambda figure: (not figure.passed, share(figure.value, figure.limit)))


def worst_of_each(cases: list[Figures]) -> Figures:
    return {name: worst(case[name] for case in cases) for name in cases[0]}


def share(part: float, whole: float) -> float:
    """Infinite if there is nothing to compare with, so that a comparison which shows nothing fails."""
    return part / whole if whole > 0 else math.inf
