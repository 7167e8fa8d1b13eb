"""Runs the `noria` command in this process."""

import contextlib
import io
import signal
import sys
from dataclasses import dataclass
from unittest import mock

import pytest

from noria import cli


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def attempt(*arguments) -> Outcome:
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        mock.patch.object(sys, "argv", ["noria", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
        contextlib.ExitStack() as afterwards,
    ):
        afterwards.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        cli.main()
    return Outcome(stop.value.code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def succeed(*arguments) -> str:
    outcome = attempt(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome.out


def fail(status: int, *arguments) -> str:
    """The command's one line of complaint."""
    outcome = attempt(*arguments)
    assert (outcome.status, outcome.err.count("\n")) == (status, 1), outcome
    return outcome.err
