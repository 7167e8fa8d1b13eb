import json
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
    resume_from: Annotated[
        int | None, typer.Option(min=0, max=2**62, metavar="STEP", help="Continue from the checkpoint of this step.")
    ] = None,
) -> None:
    """Train a model, with replicas behind a local router.

    Example: noria train examples/quickstart/run.toml --set seed=1 --set output_dir=runs/seed-1

    On four GPUs: torchrun --nproc-per-node 4 -m noria train run.toml
    """
    from noria.config.file import load_config
    from noria.machine import torchrun
    from noria.run.folder import resolved
    from noria.run.start import prepare
    from noria.task.task import Given

    config = load_config(run_file, overrides or ())
    if torchrun.rank() > 0:
        from noria.run.ranks import assist

        if not dry_run:
            assist(config)
        return

    start = prepare(config, Given(), resume, resume_from)
    if dry_run:
        if start.folder.resume:
            start.check(start.buckets())
        for note in start.inputs.notes:
            print(note, file=sys.stderr)
        print(json.dumps(resolved(start.inputs.config), indent=2))
        return

    from noria.run.run import run

    run(start)
