"""A simulation of ways to spend samples, on a linear policy that names one of seven classes. It runs no language model.

Each way is compared with plain GRPO by the work until 80% of plain GRPO's gain, as the median over seeds.
"""

import argparse
import itertools
import statistics
from collections import deque
from dataclasses import dataclass

import numpy as np
from learn_results import Curve, cost_to_reach, target_of

CLASSES, FEATURES, HELD_OUT = 7, 48, 2000
GROUP, SAMPLES, FIRST = 8, 128, 4
# With it, and fresh samples, as many groups agree after 40 steps as on SNIPS.
RATE = 0.1
# Of the visits to a prompt whose group has agreed once, twice, or more often in a row, the share that is not skipped.
VISITED = 1, 0.5, 0.25, 0.125
# The bounds of a ratio are those of TRL's async trainer.
CLIP, MASK = (0.8, 1.2), (0.5, 5.0)


@dataclass(frozen=True)
class Way:
    # A group ends after its first answers if those agree.
    stops_early: bool = False
    group: int = GROUP
    uses_history: bool = False
    # Only groups with a signal count towards a step.
    refills: bool = False
    pays_for_agreeing: bool = True
    masks_ratios: bool = False
    staleness: int = 2


WAYS = {
    "Plain GRPO": Way(),
    "Stop early": Way(stops_early=True),
    "Stop early, and 12 samples for the rest": Way(stops_early=True, group=12),
    "Draw by history": Way(uses_history=True),
    "Refill": Way(refills=True),
    "Ceiling: groups that agree are free": Way(pays_for_agreeing=False),
    "Masked ratios": Way(masks_ratios=True),
    "Ceiling: nothing is stale": Way(staleness=0),
}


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


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()


def logit_gradient(
    way: Way, policy: np.ndarray, sampler: np.ndarray, answers: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """Of one group's objective."""
    advantages, ratios = (right - right.mean()) / right.std(), policy[answers] / sampler[answers]
    if way.masks_ratios:
        counts = (ratios >= MASK[0]) & (ratios <= MASK[1])
    else:
        counts = np.where(advantages > 0, ratios <= CLIP[1], ratios >= CLIP[0])
    scores = np.eye(CLASSES)[answers] - policy
    return (advantages * ratios * counts) @ scores


def simulate(way: Way, problem: Problem, rate: float, seed: int) -> Curve:
    rng, rows = np.random.default_rng(seed), problem.rows
    centres = rng.normal(size=(CLASSES, FEATURES))
    (features, labels, start), held_out = (draw_rows(rng, centres, n, problem.settled) for n in (rows, HELD_OUT))
    weights, mean, square = np.zeros((3, FEATURES, CLASSES))
    versions = deque([weights], maxlen=way.staleness + 1)
    order = itertools.chain.from_iterable(rng.permutation(rows) for _ in itertools.count())
    agreed, spent, curve = np.zeros(rows, int), dict.fromkeys(WORKS, 0.0), []
    for step in range(1, problem.steps + 2):
        accuracy = np.mean((held_out[0] @ weights + held_out[2]).argmax(1) == held_out[1])
        curve.append({"reward": float(accuracy), **spent})
        gradient, left = np.zeros_like(weights), SAMPLES
        # A step that refills gives up after a pass over the rows.
        for row in itertools.islice(order, rows):
            if way.uses_history and rng.random() >= VISITED[min(agreed[row], len(VISITED) - 1)]:
                continue
            sampler = softmax(features[row] @ versions[0] + start[row])
            answers = sampler.cumsum()[:-1].searchsorted(rng.random(way.group))
            right = answers == labels[row]
            if way.stops_early and right[:FIRST].sum() in (0, FIRST):
                answers, right = answers[:FIRST], right[:FIRST]
            differs = 0 < right.sum() < len(right)
            agreed[row] = 0 if differs else agreed[row] + 1
            if differs or way.pays_for_agreeing:
                spent = {name: spent[name] + work.of(len(right), differs) for name, work in WORKS.items()}
            if differs:
                policy = softmax(features[row] @ weights + start[row])
                gradient += np.outer(features[row], logit_gradient(way, policy, sampler, answers, right))
            left -= len(right) if differs or not way.refills else 0
            if left <= 0:
                break
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        weights = weights + rate * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        versions.append(weights)
    return curve


def median_speedup(plain: list[Curve], curves: list[Curve], work: str) -> float:
    """Each seed has a problem, and so a target, of its own."""
    speedups = []
    for theirs, own in zip(plain, curves, strict=True):
        target = target_of([theirs])
        speedups.append(cost_to_reach(theirs, target, work) / cost_to_reach(own, target, work))
    return statistics.median(speedups)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--rate", type=float, default=RATE)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    arguments = parser.parse_args()
    print(f"| Problem | Way | Final | {' | '.join(WORKS)} |")
    for name in arguments.problems:
        runs = {
            title: [simulate(way, PROBLEMS[name], arguments.rate, seed) for seed in range(arguments.seeds)]
            for title, way in WAYS.items()
        }
        for title, curves in runs.items():
            sooner = (f"{median_speedup(runs['Plain GRPO'], curves, work):.2f}" for work in WORKS)
            final = statistics.fmean(curve[-1]["reward"] for curve in curves)
            print(f"| {name} | {title} | {final:.3f} | {' | '.join(sooner)} |", flush=True)


if __name__ == "__main__":
    main()
