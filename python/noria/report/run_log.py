"""Reading what a run logged: a Noria run folder, JSON Lines, or a `trainer_state.json`, whole or cut short."""

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from noria._core import BadInput, RunSetup
from noria.report import json_stream
from noria.report.history import History, Record

SAMPLES_FILE = "samples.jsonl"
SAMPLES_VERSION = 1
# Noria's `time` counts from the run's start. Other loggers put a Unix time there.
_A_DATE = 1e9
# TRL has renamed some of its metrics since it published the list that Noria follows.
_OTHER_NAMES = {
    "global_step": "step",
    "eval_reward": "eval/reward",
    "frac_reward_zero_std": "frac_zero_std_groups",
    "perf/fwd_bwd_mfu": "perf/mfu_fwd_bwd",
    "perf/wall_clock_mfu": "perf/mfu_wall_clock",
    "reward_group_std": "reward_std",
    "rollout/concurrency": "rollout/inflight",
    "rollout/concurrency_cap": "rollout/inflight_cap",
    "rollout/generated_tokens_per_s": "rollout/generated_tok_s",
    "rollout/queue_size": "sample/rollout_queue_size",
    "rollout/vllm_kv_cache_usage_frac": "rollout/kv_cache_usage",
    "sample/dropped_stale_count": "sample/dropped_stale_total",
}
_SAME_NAME_IN_CONFIG = (
    "queue_maxsize max_staleness weight_sync_steps max_steps num_generations token_budget gradient_checkpointing "
    "save_steps eval_steps"
)


@dataclass
class RunLog:
    name: str
    history: list[Record]  # The whole run, in the order of its steps.
    span: int  # How many logged records each of those stands for. Only a long run has more than 1.
    latest: list[Record]  # The last records as they were logged, which for a short run are all.
    evaluations: list[tuple[float, float]]  # Steps and held-out rewards.
    setup: RunSetup
    folder: Path | None = None  # Of a Noria run.
    config: Mapping[str, Any] = field(default_factory=dict)
    unreadable_lines: int = 0
    reward_weights: Mapping[str, float] = field(default_factory=dict)  # By name, in the config's order.

    def series(self, metric: str, against: str = "step") -> list[tuple[float, float]]:
        return [(record[against], record[metric]) for record in self.history if metric in record and against in record]


class RunReader:
    """Reads a log again and again, each time only what has been added. For one thread at a time.

    The arguments replace what the run's own config says.
    """

    def __init__(
        self, path: Path, queue_maxsize: int | None = None, max_inflight: int | None = None, replicas: int | None = None
    ) -> None:
        self._path = path
        self._given = {"queue_maxsize": queue_maxsize, "max_inflight": max_inflight, "replicas": replicas}
        self._start_over()

    def read(self) -> RunLog:
        file = _log_file(self._path)
        folder = file.parent if file.name == "metrics.jsonl" and file.with_name("run.json").exists() else None
        if file.exists():
            with file.open("rb") as stream:
                self._take_news(stream)
        else:
            self._start_over()
        unreadable = self._unreadable + self._ends_inside_a_line
        history, span = self._history.overview()
        if not history and unreadable > 1:
            raise self._not_a_log()

        config, weights = _described(folder / "run.json") if folder else ({}, {})
        setup = _setup(config)
        if self._has_new_names:
            setup.inflight_setting = "max_concurrent_rollouts"
        for key, given in self._given.items():
            if given is not None:
                setattr(setup, key, given)
        latest, evaluations = self._history.latest(), self._history.evaluations()
        return RunLog(str(self._path), history, span, latest, evaluations, setup, folder, config, unreadable, weights)

    def _start_over(self) -> None:
        self._history = History()
        self._offset, self._last_line = 0, b""
        self._unreadable, self._ends_inside_a_line, self._has_new_names = 0, False, False

    def _take_news(self, stream: BinaryIO) -> None:
        # A resume replaces the file, and TRL writes its state anew.
        if self._offset:
            stream.seek(self._offset - len(self._last_line))
            if stream.read(len(self._last_line)) == self._last_line:
                return self._take_lines(b"", stream)
            stream.seek(0)
        self._start_over()
        head = stream.read(json_stream.PIECE_BYTES)
        if (start := json_stream.array_start(head)) is None:
            return self._take_lines(head, stream)
        for found in json_stream.array_items(head[start:], stream):
            self._take(found)

    def _take_lines(self, head: bytes, rest: BinaryIO) -> None:
        self._ends_inside_a_line = False
        for line in json_stream.lines(head, rest):
            if len(line) >= json_stream.LONGEST_RECORD:
                raise self._not_a_log()
            if not line.isspace():
                found = json_stream.parse_line(line)
                if found is None and not line.endswith(b"\n"):
                    self._ends_inside_a_line = True
                    return
                self._take(found)
            self._offset += len(line)
            self._last_line = self._last_line[-json_stream.PIECE_BYTES :] + line if line.isspace() else line

    def _take(self, found: json_stream.Found) -> None:
        if found is None:
            self._unreadable += 1
        else:
            self._has_new_names |= "rollout/concurrency" in found
            self._history.add(_record(found))

    def _not_a_log(self) -> BadInput:
        return BadInput(f"{_log_file(self._path)} is neither JSON Lines nor a trainer_state.json, in UTF-8")


