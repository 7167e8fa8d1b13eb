"""`noria check`."""

import functools
import json
import sys
from typing import Annotated

import typer

from noria.commands.doctor import AsJson


def check(
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default a GPU if there is one.")] = None,
    bf16: Annotated[bool | None, typer.Option(help="Multiply in bf16; by default on a GPU.")] = None,
    speed: Annotated[bool, typer.Option(help="Also time training and decoding.")] = True,
    as_json: AsJson = False,
) -> None:
    """Test on this machine that Noria agrees with transformers, and measure its speed. It needs no network.

    Example: noria check --device cuda
    """
    from noria import engine
    from noria.check.device import Device

    chosen = Device.choose(device, bf16)

    from noria.check.suite import run_checks

    engine.use_threads(None)
    say = functools.partial(print, file=sys.stderr if as_json else sys.stdout, flush=True)
    report = run_checks(chosen, speed=speed, say=say)
    if as_json:
        print(json.dumps(report, indent=2))
    say("Every check passed." if report["passed"] else "A check failed: do not trust a run on this device.")
    raise typer.Exit(0 if report["passed"] else 1)
