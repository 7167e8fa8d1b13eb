"""Means with 95% confidence intervals. The prompt is the unit, because answers to one prompt are not independent."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    mean: float
    # None if the data do not allow one.
    low: float | None
    high: float | None


def mean_of(values: Sequence[float]) -> Estimate:
    """Wilson's interval for values from 0 to 1, and otherwise the normal one."""
    if all(0 <= value <= 1 for value in values):
        return _wilson(statistics.fmean(values), len(values))
    mean = statistics.fmean(values)
    if len(values) < 2:
        return Estimate(mean, None, None)
    margin = _Z * statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(mean, mean - margin, mean + margin)


def pass_at(k: int, passes: Sequence[Sequence[bool]]) -> Estimate:
    """The chance that one of k answers passes, estimated without bias from k or more answers to each prompt."""
    return mean_of([1 - math.comb(len(each) - sum(each), k) / math.comb(len(each), k) for each in passes])


def _wilson(share: float, count: int) -> Estimate:
    """It stays honest at 0% and 100%. Values between 0 and 1 vary less than coin tosses, so for them it is wide."""
    pull = _Z**2 / count
    middle = (share + pull / 2) / (1 + pull)
    margin = _Z * math.sqrt(share * (1 - share) / count + pull / (4 * count)) / (1 + pull)
    return Estimate(share, max(0.0, middle - margin), min(1.0, middle + margin))
