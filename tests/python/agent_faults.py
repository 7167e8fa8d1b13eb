"""For tests of agents that hang and leave processes."""

import time
import types
import uuid

import psutil
from noria.task.agents import line


def new_tag():
    """A number of seconds to sleep, by which a test knows its own processes wherever they have gone."""
    return f"{uuid.uuid4().int % 10**9}.5"


def sleepers(tag):
    return [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == ["sleep", tag]]


def time_skipper(monkeypatch):
    """Returns a function after which every idle agent is past its timeout, however busy the machine was before."""
    skips = []
    monkeypatch.setattr(line, "time", types.SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skips)))
    return lambda: skips.append(10**4)
