from enum import StrEnum
from typing import Annotated

import typer

from noria.commands.train import Overrides, RunFile


class Where(StrEnum):
    HF_JOBS = "hf-jobs"
    SLURM = "slurm"


def launch(
    run_file: RunFile,
    on: Annotated[Where, typer.Option(help="The scheduler.")],
    overrides: Overrides = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run that is in the bucket.")] = False,
    attach: Annotated[
        bool, typer.Option("--attach", help="Start nothing: follow the last launch, and fetch its results.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, and start nothing.")] = False,
) -> None:
    """Run the trainer and each replica as a job. Ctrl-C cancels them, and a closed terminal does not.

    Example: noria launch examples/math/run.toml --on hf-jobs --set bucket=hf://buckets/NAMESPACE/NAME
    """
    from noria._core import BadInput
    from noria.launch import launcher

    if attach and (resume or dry_run):
        raise BadInput("--attach starts nothing, so it takes neither --resume nor --dry-run")
    if attach:
        raise typer.Exit(launcher.attach(run_file, overrides or [], on.value))
    raise typer.Exit(launcher.launch(run_file, overrides or [], on.value, resume=resume, dry_run=dry_run))
