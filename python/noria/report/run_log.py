"""Reading what a run logged: a Noria run folder, JSON Lines, or a `trainer_state.json`, whole or cut short."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from noria._core import BadInput, RunSetup

SAMPLES_FILE = "samples.jsonl"
SAMPLES_VERSION = 1
_MAX_BYTES = 1 << 30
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
    "save_steps"
)


@dataclass
class RunLog:
    name: str
    history: list[dict[str, float]]  # In the order of their steps.
    setup: RunSetup
    folder: Path | None = None  # Of a Noria run.
    config: Mapping[str, Any] = field(default_factory=dict)
    unreadable_lines: int = 0

    def series(self, metric: str, against: str = "step") -> list[tuple[float, float]]:
        return [(record[against], record[metric]) for record in self.history if metric in record and against in record]


def read_run(
    path: Path, queue_maxsize: int | None = None, max_inflight: int | None = None, replicas: int | None = None
) -> RunLog:
    """The arguments replace what the run's own config says."""
    file = _log_file(path)
    is_noria = file.name == "metrics.jsonl" and file.with_name("run.json").exists()
    text = _read(file) if file.exists() else ""
    state = re.search(r'"log_history"\s*:\s*\[|\A\s*\[(?=\s*[{\]])', text)
    objects = list(_array_items(text, state.end()) if state else json_lines(text))
    records = [found for found in objects if found is not None]
    if not records and len(objects) > 1:
        raise BadInput(f"{file} is neither JSON Lines nor a trainer_state.json, in UTF-8")

    config = _config(file.with_name("run.json")) if is_noria else {}
    setup = _setup(config)
    if any("rollout/concurrency" in record for record in records):
        setup.inflight_setting = "max_concurrent_rollouts"
    for key, given in {"queue_maxsize": queue_maxsize, "max_inflight": max_inflight, "replicas": replicas}.items():
        if given is not None:
            setattr(setup, key, given)
    folder = file.parent if is_noria else None
    return RunLog(str(path), _history(records), setup, folder, config, len(objects) - len(records))


def read_samples(folder: Path) -> list[dict[str, Any]]:
    path = folder / SAMPLES_FILE
    groups = json_lines(path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else "")
    return [group for group in groups if group and group.get("format_version") == SAMPLES_VERSION]


def json_lines(text: str) -> Iterator[dict[str, Any] | None]:
    """Each line's object, or None for a line that holds something else."""
    for line in filter(str.strip, text.split("\n")):
        try:
            found = json.loads(line)
        except (ValueError, RecursionError):
            found = None
        yield found if isinstance(found, dict) else None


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


def _read(file: Path) -> str:
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        text = stream.read(_MAX_BYTES + 1) if file.stat().st_size <= _MAX_BYTES else None
    if text is None or len(text) > _MAX_BYTES:
        raise BadInput(f"{file} is larger than the limit of 1 GiB")
    return text


def _array_items(text: str, position: int) -> Iterator[dict[str, Any] | None]:
    """One at a time, so that those before a cut are kept."""
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,]*")
    while (gap := between.match(text, position)) and not text.startswith("]", gap.end()):
        try:
            found, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            yield None
            return
        yield found if isinstance(found, dict) else None


def _number(value: object) -> float:
    try:
        return float(value) if isinstance(value, int | float | str) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def _history(objects: list[dict[str, Any]]) -> list[dict[str, float]]:
    """One record a step. Where a restart logged a step again, the later figures count."""
    by_step: dict[float, dict[str, float]] = {}
    step = 0.0
    for found in objects:
        names = (name.removeprefix("train/") for name in found)
        numbers = zip((_OTHER_NAMES.get(name, name) for name in names), map(_number, found.values()), strict=True)
        record = {_valid_text(name): number for name, number in numbers if math.isfinite(number)}
        if record.get("time", 0) > _A_DATE:
            del record["time"]
        step = record.setdefault("step", step + 1)
        by_step.setdefault(step, {}).update(record)
    return [by_step[step] for step in sorted(by_step)]


def _valid_text(text: str) -> str:
    return text.encode(errors="replace").decode()


def _config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(_read(file))["config"])
    except (ValueError, RecursionError, LookupError, TypeError) as error:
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
    setup.shared_device = isinstance(replicas, int) and config.get("device") == "cpu"
    return setup
