import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

RunFile = Annotated[Path, typer.Argument(metavar="RUN.toml", help="The run's settings.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Replace a setting.")]


def train(
    run_file: RunFile,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the inputs and print the resolved settings.")
    ] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue from the bucket's newest checkpoint, or start if it is empty.")
    ] = False,
) -> None:
    """Train a model, with replicas behind a local router.

    Example: noria train examples/quickstart/run.toml --set seed=1 --set output_dir=runs/seed-1

    On four GPUs: torchrun --nproc-per-node 4 -m noria train run.toml
    """
    from noria.config.file import load_config
    from noria.machine import torchrun
    from noria.run.folder import RunFolder, resolved
    from noria.task.inputs import open_inputs

    config = load_config(run_file, overrides or ())
    if torchrun.rank() > 0:
        from noria.run.ranks import assist

        if not dry_run:
            # Rank 0 gets the signal too, and needs this rank's share of the checkpoint.
            assist(config, lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))
        return

    folder = RunFolder(config, resume)
    inputs = open_inputs(config)
    if dry_run:
        for note in inputs.notes:
            print(note, file=sys.stderr)
        print(json.dumps(resolved(inputs.config), indent=2))
        return

    from noria.run.run import run

    signal.signal(signal.SIGTERM, _stop)
    run(inputs, folder)


def _stop(number: int, _frame: object) -> None:
    """As an exception, so that the run leaves a checkpoint, which a repeat of the signal must not cut short."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)
