"""What a run keeps in `output_dir`. docs/runs.md describes the files."""

import json
import shutil
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from noria._core import BadInput
from noria.config import Config

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, config: Config) -> None:
        """Refuses a folder that holds a run, and writes nothing yet."""
        self._config = config
        self.path = config.output_dir
        self.metrics = self.path / "metrics.jsonl"
        self.weights = self.path / ("adapter" if config.use_peft else "model")
        taken = [self.path / "run.json", self.metrics, self.weights, *self.path.glob("checkpoint-*")]
        if any(path.exists() for path in taken):
            raise BadInput(f"{self.path} already holds a run; choose another output_dir, or move that run away")
        self._bucket_is_new = not Path(config.bucket_url).exists()

    def create(self) -> None:
        record = {"format_version": FORMAT_VERSION, "noria": version("noria"), "config": resolved(self._config)}
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / "run.json").open("x", encoding="utf-8") as file:
            file.write(json.dumps(record, indent=2) + "\n")

    def discard(self) -> None:
        """For a run that ended before its first step, so that it can be started again. The logs stay."""
        for name in ("run.json", "metrics.jsonl", "eval.jsonl"):
            (self.path / name).unlink(missing_ok=True)
        if self._bucket_is_new:
            shutil.rmtree(self._config.bucket_url, ignore_errors=True)

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def add_answers(self, records: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / "eval.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record, default=str) + "\n" for record in records)


def resolved(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json") | {"bucket": config.bucket_url}
