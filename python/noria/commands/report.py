"""`noria report`."""

from pathlib import Path
from typing import Annotated

import typer

from noria._core import BadInput
from noria.commands.doctor import MaxInflight, QueueMaxsize, Replicas, Run
from noria.report.run_log import RunReader


def report(
    run: Run,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE.html", help="The default is report.html by the log.")
    ] = None,
    live: Annotated[bool, typer.Option("--live", help="Serve the page on loopback, and keep it up to date.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="For --live. 0 takes a free one.")] = 0,
    queue_maxsize: QueueMaxsize = None,
    max_inflight: MaxInflight = None,
    replicas: Replicas = None,
) -> None:
    """Write a run's verdict, charts and sample completions as one HTML page that needs no network.

    Example: noria report runs/quickstart --live
    """
    from noria.report.live import serve
    from noria.report.page import page

    read = RunReader(run, queue_maxsize, max_inflight, replicas).read
    log = read()
    if output or not live:
        output = output or (run if run.is_dir() else run.parent) / "report.html"
        if output.suffix in (".json", ".jsonl"):
            raise BadInput(f"-o {output} could replace a log; name an .html file")
        if output.is_file() and not _is_report(output):
            raise BadInput(f"{output} is not a report of Noria's, and would be replaced; name another file with -o")
        html = page(log)
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(html)
        print(f"wrote {output}")
    if live:
        serve(read, port)


def _is_report(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(8192)
    return not start or b": Noria report</title>" in start
