"""What a run keeps in `output_dir`. docs/runs.md describes the files."""

import collections
import json
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from noria._core import BadInput, Ledger, Snapshot
from noria.config.settings import Config

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, config: Config, resume: bool = False) -> None:
        """Refuses a folder that holds a run, unless that is to be resumed, and writes nothing yet."""
        self.resume = resume
        self.path = config.output_dir
        self.metrics = self.path / "metrics.jsonl"
        self.weights = config.weights_folder
        # Checkpoints that the bucket would not take.
        self.rescue = self.path / "rescue"
        # These travel with each checkpoint. Every line is an object with a `step`.
        self.logs = [self.metrics, self.path / "eval.jsonl", self.path / "samples.jsonl"]
        self._record = self.path / "run.json"
        taken = any(map(Path.exists, [self._record, self.metrics, self.weights, *self.path.glob("checkpoint-*")]))
        if taken and not resume:
            raise BadInput(f"{self.path} already holds a run; continue it with --resume, or choose another output_dir")
        self.run_id = self._read_run_id() if taken else ""

    def _read_run_id(self) -> str:
        try:
            return str(json.loads(self._record.read_bytes())["run_id"])
        except (OSError, ValueError, KeyError, TypeError):
            raise BadInput(
                f"{self.path} holds a run, but {self._record.name} does not say which; "
                "to resume from the bucket, choose another output_dir"
            ) from None

    def create(self, config: Config, run_id: str) -> None:
        record = {"format_version": FORMAT_VERSION, "noria": version("noria"), "run_id": run_id}
        self.path.mkdir(parents=True, exist_ok=True)
        partial = self.path / ".run.json.partial"
        partial.write_text(json.dumps(record | {"config": resolved(config)}, indent=2) + "\n", encoding="utf-8")
        partial.replace(self._record)

    def rewind(self, checkpoint: Snapshot | None, generation: int) -> None:
        """Leaves only the history that leads to the checkpoint. The logs that were here move to `logs/`."""
        for log in filter(Path.exists, self.logs):
            (self.path / "logs").mkdir(exist_ok=True)
            log.replace(self.path / "logs" / f"{log.stem}-before-trainer-{generation}{log.suffix}")
        if checkpoint:
            write_logs(checkpoint, self.path)

    def logged_bytes(self) -> int:
        return self.metrics.stat().st_size if self.metrics.exists() else 0

    def has_evaluation(self, step: int) -> bool:
        lines = self.metrics.read_bytes().splitlines() if self.metrics.exists() else []
        return any(record["step"] == step and "perf/eval_s" in record for record in map(json.loads, lines))

    def read_ledger(self, ledger: Ledger) -> None:
        """Sets it to the token ledger of the last step in the log, if there is one."""
        if not self.metrics.exists():
            return
        with self.metrics.open("rb") as lines:
            last = collections.deque((line for line in lines if b'"tokens/pending"' in line), maxlen=1)
        for record in map(json.loads, last):
            ledger.pending = int(record["tokens/pending"])
            for name in ("generated", "trained", "stale", "no_signal", "failed"):
                setattr(ledger, name, int(record[f"tokens/{name}_total"]))

    def discard(self) -> None:
        """For a run that ended before its first step, so that it can be started again. `logs/` stays."""
        for path in [self._record, *self.logs]:
            path.unlink(missing_ok=True)

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def add_answers(self, records: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / "eval.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record, default=str) + "\n" for record in records)


def write_logs(checkpoint: Snapshot, folder: Path) -> None:
    """A checkpoint copies the logs while they grow, so lines that are cut or later than its step are left out."""
    for path in checkpoint.write_logs(folder):
        lines = path.read_bytes().splitlines(keepends=True)
        path.write_bytes(b"".join(x for x in lines if x.endswith(b"\n") and json.loads(x)["step"] <= checkpoint.step))


def resolved(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json") | {"bucket": config.bucket_url}
