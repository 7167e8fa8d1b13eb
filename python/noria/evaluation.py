"""The greedy answers of one version to the held-out prompts, and their scores."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from noria.rewards import Answers
from noria.scoring import Scores


@dataclass(frozen=True)
class Evaluation:
    step: int
    # One completion each.
    results: list[tuple[Answers, Scores]]

    @property
    def reward(self) -> float:
        return _mean_of_scored(scores.totals[0] for _, scores in self.results)

    def metrics(self) -> dict[str, float]:
        record = {
            "eval/reward": self.reward,
            "eval/completions/mean_length": statistics.fmean(len(answers.tokens[0]) for answers, _ in self.results),
        }
        for name in self.results[0][1].by_function:
            record[f"eval/rewards/{name}"] = _mean_of_scored(scores.by_function[name][0] for _, scores in self.results)
        return record

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "step": self.step,
                "prompt": answers.example.prompt,
                "completion": answers.texts[0],
                "reward": None if math.isnan(scores.totals[0]) else scores.totals[0],
            }
            for answers, scores in self.results
        ]


def _mean_of_scored(values: Iterable[float]) -> float:
    scored = [value for value in values if not math.isnan(value)]
    return statistics.fmean(scored) if scored else math.nan
