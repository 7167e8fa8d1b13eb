"""`samples.jsonl`: a bounded sample of a run's scored groups, for the report."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

from noria.report.run_log import SAMPLES_FILE, SAMPLES_VERSION, read_samples
from noria.task.data import as_text
from noria.task.rewards import Answers
from noria.task.scoring import Scores

_GROUPS = 50
_COMPLETIONS = 4
_CHARACTERS = 4000
_COLUMNS, _COLUMN_CHARACTERS = 32, 400


class Samples:
    """Keeps one group from each fiftieth of the run."""

    def __init__(self, folder: Path, max_steps: int) -> None:
        self._folder = folder
        self._stride = math.ceil(max_steps / _GROUPS)
        self._last_part: int | None = None

    def offer(self, step: int, answers: Answers, scores: Scores) -> None:
        part = step // self._stride
        if part == self._last_part:
            return
        path = self._folder / SAMPLES_FILE
        if self._last_part is None:
            # A resumed run takes the later steps again.
            kept = [group for group in read_samples(self._folder) if group["step"] // self._stride < part]
            path.write_text("".join(json.dumps(group) + "\n" for group in kept), encoding="utf-8")
        self._last_part = part
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(_record(step, answers, scores)) + "\n")


def _record(step: int, answers: Answers, scores: Scores) -> dict[str, Any]:
    prompt, texts = as_text(answers.prompt), answers.texts
    ranked = sorted(
        zip(scores.totals, range(len(texts)), strict=True), key=lambda c: math.inf if math.isnan(c[0]) else -c[0]
    )
    # The best and the worst, whose difference is what the step learns.
    if len(ranked) > _COMPLETIONS:
        ranked = ranked[: _COMPLETIONS // 2] + ranked[-_COMPLETIONS // 2 :]
    completions = [
        {"text": _short(texts[place]), "reward": _score(reward)} | _parts(scores, place) | scores.extra_of(place)
        for reward, place in ranked
    ]
    record = {"format_version": SAMPLES_VERSION, "step": step, "prompt": _short(prompt), "completions": completions}
    columns = itertools.islice(answers.example.columns.items(), _COLUMNS)
    return record | {"columns": {name: _short(str(value), _COLUMN_CHARACTERS) for name, value in columns}}


def _score(value: float) -> float | None:
    return None if math.isnan(value) else value


def _parts(scores: Scores, place: int) -> dict[str, Any]:
    parts = {name: _score(values[place]) for name, values in scores.by_function.items()}
    return {"rewards": parts} if len(parts) > 1 else {}


def _short(text: str, most: int = _CHARACTERS) -> str:
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[{len(text) - most} characters left out]\n{text[-half:]}"
