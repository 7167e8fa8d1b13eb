"""A simulation of ways to spend samples, on a linear policy that names one of seven classes. It runs no language model.

Each way is compared with plain GRPO by the work until 80% of plain GRPO's gain, as the median over seeds.
"""

import argparse
import itertools
import statistics
from dataclasses import dataclass

import numpy as np
from learn_results import Curve, cost_to_reach, target_of

CLASSES, FEATURES, HELD_OUT = 7, 48, 2000
GROUP, SAMPLES = 8, 128
# With it as many groups agree after 40 steps as on SNIPS.
RATE = 0.1
# The last is a ceiling: plain GRPO that pays nothing for the groups that agree.
WAYS = "plain", "stop early", "stop early, 12 for the rest", "history", "foresight"
# Of the visits to a prompt whose group has agreed once, twice, or more often in a row, the share that is not skipped.
VISITED = 1, 0.5, 0.25, 0.125


@dataclass(frozen=True)
class Work:
    """For a group's prompt and for each answer, in tokens of a forward pass. Groups that agree are not trained."""

    prompt: float
    sampling: float
    training: float

    def of(self, samples: int, is_trained: bool) -> float:
        return self.prompt + samples * self.sampling + is_trained * (2 * self.prompt + samples * self.training)


WORKS = {"4 tokens": Work(25, 4, 8), "200 tokens, slow to decode": Work(25, 600, 400)}


@dataclass(frozen=True)
class Problem:
    rows: int
    steps: int
    # The share of prompts that the policy always gets right, or always wrong, whatever it learns.
    settled: float = 0


PROBLEMS = {
    "one epoch": Problem(2000, 40),
    "five epochs": Problem(128, 40),
    "five epochs, 75% settled": Problem(256, 80, 0.75),
}


def draw_rows(rng: np.random.Generator, centres: np.ndarray, count: int, settled: float) -> tuple[np.ndarray, ...]:
    """Features, labels, and the starting policy's logits."""
    labels = rng.integers(CLASSES, size=count)
    features = (centres[labels] + 2.2 * rng.normal(size=(count, FEATURES))) / np.sqrt(FEATURES)
    lead = np.where(rng.random(count) < settled, rng.choice([-1000, 1000], count), 1.2)
    return features, labels, 1.5 * rng.normal(size=(count, CLASSES)) + lead[:, None] * np.eye(CLASSES)[labels]


def simulate(way: str, problem: Problem, rate: float, seed: int) -> Curve:
    rng, rows = np.random.default_rng(seed), problem.rows
    centres = rng.normal(size=(CLASSES, FEATURES))
    (features, labels, start), held_out = (draw_rows(rng, centres, n, problem.settled) for n in (rows, HELD_OUT))
    weights, mean, square = np.zeros((3, FEATURES, CLASSES))
    order = itertools.chain.from_iterable(rng.permutation(rows) for _ in itertools.count())
    agreed, spent, curve = np.zeros(rows, int), dict.fromkeys(WORKS, 0.0), []
    for step in range(1, problem.steps + 2):
        accuracy = np.mean((held_out[0] @ weights + held_out[2]).argmax(1) == held_out[1])
        curve.append({"reward": float(accuracy), **spent})
        gradient, left, flat = np.zeros_like(weights), SAMPLES, []
        while left > 0:
            row = next(order)
            if way == "history" and rng.random() >= VISITED[min(agreed[row], len(VISITED) - 1)]:
                continue
            logits = features[row] @ weights + start[row]
            odds = np.exp(logits - logits.max())
            odds /= odds.sum()
            answers = odds.cumsum()[:-1].searchsorted(rng.random(12 if "12" in way else GROUP))
            right = answers == labels[row]
            if way.startswith("stop early") and right[:4].sum() in (0, 4):
                answers, right = answers[:4], right[:4]
            differs, left = 0 < right.sum() < len(right), left - len(right)
            agreed[row] = 0 if differs else agreed[row] + 1
            flat.append(not differs)
            if differs or way != "foresight":
                spent = {name: spent[name] + work.of(len(right), differs) for name, work in WORKS.items()}
            if differs:
                gradient += np.outer(features[row], np.bincount(answers, (right - right.mean()) / right.std(), CLASSES))
        curve[-1]["agreeing"] = statistics.fmean(flat)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        weights = weights + rate * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--rate", type=float, default=RATE)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    arguments = parser.parse_args()
    print(f"| Problem | Way | Final | Agreeing at the end | {' | '.join(WORKS)} |")
    for name in arguments.problems:
        costs = {}
        for way in WAYS:
            curves = [simulate(way, PROBLEMS[name], arguments.rate, seed) for seed in range(arguments.seeds)]
            if way == "plain":
                targets = [target_of([curve]) for curve in curves]
            costs[way] = {w: np.array([*map(cost_to_reach, curves, targets, itertools.repeat(w))]) for w in WORKS}
            sooner = (f"{np.median(costs['plain'][work] / costs[way][work]):.2f}" for work in WORKS)
            final, flat = (statistics.fmean(curve[-1][key] for curve in curves) for key in ("reward", "agreeing"))
            print(f"| {name} | {way} | {final:.3f} | {flat:.0%} | {' | '.join(sooner)} |", flush=True)


if __name__ == "__main__":
    main()
