"""The `noria` command. Exit status: 0 done, 1 failed, 2 bad usage or config."""

import gc
import sys
from importlib import util
from importlib.metadata import version
from typing import Annotated

import typer

from noria._core import BadInput, Error
from noria.commands.check import check
from noria.commands.compare import compare
from noria.commands.delta import delta
from noria.commands.doctor import doctor
from noria.commands.eval import evaluate
from noria.commands.launch import launch
from noria.commands.pull import pull
from noria.commands.report import report
from noria.commands.route import route
from noria.commands.serve import serve
from noria.commands.train import train
from noria.commands.verify import verify

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(train)
app.command("eval")(evaluate)
app.command()(launch)
app.command()(serve)
app.command()(route)
app.add_typer(delta, name="delta")
app.command()(pull)
app.command()(verify)
app.command()(check)
app.command()(doctor)
app.command()(compare)
app.command()(report)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"noria {version('noria')}")
        raise typer.Exit


@app.callback()
def _noria(
    _version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Asynchronous GRPO on machines that share only a bucket and HTTP.

    Example: noria train examples/quickstart/run.toml
    """


def main() -> None:
    # At the usual threshold the collector takes a sixth of the time that importing torch and transformers does.
    gc.set_threshold(100_000)
    # A terminal that cannot show a completion must not end a run.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="noria")
    except (Error, OSError) as error:
        print(f"noria: error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)
    except ModuleNotFoundError as error:
        # Commands import what they need as they run, so the others work without it.
        package = (error.name or "").partition(".")[0]
        if not package or util.find_spec(package):
            raise
        message = f"this command needs the Python package {package}, which is not installed"
        print(f"noria: error: {message}", file=sys.stderr)
        sys.exit(1)
