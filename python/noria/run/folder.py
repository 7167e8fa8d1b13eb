"""What a run keeps in `output_dir`. docs/runs.md describes the files."""

import collections
import filecmp
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from noria._core import BadInput, Ledger, Result, Snapshot
from noria.config.settings import Config

FORMAT_VERSION = 1
# Beside the weights of a result.
_DESCRIPTION = "result.json"

WriteWeights = Callable[[Path], object]


class RunFolder:
    def __init__(self, config: Config, resume: bool = False) -> None:
        """Refuses a folder that holds a run, unless that is to be resumed, or files that a run would replace."""
        self.resume = resume
        self.path = config.output_dir
        self.metrics = self.path / "metrics.jsonl"
        self.weights = config.weights_folder
        self.best = self.path / "best"
        # Checkpoints that the bucket would not take.
        self.rescue = self.path / "rescue"
        # These travel with each checkpoint. Every line is an object with a `step`.
        self.logs = [self.metrics, self.path / "eval.jsonl", self.path / "samples.jsonl"]
        self._record = self.path / "run.json"
        record = _read_object(self._record)
        self.run_id = str(record.get("run_id", ""))
        # That of the trainer which was here last.
        self.earlier_config: dict[str, Any] = record.get("config", {})
        own = [self._record, *self.logs, self.weights, self.best, self.rescue, *self.path.glob("checkpoint-*")]
        if not self.run_id and (found := next(filter(Path.exists, own), None)):
            raise BadInput(
                f"{self.path} already holds a run with no record, or files of yours: {found.name} would be replaced; "
                "choose another output_dir"
            )
        if self.run_id and not resume:
            raise BadInput(f"{self.path} already holds a run; continue it with --resume, or choose another output_dir")
        if (found_version := record.get("format_version", 0)) > FORMAT_VERSION:
            raise BadInput(f"{self._record} has format version {found_version}; upgrade Noria")

    def create(self, config: Config, run_id: str, rewards: Mapping[str, float]) -> None:
        """`rewards` has each reward function's weight by its name."""
        record = {"format_version": FORMAT_VERSION, "noria": version("noria"), "run_id": run_id, "rewards": rewards}
        self.path.mkdir(parents=True, exist_ok=True)
        partial = self.path / ".run.json.partial"
        partial.write_text(json.dumps(record | {"config": resolved(config)}, indent=2) + "\n", encoding="utf-8")
        partial.replace(self._record)

    def rewind(self, checkpoint: Snapshot | None, generation: int) -> list[str]:
        """Leaves only the history that leads to the checkpoint. The logs that were here move to `logs/`."""
        for log in filter(Path.exists, self.logs):
            (self.path / "logs").mkdir(exist_ok=True)
            log.replace(self.path / "logs" / f"{log.stem}-before-trainer-{generation}{log.suffix}")
        return self.write_logs(checkpoint) if checkpoint else []

    def write_logs(self, checkpoint: Snapshot) -> list[str]:
        """Returns what to tell the user of damage. Lines that are cut, or later than the checkpoint, are left out."""
        notes = []
        for log in (log for log in self.logs if log.name in checkpoint.logs):
            copy = log.with_name(f".{log.name}.partial")
            if damage := checkpoint.write_log(log.name, copy):
                notes.append(f"{log} lacks its first lines: {damage}")
            with copy.open("rb") as lines, log.open("wb") as kept:
                whole = (line for line in itertools.islice(lines, 1 if damage else 0, None) if line.endswith(b"\n"))
                kept.writelines(line for line in whole if json.loads(line)["step"] <= checkpoint.step)
            copy.unlink()
        return notes

    def logged_bytes(self) -> int:
        return self.metrics.stat().st_size if self.metrics.exists() else 0

    def last_evaluated_step(self) -> int | None:
        return self._last_record("perf/eval_s").get("step")

    def record_of(self, step: int) -> dict[str, Any]:
        """What that step has logged. Empty if the log has lost it."""
        with self.metrics.open("rb") as lines:
            return next((record for record in map(json.loads, lines) if record["step"] == step), {})

    def read_ledger(self, ledger: Ledger) -> None:
        """Sets it to the token ledger of the last step in the log, if there is one."""
        ledger.read(self._last_record("tokens/pending"))

    def _last_record(self, key: str) -> dict[str, Any]:
        if not self.metrics.exists():
            return {}
        with self.metrics.open("rb") as lines:
            last = collections.deque((line for line in lines if f'"{key}"'.encode() in line), maxlen=1)
        return dict(json.loads(last[0])) if last else {}

    def keep_best(self, result: Result, write: WriteWeights) -> None:
        facts = {key: getattr(result, key) for key in ("step", "version", "reward", "evaluation")}
        with self._prepared(write, facts) as new:
            if self.best.exists():
                # One that was judged by another evaluation has not been beaten.
                beaten = describe_weights(self.best).get("evaluation") == result.evaluation
                self.best.rename(new.with_name("beaten") if beaten else _name_for_earlier(self.best))
            new.rename(self.best)

    def keep_final(self, step: int, write: WriteWeights) -> bool:
        """An earlier result moves to a name that has its step. Returns whether these weights differ from it."""
        with self._prepared(write, {"step": step}) as new:
            files = [file.name for file in new.glob("*.safetensors")]
            is_new = filecmp.cmpfiles(new, self.weights, files, shallow=False)[0] != files
            if not is_new:
                (new / _DESCRIPTION).replace(self.weights / _DESCRIPTION)
                return False
            if self.weights.exists():
                self.weights.rename(_name_for_earlier(self.weights))
            new.rename(self.weights)
            return True

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """For weights, on the run's own disk."""
        return tempfile.TemporaryDirectory(prefix=".weights-", dir=self.path)

    @contextmanager
    def _prepared(self, write: WriteWeights, facts: Mapping[str, Any]) -> Iterator[Path]:
        with self.scratch() as scratch:
            write(new := Path(scratch, "new"))
            (new / _DESCRIPTION).write_text(
                json.dumps({"format_version": 1, **facts}, indent=2) + "\n", encoding="utf-8"
            )
            yield new

    def discard(self) -> None:
        """For a run that ended before its first step, so that it can be started again. `logs/` stays."""
        shutil.rmtree(self.best, ignore_errors=True)
        for path in [*self.logs, self._record]:
            path.unlink(missing_ok=True)

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def add_answers(self, records: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / "eval.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record, default=str) + "\n" for record in records)


def describe_weights(folder: Path) -> dict[str, Any]:
    """What `keep_best` or `keep_final` has written about the folder, if anything."""
    return _read_object(folder / _DESCRIPTION)


def resolved(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json") | {"bucket": config.bucket_url}


def _name_for_earlier(folder: Path) -> Path:
    step = describe_weights(folder).get("step")
    stem = f"{folder.name}-earlier" if step is None else f"{folder.name}-step-{step}"
    names = itertools.chain([stem], (f"{stem}.{number}" for number in itertools.count(2)))
    return next(path for path in map(folder.with_name, names) if not path.exists())


def _read_object(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
