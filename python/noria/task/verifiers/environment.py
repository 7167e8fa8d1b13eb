"""A verifiers environment as rows, and as an agent that has a worker process play each of them."""

import contextlib
import itertools
import json
import os
import queue
import random
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from noria._core import BadInput, Error
from noria.config.settings import Config
from noria.store.hub import ModelFiles
from noria.task.data import Row

Json = dict[str, Any]
# The largest part of a small taskset that is held out.
_HELD_OUT_SHARE = 0.2
_TICK_S = 0.2
# For the worker to stop its sandboxes.
_FAREWELL_S = 30.0


class VerifiersEnvironment:
    """`play` works between `__enter__` and `__exit__`, once `fit` has been called."""

    def __init__(self, taskset: str, config: Config) -> None:
        self._name, self._python = f"verifiers:{taskset}", config.environment_python or sys.executable
        options = dict(config.dataset_options)
        if not isinstance(own := options.get("taskset", {}), Mapping) or "id" in own:
            raise BadInput("dataset_options.taskset must be a table, without the id that dataset gives")
        self._renderer = options.pop("renderer", None)
        replies = config.max_tool_calling_iterations
        self._settings: Json = {
            "env": options | {"taskset": {**own, "id": taskset}},
            "max_turns": None if replies is None else replies + 1,
        }
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Json]] = {}
        self._worker: subprocess.Popen[str] | None = None

    def rows(self, size: int, held_out_size: int) -> tuple[list[Row], list[Row]]:
        """The taskset's first tasks: those to train on, and those that are held out."""
        worker, reply = self._start({"most_tasks": size + held_out_size})
        _end(worker)
        rows: list[Row] = [
            {"prompt": task["prompt"] if isinstance(task.get("prompt"), str) else "", "task": task}
            for task in reply["tasks"]
        ]
        count = min(held_out_size, max(len(rows) - size, int(len(rows) * _HELD_OUT_SHARE)))
        # From all over, since a taskset may be sorted.
        chosen = set(random.Random(0).sample(range(len(rows)), count))
        return [row for place, row in enumerate(rows) if place not in chosen], [rows[place] for place in sorted(chosen)]

    def fit(self, config: Config, model: ModelFiles) -> None:
        # verifiers chooses a renderer by the Hub id.
        by_id = model.tokenizer == model.folder and not Path(model.name).is_absolute()
        variables = config.chat_template_kwargs
        self._settings |= {
            "client": {
                "renderer_model_name": model.name if by_id else str(model.tokenizer),
                "renderer": self._renderer,
            },
            "sampling": {"chat_template_kwargs": variables} if variables else {},
        }

    def play(self, base_url: str, api_key: str, task: Json) -> float:
        number, replies = next(self._numbers), queue.SimpleQueue[Json]()
        try:
            with self._lock:
                if not self._worker:
                    raise Error(f"{self._name}: {self._why_down}")
                self._waiting[number] = replies
                _send(self._worker, {"id": number, "task": task, "access": {"base_url": base_url, "api_key": api_key}})
            while True:
                # A thread can be interrupted only between waits.
                with contextlib.suppress(queue.Empty):
                    reply = replies.get(timeout=_TICK_S)
                    break
        finally:
            with self._lock:
                if self._waiting.pop(number, None) and self._worker:
                    _send(self._worker, {"id": number})
        if "error" in reply:
            raise Error(f"{self._name}: {reply['error']}")
        return float(reply["reward"])

    def __enter__(self) -> None:
        self._worker = self._start({})[0]
        self._why_down = "the run has ended"
        self._listener = threading.Thread(target=self._listen, args=[self._worker], name="noria-verifiers", daemon=True)
        self._listener.start()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            worker, self._worker = self._worker, None
        if worker:
            _end(worker)
        self._listener.join()

    def _listen(self, worker: "subprocess.Popen[str]") -> None:
        """A worker that dies costs its open episodes. New ones wait for the next worker."""
        while worker.stdout:
            with contextlib.suppress(ValueError):
                for reply in map(json.loads, worker.stdout):
                    if waiting := self._waiting.pop(reply.get("id"), None):
                        waiting.put(reply)
            with self._lock:
                while self._waiting:
                    self._waiting.popitem()[1].put({"error": "its worker has ended"})
                if not self._worker:
                    return
                _end(worker)
                try:
                    worker = self._worker = self._start({})[0]
                except BadInput as error:
                    self._worker, self._why_down = None, f"its worker has died, and does not start again: {error}"
                    return

    def _start(self, settings: Json) -> "tuple[subprocess.Popen[str], Json]":
        # As if that environment were active: verifiers looks for uv on the path.
        path = os.pathsep.join(filter(None, [os.path.dirname(self._python), os.environ.get("PATH", os.defpath)]))
        try:
            worker = subprocess.Popen(
                [self._python, "-P", str(Path(__file__).with_name("worker.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"PATH": path},
                # Ctrl-C is for the trainer, which then ends the worker in good order.
                start_new_session=True,
            )
        except OSError as error:
            raise BadInput(f"cannot run environment_python, {self._python}: {error.strerror}") from None
        try:
            _send(worker, self._settings | settings)
            line = worker.stdout.readline() if worker.stdout else ""
            reply = json.loads(line) if line else {"error": "its worker has ended; it needs Python 3.11 or later"}
            if "error" in reply:
                raise BadInput(f"{self._name} does not load in {self._python} (environment_python): {reply['error']}")
        except BaseException:
            _end(worker)
            raise
        return worker, reply


def _send(worker: "subprocess.Popen[str]", message: Json) -> None:
    # The listener notices a worker that has died.
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(message, default=str), file=worker.stdin, flush=True)


def _end(worker: "subprocess.Popen[str]") -> None:
    assert worker.stdin and worker.stdout
    with contextlib.suppress(BrokenPipeError):
        worker.stdin.close()
    try:
        worker.wait(_FAREWELL_S)
    except subprocess.TimeoutExpired:
        worker.kill()
        worker.wait()
    worker.stdout.close()
