"""`samples.jsonl`: a bounded sample of a run's scored groups, for the report."""

import json
import math
from pathlib import Path
from typing import Any

from noria.data import as_text
from noria.rewards import Answers
from noria.run_log import json_lines
from noria.scoring import Scores

FILE = "samples.jsonl"
FORMAT_VERSION = 1
_GROUPS = 50
_COMPLETIONS = 4
_CHARACTERS = 4000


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
        path = self._folder / FILE
        if self._last_part is None:
            # A resumed run takes the later steps again.
            kept = [group for group in read_samples(self._folder) if group["step"] // self._stride < part]
            path.write_text("".join(json.dumps(group) + "\n" for group in kept), encoding="utf-8")
        self._last_part = part
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(_record(step, answers, scores)) + "\n")


def read_samples(folder: Path) -> list[dict[str, Any]]:
    path = folder / FILE
    groups = json_lines(path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else "")
    return [group for group in groups if group and group.get("format_version") == FORMAT_VERSION]


def _record(step: int, answers: Answers, scores: Scores) -> dict[str, Any]:
    prompt, texts = as_text(answers.prompt), answers.texts
    ranked = sorted(
        zip(scores.totals, range(len(texts)), strict=True), key=lambda c: math.inf if math.isnan(c[0]) else -c[0]
    )
    # The best and the worst, whose difference is what the step learns.
    if len(ranked) > _COMPLETIONS:
        ranked = ranked[: _COMPLETIONS // 2] + ranked[-_COMPLETIONS // 2 :]
    completions = [
        {"text": _short(texts[place]), "reward": None if math.isnan(reward) else reward} | scores.extra_of(place)
        for reward, place in ranked
    ]
    return {"format_version": FORMAT_VERSION, "step": step, "prompt": _short(prompt), "completions": completions}


def _short(text: str) -> str:
    if len(text) <= _CHARACTERS:
        return text
    half = _CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - _CHARACTERS} characters left out]\n{text[-half:]}"
