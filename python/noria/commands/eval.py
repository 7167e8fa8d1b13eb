"""`noria eval`."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from noria._core import BadInput
from noria.commands.pull import Step
from noria.commands.train import Overrides, RunFile

if TYPE_CHECKING:
    from noria.config.settings import Config


def evaluate(
    run_file: RunFile,
    version: Annotated[
        int | None, typer.Option(min=0, max=2**62, metavar="N", help="By default the newest. 0 is the base model.")
    ] = None,
    step: Step = None,
    samples: Annotated[int, typer.Option(min=1, max=1024, help="Answers to each prompt, the largest k of pass@k.")] = 1,
    temperature: Annotated[
        float | None, typer.Option(min=0, max=2, help="By default 0 for one sample, and the run's for more.")
    ] = None,
    threshold: Annotated[float, typer.Option(help="An answer passes with this reward or more.")] = 1.0,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a published version on the run's eval_dataset, with 95% confidence intervals.

    Example: noria eval examples/quickstart/run.toml --samples 8
    """
    from noria.config.file import load_config
    from noria.task.inputs import open_inputs

    config = load_config(run_file, overrides or ())
    # The training rows and trackers play no part, and need not be on this machine.
    changes = {name: _only_held_out(part) for name, part in config.parts().items()}
    if not any(changes.values()):
        raise BadInput(f"{run_file} has no eval_dataset; give one there, or with --set eval_dataset=FILE")
    if temperature is None:
        temperature = 0.0 if samples == 1 else config.temperature
    mix = {name: part.model_copy(update=changes[name]) for name, part in config.mix.items() if changes[name]}
    inputs = open_inputs(config.model_copy(update=changes.get("", {}) | {"mix": mix, "report_to": []}))
    if not (inputs.rewards or inputs.episodes):
        raise BadInput(f"{run_file} has no reward_funcs to score answers with; give some with --set reward_funcs=NAME")
    if not inputs.held_out:
        raise BadInput(f"{run_file} holds out no rows; see eval_dataset_size")
    print(*(f"{note}\n" for note in inputs.notes if "held-out" in note), sep="", end="", file=sys.stderr)

    from noria.run.evaluate import evaluate_version, summarize
    from noria.task.evaluation import by_part

    found, results = evaluate_version(inputs, version, step, samples, temperature)
    summary = summarize(results, samples, threshold)
    parts = {name: summarize(own, samples, threshold) for name, own in by_part(results).items()}
    if as_json:
        summary |= {"mix": parts} if parts else {}
        print(
            json.dumps({"version": found.version, "step": found.step, "temperature": temperature} | summary, indent=2)
        )
        return
    print(f"{found}: {summary['prompts']} prompts, {samples} answers each at temperature {temperature:g}")
    _print_figures(summary)
    for name, own in parts.items():
        print(f"{name}: {own['prompts']} prompts")
        _print_figures(own)


def _only_held_out(config: "Config") -> dict[str, Any]:
    """The settings that make a task's held-out rows its only ones. Empty if it has none."""
    from noria.config.settings import generated_by

    if generated_by(config.dataset)[0]:
        return {"dataset": config.dataset} if config.eval_dataset != "" else {}
    return (
        {"dataset": config.eval_dataset, "dataset_train_split": config.dataset_test_split}
        if config.eval_dataset
        else {}
    )


def _print_figures(summary: dict[str, Any]) -> None:
    for name, figure in summary.items():
        if isinstance(figure, dict):
            interval = "" if figure["low"] is None else f"  ({figure['low']:.3f} to {figure['high']:.3f})"
            print(f"  {name:<10} {figure['mean']:.3f}{interval}")
