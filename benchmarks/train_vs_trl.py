"""Samples a second of LoRA GRPO, end to end: `noria train` beside TRL's GRPOTrainer and AsyncGRPOTrainer.

All get the same cores, model, prompts, completion lengths and adapter shape. Every completion has a non-zero advantage,
and the prompts share no prefix, so no side can skip a sample. A side that is left out keeps its earlier figures.
"""

import argparse
import functools
import tempfile
import time
import tomllib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cpu_profile
import workloads
from flop_floor import needed_flops, plain_product_rates
from model_folders import SMALL, make_model
from noria_side import time_noria
from servers import replica
from trl_peer import ALLOCATOR, OPTIONS, time_trl
from workloads import HAS_BF16, WORKLOADS, Workload, in_fresh_process, record, recorded, recorded_sides

Figures = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    noria_steps: int
    async_steps: int
    # The fastest that were found. bf16 is added if the CPU has it.
    trl_setting: str
    async_row_groups: int


PLANS = {
    "short": Plan(8, 4, "16,static,compiled" if HAS_BF16 else "16,static", 4),
    "long_prompt": Plan(2, 2, "4,static", 2),
    "long_completion": Plan(1, 1, "4,static", 1),
    "uneven": Plan(1, 1, "2,continuous", 1),
    "moe": Plan(2, 0, "16,static,grouped experts", 0),
    "hybrid": Plan(3, 0, "16,static", 0),
}
DENSE = [name for name, workload in WORKLOADS.items() if workload.model == "dense"]
SIDES = ("noria", "floor", "async", "trl")


def run_noria(model: Path, workload: Workload, steps: int, bf16: bool, arguments: argparse.Namespace) -> Figures:
    with cpu_profile.recording() if arguments.profile else nullcontext():
        figures = time_noria(model, workload, steps, bf16, tomllib.loads("\n".join(arguments.set)))
    timed = figures.pop("timed")
    if arguments.profile:
        cpu_profile.show(**timed)
    return figures


def run_floor(model: Path, workload: Workload, bf16: bool, small: bool) -> Figures:
    dtype = "bfloat16" if bf16 else "float32"
    rates = in_fresh_process(plain_product_rates, dtype, 1 if small else 30, environment=ALLOCATOR)
    best = max(rates, key=rates.get)
    return {"step_s": needed_flops(model, workload) / rates[best], "product": best, "gflops": rates[best] / 1e9}


def run_trl(model: Path, workload: Workload, settings: list[str], steps: int) -> Figures:
    tried = {each: in_fresh_process(time_trl, model, workload, each, steps, environment=ALLOCATOR) for each in settings}
    best = min(tried, key=lambda setting: tried[setting]["step_s"])
    return tried[best] | {"step_s_by_setting": {setting: round(tried[setting]["step_s"], 2) for setting in tried}}


def _time_trl_async(*arguments: Any) -> Figures:
    from trl_async_peer import time_trl_async

    return time_trl_async(*arguments)


def run_async(model: Path, workload: Workload, row_groups: int, steps: int) -> Figures:
    with replica(model, workload, HAS_BF16) as url:
        return in_fresh_process(
            _time_trl_async, model, workload, url, row_groups, steps, HAS_BF16, environment=ALLOCATOR
        )


def runs(name: str, model: Path, workload: Workload, arguments: argparse.Namespace) -> dict[str, Callable[[], Figures]]:
    """By the side's name. Where the CPU has bf16, the floor is also taken in fp32."""
    plan, steps, found = PLANS[name], arguments.steps, {}
    for suffix, bf16 in ({"": HAS_BF16} | ({"_fp32": False} if HAS_BF16 and name == "short" else {})).items():
        found["noria" + suffix] = functools.partial(
            run_noria, model, workload, steps or plan.noria_steps, bf16, arguments
        )
        if name == "short":
            found["floor" + suffix] = functools.partial(run_floor, model, workload, bf16, arguments.small)
    if name in DENSE:
        row_groups = arguments.async_row_groups or plan.async_row_groups
        found["async"] = functools.partial(run_async, model, workload, row_groups, steps or plan.async_steps)
    settings = arguments.trl or [plan.trl_setting + (",bf16" if HAS_BF16 else "")]
    found["trl"] = functools.partial(run_trl, model, workload, settings, steps or 1)
    return {side: run for side, run in found.items() if side.removesuffix("_fp32") in arguments.sides}


def ratios(name: str, sides: dict[str, Figures]) -> dict[str, float]:
    sizes = {side: sides[side]["adapter_weights"] for side in ("noria", "async", "trl") if side in sides}
    assert len(set(sizes.values())) <= 1, f"the adapters differ in their weights: {sizes}"
    fp32 = "_fp32" if HAS_BF16 else ""
    pairs = {
        f"train_{name}": ("trl", "noria"),
        f"train_{name}_vs_trl_async": ("async", "noria"),
        "flop_floor": ("floor", "noria"),
        "flop_floor_fp32": ("floor" + fp32, "noria" + fp32),
    }
    return {key: sides[a]["step_s"] / sides[b]["step_s"] for key, (a, b) in pairs.items() if a in sides and b in sides}


def compare(name: str, model: Path, arguments: argparse.Namespace) -> None:
    workload = WORKLOADS[name].shrunk() if arguments.small else WORKLOADS[name]
    print(f"{name}: {workload}", flush=True)
    key = f"train_{name}"
    sides = recorded_sides(key, workload)
    for side, run in runs(name, model, workload, arguments).items():
        start, figures = time.monotonic(), run()
        text = ", ".join(
            f"{k} {round(value, 2) if isinstance(value, float) else value}" for k, value in figures.items()
        )
        rate = workload.samples / figures["step_s"]
        print(f"  {side:<11}{rate:6.2f} samples/s; {text}; took {time.monotonic() - start:.0f} s", flush=True)
        sides[side] = figures | {"at": time.strftime("%F %T")}
        record({}, **{key: sides})
    record(ratios(name, sides))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--steps", type=int, help="For every side")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=TOML", help="A setting of Noria's run")
    parser.add_argument("--trl", nargs="+", metavar="SETTING", help=f"Such as 8 or 16,{','.join(OPTIONS)}")
    parser.add_argument("--async-row-groups", type=int, help="Groups in a micro-batch of AsyncGRPOTrainer")
    parser.add_argument("--profile", action="store_true", help="Show where Noria's steps spend their time")
    parser.add_argument("--small", action="store_true", help="Tiny models and lengths, to try the script")
    arguments = parser.parse_args()
    if arguments.small:
        workloads.RESULTS = workloads.RESULTS.with_stem("bench-small")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.only:
            kind = WORKLOADS[name].model
            if not (model := Path(scratch, kind)).exists():
                in_fresh_process(make_model, model, kind, SMALL[kind] if arguments.small else None)
            compare(name, model, arguments)
    against_async = [recorded()["ratios"].get(f"train_{name}_vs_trl_async") for name in DENSE]
    if all(against_async):
        record({"train_vs_trl_async": min(against_async)})


if __name__ == "__main__":
    main()
