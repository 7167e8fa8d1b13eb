"""Calling Slurm's programs."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from noria._core import BadInput, Error

_TIMEOUT_S = 120


def call(command: Sequence[str], script: str = "", environment: Mapping[str, str] | None = None) -> str:
    """Returns its output, or raises Error."""
    # A user's defaults for these would hide jobs and nodes.
    hiding = ("SQUEUE_", "SCANCEL_", "SINFO_")
    env = {name: value for name, value in (environment or os.environ).items() if not name.startswith(hiding)}
    try:
        done = subprocess.run(command, input=script, env=env, capture_output=True, text=True, timeout=_TIMEOUT_S)
    except FileNotFoundError:
        raise BadInput(f"there is no {command[0]} here; launch from a login node of the cluster") from None
    except subprocess.TimeoutExpired:
        raise Error(f"{command[0]} did not answer within {_TIMEOUT_S} s") from None
    if done.returncode:
        raise Error(" ".join(done.stderr.split()) or f"{command[0]} failed with status {done.returncode}")
    return done.stdout
