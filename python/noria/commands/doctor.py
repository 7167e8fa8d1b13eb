"""`noria doctor`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from noria.report.run_log import read_run
from noria.report.verdict import as_text, diagnose

MOST = 2**31
Run = Annotated[
    Path, typer.Argument(metavar="RUN|FILE", help="A run folder, or TRL's log as JSON Lines or trainer_state.json.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
QueueMaxsize = Annotated[int | None, typer.Option(min=1, max=MOST, metavar="N", help="The queue's size in samples.")]
MaxInflight = Annotated[int | None, typer.Option(min=1, max=MOST, metavar="N", help="The cap on open requests.")]
Replicas = Annotated[int | None, typer.Option(min=1, max=MOST, metavar="N", help="How many replicas generated.")]


def doctor(
    run: Run,
    as_json: AsJson = False,
    queue_maxsize: QueueMaxsize = None,
    max_inflight: MaxInflight = None,
    replicas: Replicas = None,
) -> None:
    """Name a run's bottleneck, the setting to change and the gain to expect.

    A run folder holds its own limits. For TRL's logs, give them as flags.

    Example: noria doctor trainer_state.json --queue-maxsize 512 --max-inflight 128 --replicas 2
    """
    verdict = diagnose(read_run(run, queue_maxsize, max_inflight, replicas))
    print(json.dumps(verdict, indent=2) if as_json else as_text(verdict))
