"""Generated tokens to the target: distilling from a larger model that GRPO has trained, against plain GRPO.

DATA has the folder snips. It shares its runs of plain GRPO, and the file that lets it resume, with learn.py.
"""

import argparse
import functools
import hashlib
import shutil
from dataclasses import replace

from learn import SEEDS, TUNING_SEED, add_common_flags, curves_of, scale_of
from learn_results import HEADER, Case, Store, as_row, summarize, target_of
from learn_run import run_case
from learn_tasks import TASKS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_flags(parser)
    parser.add_argument("--task", choices=TASKS, default="snips")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments = parser.parse_args()
    task, scale = arguments.task, scale_of(arguments)
    run = functools.partial(run_case, data=arguments.data.resolve())

    teacher = Case(task, "noria", TUNING_SEED, None, replace(scale, model=arguments.teacher))
    adapter = arguments.results.resolve().with_name(f"teacher-{hashlib.sha256(repr(teacher).encode()).hexdigest()[:8]}")
    adapter.parent.mkdir(parents=True, exist_ok=True)
    if not Store(arguments.results, None).result(teacher):
        shutil.rmtree(adapter, ignore_errors=True)
    last = Store(arguments.results, functools.partial(run, keep=adapter)).curve(teacher)[-1]

    store, settings = Store(arguments.results, run), {"objective": "distill", "teacher_model": str(adapter)}
    sides = {
        "plain": curves_of(store, task, "plain", scale, arguments.rates, {})[1],
        "distill": [store.curve(Case(task, "distill", seed, None, scale, settings)) for seed in SEEDS],
    }
    print(f"\nThe teacher has a reward of {last['reward']:.3f}, after {last['tokens']:,.0f} tokens of its own.")
    if (target := target_of(sides["plain"])) is None:
        raise SystemExit("plain GRPO has not gained, so there is no target")
    rows = (as_row(side, summarize(curves, target)) for side, curves in sides.items())
    print(f"{task}, with a target of {target:.3f}\n", HEADER, *rows, sep="\n")


if __name__ == "__main__":
    main()
