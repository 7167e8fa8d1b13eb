"""`log_completions`: a step's completions on the terminal, in a Parquet file and in the trackers that have tables."""

import importlib
import json
from pathlib import Path
from typing import Any

import datasets
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from noria.grpo.config import GRPOConfig
from noria.grpo.metrics import advantages
from noria.task.data import as_text
from noria.task.evaluation import Results


def log_completions(groups: Results, step: int, args: GRPOConfig) -> None:
    rows = _rows(groups, step, args)
    names = dict.fromkeys(name for row in rows for name in row)
    table = datasets.Dataset.from_dict({name: _of_one_type([row.get(name) for row in rows]) for name in names})
    (folder := Path(args.output_dir, "completions")).mkdir(exist_ok=True)
    frame = table.to_pandas()
    frame.to_parquet(folder / f"completions_{step:05d}.parquet")
    if args.log_unique_prompts:
        frame = frame.drop_duplicates("prompt")
    for tracker in map(importlib.import_module, {"wandb", "trackio"} & set(args.report_to)):
        tracker.log({"completions": tracker.Table(dataframe=frame)})
    if shown := rows[: args.num_completions_to_print]:
        _show(shown, [name for name in names if name != "step"], step)


def _rows(groups: Results, step: int, args: GRPOConfig) -> list[dict[str, Any]]:
    return [
        {"step": step, "prompt": as_text(answers.prompt), "completion": answers.texts[place]}
        | {name: values[place] for name, values in scores.by_function.items()}
        | scores.extra_of(place).get("extra", {})
        | {"advantage": advantage}
        for answers, scores in groups
        for place, advantage in enumerate(advantages(scores.totals, args))
    ]


def _of_one_type(values: list[Any]) -> list[Any]:
    """A column of `log_extra` may mix text and numbers, which Parquet cannot hold."""
    is_mixed = len({isinstance(value, str | bool) and type(value) for value in values if value is not None}) > 1
    return list(map(json.dumps, values)) if is_mixed else values


def _show(rows: list[dict[str, Any]], names: list[str], step: int) -> None:
    table = Table(*(Column(Text(name), overflow="fold") for name in names), title=f"Step {step}", show_lines=True)
    for row in rows:
        table.add_row(*(Text(_printable(row.get(name))) for name in names))
    Console().print(table)


def _printable(value: Any) -> str:
    """So that no text can steer the terminal."""
    text = f"{value:.2f}" if isinstance(value, float) else str(value)
    return "".join(each if each.isprintable() or each == "\n" else "\ufffd" for each in text)
