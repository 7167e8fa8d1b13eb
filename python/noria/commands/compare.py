"""`noria compare`."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from noria import _core
from noria._core import BadInput
from noria.commands.doctor import MOST, AsJson
from noria.report.run_log import RunLog, read_run

# The settings that change what is learned, and not only how fast.
_RECIPE = (
    "model dataset eval_dataset reward_funcs chat_template_kwargs num_generations max_completion_length temperature "
    "use_peft lora_r lora_alpha lora_target_modules use_rslora epsilon epsilon_high learning_rate lr_scheduler_type "
    "warmup_steps adam_beta1 adam_beta2 adam_epsilon weight_decay max_grad_norm max_staleness weight_sync_steps "
    "reward_weights agent environment_factory tools reply_tool max_tool_calling_iterations max_episode_tokens "
    "mix dataset_options dataset_size eval_dataset_size "
    "system_prompt prompt_as_chat prompt_column answer_column dataset_config shuffle_dataset dataset_train_split "
    "dataset_test_split loss_type importance_sampling_level scale_rewards beta use_bias_correction_kl "
    "unbiased_reward_std completion_spans_turns"
)


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN RUN...", help="Run folders or TRL's logs.")],
    as_json: AsJson = False,
    price: Annotated[float | None, typer.Option(min=0, help="For an hour of one device.")] = None,
    replica_price: Annotated[float | None, typer.Option(min=0, help="For a replica's device, if it differs.")] = None,
    replicas: Annotated[
        list[int] | None, typer.Option(min=1, max=MOST, metavar="N", help="Once for all runs, or once for each.")
    ] = None,
    trainer_devices: Annotated[
        list[int] | None,
        typer.Option(min=1, max=MOST, metavar="N", help="Likewise. The default is a run's ranks, or 1."),
    ] = None,
    target_reward: Annotated[float | None, typer.Option(help="The default is the lowest final reward.")] = None,
) -> None:
    """Compare runs by time, cost and reward, and say where they are not like for like.

    Example: noria compare first.jsonl second.jsonl --replicas 2 --replicas 3 --trainer-devices 2 --price 5
    """
    if len(runs) < 2:
        raise BadInput("give at least two runs to compare")
    if price is None and replica_price is not None:
        raise BadInput("--replica-price needs --price too, for the trainer")
    counts = _for_each(runs, replicas, "--replicas")
    logs = [read_run(run, replicas=count) for run, count in zip(runs, counts, strict=True)]
    devices = _for_each(runs, trainer_devices, "--trainer-devices")
    found = _core.compare(
        [_compared(log, count or _ranks(log)) for log, count in zip(logs, devices, strict=True)],
        *(
            math.nan if n is None else n
            for n in (price, price if replica_price is None else replica_price, target_reward)
        ),
    )
    totals = found.runs
    notes = [
        f"Device-hours and cost need the number of replicas of {log.name}: give --replicas."
        for log, run in zip(logs, totals, strict=True)
        if "wall_s" in run and "device_hours" not in run
    ]
    notes += [f"{log.name} holds no steps." for log, run in zip(logs, totals, strict=True) if not run]
    if as_json:
        result = {
            "runs": [{"name": log.name, **run} for log, run in zip(logs, totals, strict=True)],
            "target_reward": found.target_reward if math.isfinite(found.target_reward) else None,
            "like_for_like": found.like_for_like,
            "differences": found.differences,
            "findings": found.findings + notes,
        }
        print(json.dumps(result, indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(_table(logs, totals, found.target_reward))
    for lines in filter(None, [found.differences, found.findings, notes]):
        console.print("\n" + "\n".join(lines), soft_wrap=True)


def _for_each(runs: Sequence[Path], given: list[int] | None, flag: str) -> Sequence[int | None]:
    if not given:
        return [None] * len(runs)
    if len(given) not in (1, len(runs)):
        raise BadInput(f"{flag} is given {len(given)} times for {len(runs)} runs; give it once, or once for each")
    return given * (len(runs) // len(given))


def _setting(key: str, value: object) -> str:
    """Code goes by its file's name, since each machine keeps it in another folder."""
    text = json.dumps(value)
    return re.sub(r'[^"]*/', "", text) if key in ("reward_funcs", "agent", "environment_factory", "tools") else text


def _ranks(log: RunLog) -> int:
    return max((int(ranks) for _, ranks in log.series("batch/ranks") if 1 <= ranks < 2**31), default=1)


def _compared(log: RunLog, trainer_devices: int) -> _core.ComparedRun:
    recipe = {key: _setting(key, log.config[key]) for key in _RECIPE.split() if key in log.config}
    return _core.ComparedRun(
        log.name.encode(errors="replace").decode(), log.history, log.setup, trainer_devices, recipe
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min" if seconds > 600 else f"{seconds:.0f} s"


def _table(logs: Sequence[RunLog], totals: Sequence[Mapping[str, float]], target: float) -> Table:
    count, short, money = "{:,.0f}".format, "{:.3g}".format, "{:,.2f}".format
    lines: dict[str, tuple[str, Callable[[float], str]]] = {
        "steps": ("Steps", count),
        "wall_s": ("Wall time", _duration),
        "samples": ("Samples trained", count),
        "tokens": ("Tokens trained", count),
        "replicas": ("Replicas", short),
        "device_hours": ("Device-hours", short),
        "cost": ("Cost", money),
        "staleness": ("Mean staleness", short),
        "reward": ("Final reward", "{:.3f}".format),
        "reward_margin": ("  95% interval", "± {:.3f}".format),
        "eval_reward": ("Held-out reward", "{:.3f}".format),
        "target_s": (f"Time to reward {target:.3g}", _duration),
        "target_device_hours": ("  Device-hours", short),
        "target_cost": ("  Cost", money),
    }
    table = Table("", box=None, pad_edge=False)
    for log in logs:
        table.add_column(log.name, justify="right", overflow="fold")
    for key, (title, show) in lines.items():
        absent = "not reached" if key == "target_s" else "-"
        if any(key in run for run in totals) or (key == "target_s" and math.isfinite(target)):
            table.add_row(title, *(show(run[key]) if key in run else absent for run in totals))
    return table
