"""A task as a user keeps it, and `noria launch` as a process."""

import json
import os
import subprocess
import sys

from runs import ROWS, settings
from waiting import wait_until

# Shells, Slurm, TOML and URLs each give some of these a meaning.
AWKWARD = 'it\'s $(touch ran) "é" %j; `x`'
_REWARDS = """
from pathlib import Path

from helper import score

assert Path(__file__).with_name("notes.txt").read_text() == "read on import"


def reward(completion_ids, letter, **_):
    return list(map(score, completion_ids, letter))
"""
# In place of `noria serve` and `noria train`, which take seconds to load. Files in the folder tell it what to do.
_CHEAP_COMMANDS = """
import ctypes, json, os, signal, sys, time

if "noria.launch.job" in sys.orig_argv:
    now, later = time.time, os.path.join(os.path.dirname(__file__), "later")
    time.time = lambda: now() + (float(os.readlink(later)) if os.path.islink(later) else 0)
if "noria.child" in sys.orig_argv:
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(143))
    folder, command = os.path.dirname(__file__), sys.orig_argv[sys.orig_argv.index("noria.child") + 2 :]
    record = {"command": command, "env": dict(os.environ), "pid": os.getpid(), "supervisor": os.getppid()}
    with open(f"{folder}/{command[0]}.jsonl", "a") as file:
        file.write(json.dumps(record) + "\\n")
    if command[0] == "serve" and os.path.exists(f"{folder}/crash"):
        print("the model does not fit")
        os._exit(1)
    if command[0] == "serve":
        from http.server import BaseHTTPRequestHandler, HTTPServer

        class Health(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response_only(503 if os.path.exists(f"{folder}/sick") else 200)
                self.end_headers()

        port = next(int(word[7:]) for word in command if word.startswith("--port="))
        HTTPServer(("127.0.0.1", port), Health).serve_forever()
    print(*(f"line {number}" for number in range(5)), sep="\\n")
    while not os.path.exists(f"{folder}/status"):
        time.sleep(0.02)
    print("the last line")
    os._exit(int(open(f"{folder}/status").read()))
"""


def wait_for(condition, explain=str, seconds=300):
    return wait_until(condition, seconds, pause_s=0.1, explain=explain)


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


class Task:
    def __init__(self, parent, model="some/model", launch=(), **changes):
        self.folder = folder = parent / AWKWARD
        self.file, self.output_dir = folder / "run.toml", folder / "runs" / "first"
        files = {
            "rewards.py": _REWARDS,
            "helper.py": "from parts.halves import score",
            "parts/halves.py": "def score(ids, asked):\n    return sum((t < 130) == (asked == 'x') for t in ids) / 4",
            "notes.txt": "read on import",
            "data/train.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
        }
        self.write(files)
        values = settings(model, "runs/first", dataset="data/train.jsonl", reward_funcs=["rewards.py:reward"])
        table = {"include": ["notes.txt"], "poll_interval": 0.3, "replica_args": ["--host=127.0.0.1"]} | dict(launch)
        lines = [f"{key} = {_toml(value)}" for key, value in (values | changes).items() if value is not None]
        self.file.write_text("\n".join([*lines, "[launch]", *(f"{k} = {_toml(v)}" for k, v in table.items()), ""]))

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)


class CheapCommands:
    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.env = {"PYTHONPATH": str(folder)}
        (folder / "sitecustomize.py").write_text(_CHEAP_COMMANDS)

    def started(self, command):
        path = self.folder / f"{command}.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def advance_clocks(self, seconds):
        """Those of the jobs' supervisors."""
        (self.folder / "later").symlink_to(str(seconds))

    def end_trainer(self, status):
        (self.folder / "staged").write_text(str(status))
        (self.folder / "staged").rename(self.folder / "status")


class Launcher:
    def __init__(self, log, env, *arguments, python=sys.executable, prefix=()):
        self._log = log
        with log.open("w") as file:
            command = [*prefix, python, "-m", "noria", "launch", *map(str, arguments)]
            self.process = subprocess.Popen(command, env=os.environ | env, stdout=file, stderr=file, cwd=log.parent)

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, condition):
        """While this launcher lives."""

        def check():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, self.output
            return result

        return wait_for(check, lambda: self.output)

    def expect(self, status, seconds=300):
        wait_for(lambda: self.process.poll() is not None, lambda: self.output, seconds)
        assert self.process.returncode == status, self.output
        return self.output

    def vanish(self):
        self.process.kill()
        self.process.wait()
