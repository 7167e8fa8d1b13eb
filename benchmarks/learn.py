"""Held-out reward against seconds and generated tokens: Noria's defaults, plain GRPO in Noria, and TRL's two trainers.

DATA has the folders snips and banking77. Each run is added to a file, and one that is there is not run again.
"""

import argparse
import functools
import tomllib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import workloads
from learn_results import (
    HEADER,
    Case,
    Curve,
    Scale,
    Store,
    as_row,
    best_rate,
    geometric_mean,
    summarize,
    target_of,
    times_sooner,
)
from learn_run import run_case
from learn_tasks import TASKS

TUNING_SEED, SEEDS, RATES = 0, (1, 2, 3), (1e-4, 3e-4, 1e-3)
# Quickest first. `noria` alone keeps its default rate, and the slower of TRL's trainers gets one seed.
SIDES = {"plain": SEEDS, "noria": SEEDS, "trl_async": SEEDS, "trl_sync": SEEDS[:1]}
PEERS = {"reward_time_vs_plain": ["plain"], "reward_time_vs_trl": ["trl_async", "trl_sync"]}
# It is plain GRPO too, and is compared with that token for token. Tuning it would take three hours.
RATE_FROM = {"trl_sync": "plain"}
# Whatever the defaults become.
PLAIN = {"loss_type": "dapo", "num_generations": 8, "scale_rewards": "group", "max_staleness": 4}


def curves_of(
    store: Store, task: str, side: str, scale: Scale, rates: Sequence[float], changes: Mapping[str, Any]
) -> tuple[float | None, list[Curve]] | None:
    """The side's rate and a curve for each seed, or None while a run is missing. `changes` are to Noria's defaults."""
    settings = defaultdict(dict, plain=PLAIN, noria=changes)
    rate = None if side == "noria" else rates[0]
    if rate and len(rates) > 1:
        tuned = RATE_FROM.get(side, side)
        tried = {}
        # From the highest down, until one is worse than the one before it.
        for each in sorted(rates, reverse=True):
            tried[each] = store.curve(Case(TASKS[task].tuned_on, tuned, TUNING_SEED, each, scale, settings[tuned]))
            if not tried[each]:
                return None
            if (rate := best_rate(tried)) != each:
                break
    curves = [store.curve(Case(task, side, seed, rate, scale, settings[side])) for seed in SIDES[side]]
    return (rate, curves) if all(curves) else None


def compare(store: Store, scale: Scale, rates: Sequence[float], changes: Mapping[str, Any]) -> dict[str, Any]:
    """For each task whose plain runs are all there and have gained: its `target`, `sides` and `ratios`."""
    tasks = {}
    for task in TASKS:
        runs = {side: found for side in SIDES if (found := curves_of(store, task, side, scale, rates, changes))}
        if "plain" not in runs or (target := target_of(runs["plain"][1])) is None:
            continue
        sides = {side: summarize(each, target) | {"rate": rate, "curves": each} for side, (rate, each) in runs.items()}
        ratios = {
            name: times_sooner(sides["noria"], [sides[peer] for peer in peers])
            for name, peers in PEERS.items()
            if sides.keys() >= {"noria", *peers}
        }
        tasks[task] = {"target": target, "sides": sides, "ratios": ratios}
    return tasks


def overall(tasks: Mapping[str, Any]) -> dict[str, float]:
    """Only those ratios that every task has."""
    each = {name: [task["ratios"][name] for task in tasks.values() if name in task["ratios"]] for name in PEERS}
    return {name: geometric_mean(ratios) for name, ratios in each.items() if len(ratios) == len(TASKS)}


def add_common_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--results", type=Path, default=Path("build/learn.jsonl"))
    parser.add_argument("--rates", type=float, nargs="+", default=RATES, help="Of several, the best is chosen")
    for name, default in asdict(Scale()).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=str if name == "model" else int, default=default)


def scale_of(arguments: argparse.Namespace) -> Scale:
    return Scale(**{each.name: getattr(arguments, each.name) for each in fields(Scale)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_flags(parser)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="Run only these")
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=list(SIDES), help="With none it only reports")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=TOML", help="For the side `noria`")
    arguments = parser.parse_args()
    plan = scale_of(arguments), tuple(arguments.rates), tomllib.loads("\n".join(arguments.set))
    store = Store(arguments.results, functools.partial(run_case, data=arguments.data.resolve()))
    for side in arguments.sides:
        for task in arguments.tasks:
            curves_of(store, task, side, *plan)

    tasks = compare(Store(arguments.results, None), *plan)
    for name, task in tasks.items():
        rows = (as_row(f"{side} at {each['rate'] or 'its default'}", each) for side, each in task["sides"].items())
        print(f"\n{name}, with a target of {task['target']:.3f}\n", HEADER, *rows, "", sep="\n")
        print(*(f"{key} = {ratio:.2f} on {name}" for key, ratio in task["ratios"].items()), sep="\n")
    ratios = overall(tasks)
    for name in PEERS.keys() - ratios.keys():
        print(f"there is no {name} yet: runs are missing, or plain GRPO has not gained on every task")
    if plan != (Scale(), RATES, {}):
        workloads.RESULTS = workloads.RESULTS.with_stem("bench-small")
    workloads.record(ratios, learn=tasks)


if __name__ == "__main__":
    main()
