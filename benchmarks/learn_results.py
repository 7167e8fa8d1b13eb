"""The stored runs of the learning benchmarks, and the figures that follow from their curves."""

import itertools
import json
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from workloads import MODEL

# Of plain GRPO's gain.
TARGET_SHARE = 0.8

# A `step`, the `seconds` of training and the generated `tokens` up to it, and its weights' held-out `reward`.
Curve = list[dict[str, float]]


@dataclass(frozen=True)
class Scale:
    model: str = MODEL
    steps: int = 40
    samples: int = 64
    eval_steps: int = 8
    cap_s: float = 1800
    # Only the first so many rows.
    train_rows: int | None = None
    held_out_rows: int | None = None


@dataclass(frozen=True)
class Case:
    task: str
    side: str
    seed: int
    # None is the trainer's default.
    rate: float | None = None
    scale: Scale = Scale()
    # Of Noria's.
    settings: Mapping[str, Any] = field(default_factory=dict)


class Store:
    """One line for each finished run, with its `case`, `curve`, `host` and `calibration_s`."""

    def __init__(self, file: Path, run: Callable[[Case], dict[str, Any]] | None) -> None:
        """With no `run`, it only gives what is stored."""
        self._file, self._run = file, run
        text = file.read_text() if file.exists() else ""
        # A line that was cut is of a run that did not finish.
        self._whole = text[: text.rfind("\n") + 1]
        self._results = list(map(json.loads, self._whole.splitlines()))

    def result(self, case: Case) -> dict[str, Any] | None:
        found = next((result for result in self._results if result["case"] == asdict(case)), None)
        if found or not self._run:
            return found
        self._results.append({"case": asdict(case)} | self._run(case))
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._whole += json.dumps(self._results[-1]) + "\n"
        (partial := self._file.with_suffix(".partial")).write_text(self._whole)
        partial.replace(self._file)
        return self._results[-1]

    def curve(self, case: Case) -> Curve | None:
        """In the seconds of the first run's host, by each host's median calibration."""
        if not (result := self.result(case)):
            return None
        speed = self._calibration_s(self._results[0]["host"]) / self._calibration_s(result["host"])
        return [point | {"seconds": point["seconds"] * speed} for point in result["curve"]]

    def _calibration_s(self, host: str) -> float:
        return statistics.median(result["calibration_s"] for result in self._results if result["host"] == host)


def best_rate(curves: Mapping[float, Curve]) -> float:
    """By the mean reward over the run, which counts both how soon and how far it rises."""
    return max(curves, key=lambda rate: statistics.fmean(point["reward"] for point in curves[rate][1:] or curves[rate]))


def target_of(plain: Sequence[Curve]) -> float | None:
    """None if they have gained nothing."""
    start, end = (statistics.median(curve[place]["reward"] for curve in plain) for place in (0, -1))
    return start + TARGET_SHARE * (end - start) if end > start else None


def cost_to_reach(curve: Curve, target: float, cost: str) -> float:
    """Where the line between two evaluations first gets there, or infinity."""
    if curve[0]["reward"] >= target:
        return curve[0][cost]
    for before, after in itertools.pairwise(curve):
        if after["reward"] >= target:
            share = (target - before["reward"]) / (after["reward"] - before["reward"])
            return before[cost] + share * (after[cost] - before[cost])
    return math.inf


def _spread(values: Sequence[float]) -> dict[str, float | None]:
    """None is never."""
    figures = {"median": statistics.median(values), "least": min(values), "most": max(values)}
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}


def summarize(curves: Sequence[Curve], target: float) -> dict[str, Any]:
    """Over one side's seeds. In `seconds_at_least`, a run that never gets there counts with its whole length."""
    costs = {cost: [cost_to_reach(curve, target, cost) for curve in curves] for cost in ("seconds", "tokens")}
    bounds = [min(seconds, curve[-1]["seconds"]) for seconds, curve in zip(costs["seconds"], curves, strict=True)]
    return {cost: _spread(values) for cost, values in costs.items()} | {
        "seconds_at_least": statistics.median(bounds),
        "final_reward": _spread([curve[-1]["reward"] for curve in curves]),
        "seeds": len(curves),
    }


def times_sooner(own: Mapping[str, Any], peers: Sequence[Mapping[str, Any]]) -> float:
    """Than the fastest peer. It is 0 if `own` never gets there, and a lower bound if that peer does not."""
    seconds = own["seconds"]["median"]
    return min(peer["seconds_at_least"] for peer in peers) / seconds if seconds else 0.0


def geometric_mean(values: Sequence[float]) -> float:
    return math.prod(values) ** (1 / len(values))


def as_row(name: str, summary: Mapping[str, Any]) -> str:
    def cell(key: str, form: str) -> str:
        return "{} ({} to {})".format(*("never" if x is None else format(x, form) for x in summary[key].values()))

    cells = [name, str(summary["seeds"]), cell("seconds", ".0f"), cell("tokens", ",.0f"), cell("final_reward", ".3f")]
    return f"| {' | '.join(cells)} |"


HEADER = "| Side | Seeds | Seconds to the target | Tokens to the target | Final reward |\n|---|---:|---|---|---|"
