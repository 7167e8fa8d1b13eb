"""Several tasks in one run: their rows together, the order that their weights give, and their figures apart."""

import bisect
import dataclasses
import heapq
import itertools
import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction

from noria.task.data import Dataset, Example
from noria.task.prompts import PromptOrder


class MixedRows(Dataset):
    """One part's rows after another's. Each example has its part's name."""

    def __init__(self, parts: Mapping[str, Dataset], weights: Mapping[str, float] | None = None) -> None:
        # By name, so that the order in the config means nothing.
        self.parts = dict(sorted(parts.items()))
        self._names = list(self.parts)
        self._starts = [0, *itertools.accumulate(map(len, self.parts.values()))]
        exact = [Fraction(str(weights[name])) if weights else Fraction(1) for name in self.parts]
        self.shares = {name: weight / sum(exact) for name, weight in zip(self.parts, exact, strict=True)}
        self.columns = list(dict.fromkeys(column for rows in self.parts.values() for column in rows.columns))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        place = bisect.bisect_right(self._starts, index) - 1
        name = self._names[place]
        return _of_part(name, self.parts[name][index - self._starts[place]])

    def fingerprint(self) -> str:
        return "; ".join(f"{self.shares[name]} from {name}, {rows.fingerprint()}" for name, rows in self.parts.items())

    def digest(self) -> str:
        return "; ".join(rows.digest() for rows in self.parts.values())


class MixedOrder(PromptOrder):
    """Each part has epochs of its own. Its k-th prompt is due at (k + 1/2) / share, so any stretch has the shares."""

    def __init__(self, dataset: MixedRows, seed: int | None) -> None:
        super().__init__(dataset, seed)
        self._shares = dataset.shares
        self._orders = {name: PromptOrder(rows, seed) for name, rows in dataset.parts.items()}

    def __getitem__(self, number: int) -> Example:
        # Fewer than `number` prompts are due by this time, and the rest are counted off.
        time, half = max(0, number - len(self._shares)), Fraction(1, 2)
        drawn = {name: math.floor(time * share + half) for name, share in self._shares.items()}
        due = [((count + half) / self._shares[name], name, count) for name, count in drawn.items()]
        heapq.heapify(due)
        for _ in range(number - sum(drawn.values())):
            at, name, count = due[0]
            heapq.heapreplace(due, (at + 1 / self._shares[name], name, count + 1))
        _, name, count = due[0]
        return _of_part(name, self._orders[name][count])


def _of_part(name: str, example: Example) -> Example:
    return dataclasses.replace(example, origin=f"mix.{name}: {example.origin}", part=name)


def part_metrics(
    part: str, names: Collection[str], rewards: Sequence[float], completions: Sequence[Sequence[int]]
) -> dict[str, float]:
    """Of one group. A step has the means over its groups."""
    if not part:
        return {}
    metrics = {f"mix/{name}/share": float(name == part) for name in names}
    metrics[f"mix/{part}/mean_length"] = statistics.fmean(map(len, completions))
    if scored := [reward for reward in rewards if not math.isnan(reward)]:
        metrics[f"mix/{part}/reward"] = statistics.fmean(scored)
        metrics[f"mix/{part}/frac_reward_zero_std"] = float(min(scored) == max(scored))
    return metrics