def read_run(
    path: Path, queue_maxsize: int | None = None, max_inflight: int | None = None, replicas: int | None = None
) -> RunLog:
    return RunReader(path, queue_maxsize, max_inflight, replicas).read()


def read_samples(folder: Path) -> list[dict[str, Any]]:
    path = folder / SAMPLES_FILE
    groups = map(json_stream.parse_line, path.read_bytes().split(b"\n") if path.exists() else [])
    return [group for group in groups if group and group.get("format_version") == SAMPLES_VERSION]


def _log_file(path: Path) -> Path:
    if not path.exists():
        raise BadInput(f"{path} does not exist")
    if not path.is_dir():
        return path
    if (path / "run.json").exists() or (path / "metrics.jsonl").exists():
        return path / "metrics.jsonl"
    states = [*path.glob("trainer_state.json"), *path.glob("checkpoint-*/trainer_state.json")]
    if not states:
        raise BadInput(f"{path} holds no metrics.jsonl and no trainer_state.json")
    # Each holds the whole history up to its checkpoint.
    return max(states, key=lambda state: state.stat().st_size)


def _number(value: object) -> float:
    try:
        return float(value) if isinstance(value, int | float | str) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def _record(found: dict[str, Any]) -> Record:
    try:
        numbers = list(map(float, found.values()))
    except (ValueError, OverflowError, TypeError):
        numbers = list(map(_number, found.values()))
    pairs = zip(_our_names(tuple(found)), numbers, strict=True)
    record = dict(pairs) if math.isfinite(sum(numbers)) else {name: n for name, n in pairs if math.isfinite(n)}
    if record.get("time", 0) > _A_DATE:
        del record["time"]
    return record


@functools.lru_cache(64)
def _our_names(logged: tuple[str, ...]) -> list[str]:
    names = (name.removeprefix("train/") for name in logged)
    return [_OTHER_NAMES.get(name, name).encode(errors="replace").decode() for name in names]


def _described(file: Path) -> tuple[dict[str, Any], dict[str, float]]:
    """The config and the rewards' weights."""
    try:
        record = dict(json.loads(file.read_text(encoding="utf-8-sig", errors="replace")))
        return dict(record["config"]), {name: float(weight) for name, weight in dict(record.get("rewards", {})).items()}
    except (ValueError, RecursionError, LookupError, TypeError, OverflowError) as error:
        raise BadInput(f"{file} is not a run's record: {error!r}") from None


def _setup(config: Mapping[str, Any]) -> RunSetup:
    setup = RunSetup()
    for key in _SAME_NAME_IN_CONFIG.split():
        setattr(setup, key, _number(config.get(key)))
    if setup.max_steps < 1:
        setup.max_steps = math.nan
    setup.max_inflight = _number(config.get("max_inflight_tasks"))
    batch = ("per_device_train_batch_size", "gradient_accumulation_steps")
    setup.samples_per_step = math.prod(_number(config.get(key)) for key in batch)
    replicas = config.get("replicas")
    setup.replicas = len(replicas) if isinstance(replicas, list) else _number(replicas)
    setup.replica_urls = isinstance(replicas, list)
    setup.shared_device = isinstance(replicas, int) and config.get("device") == "cpu"
    return setup
