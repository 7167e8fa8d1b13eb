"""Sending metrics to TensorBoard, trackio and W&B, each through its own library and on a thread of its own."""

import json
import math
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

from noria.config.settings import Config

_Log = Callable[[int, dict[str, float]], object]
_BACKLOG = 10_000
_CLOSE_S = 60


class Tracker:
    """Neither waits for the library nor raises what it raises. The first failure is told, and ends the tracking."""

    def __init__(self, name: str, config: Config, say: Callable[[str], None]) -> None:
        self._name, self._say = name, say
        self._records: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=[config], name=name, daemon=True)
        self._thread.start()

    def log(self, step: int, record: Mapping[str, float]) -> None:
        if self._thread.is_alive() and self._records.qsize() < _BACKLOG:
            self._records.put((step, {name: value for name, value in record.items() if math.isfinite(value)}))

    def close(self) -> None:
        self._records.put(None)
        with suppress(KeyboardInterrupt):
            self._thread.join(_CLOSE_S)
        if self._thread.is_alive():
            self._say(f"{self._name} has not finished; metrics.jsonl holds everything")

    def _run(self, config: Config) -> None:
        try:
            # Not before there is something to log, so that a run which never starts leaves nothing behind.
            if (entry := self._records.get()) is None:
                return
            with _OPEN[self._name](config, entry[0]) as log:
                while entry is not None:
                    log(*entry)
                    entry = self._records.get()
        except Exception as error:
            self._say(f"{self._name} failed, and the run goes on without it: {error!r:.300}")


def _settings(config: Config) -> dict[str, Any]:
    """Without those that can hold an address or a secret."""
    settings = config.model_dump(mode="json", exclude={"bucket", "launch"})
    return settings | {"replicas": config.replicas if isinstance(config.replicas, int) else len(config.replicas)}


def _run_name(config: Config) -> str:
    return config.run_name or config.output_dir.resolve().name


@contextmanager
def _tensorboard(config: Config, first_step: int) -> Iterator[_Log]:
    from torch.utils.tensorboard import SummaryWriter

    def log(step: int, record: dict[str, float]) -> None:
        for name, value in record.items():
            writer.add_scalar(name, value, step)

    # The purge hides the steps that a resumed run takes again.
    with closing(SummaryWriter(str(config.output_dir / "tensorboard"), purge_step=first_step, flush_secs=10)) as writer:
        yield log


@contextmanager
def _trackio(config: Config, first_step: int) -> Iterator[_Log]:
    import trackio

    resume = "allow" if first_step > 1 else "never"
    run = trackio.init(
        project=config.project,
        name=_run_name(config),
        config=_settings(config),
        resume=resume,
        embed=False,
        capture_console=False,
    )
    try:
        # trackio keeps `time` for itself.
        yield lambda step, record: run.log({"time_s" if k == "time" else k: v for k, v in record.items()}, step=step)
    finally:
        run.finish()


@contextmanager
def _wandb(config: Config, first_step: int) -> Iterator[_Log]:
    import wandb

    # A trainer that resumes on another machine has the same id, and a new run in the same folder another.
    identity = json.loads((config.output_dir / "run.json").read_bytes()).get("run_id")
    with wandb.init(
        project=config.project,
        name=_run_name(config),
        id=identity,
        resume="allow",
        dir=config.output_dir,
        config=_settings(config),
        settings=wandb.Settings(console="off"),
    ) as run:
        # W&B's own step cannot go back, as a resumed run's does.
        run.define_metric("*", step_metric="step")
        yield lambda step, record: run.log(record | {"step": step})


_OPEN = {"tensorboard": _tensorboard, "trackio": _trackio, "wandb": _wandb}
