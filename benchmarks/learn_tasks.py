"""The tasks on which trainers are compared by what they learn: their rows, and one reward each."""

import itertools
import json
import re
import runpy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from defaults import EXAMPLE, write_banking77, write_snips

Chats = list[list[dict[str, str]]]

_OF_THE_EXAMPLE = runpy.run_path(str(EXAMPLE / "rewards.py"))
SLOTS_QUESTION = "Request: {text}\n\nCopy the request's words into a JSON object with these keys: {keys}."
SLOTS_EXAMPLE = "Book a taxi for two to Oslo at noon", [["riders", "two"], ["city", "Oslo"], ["time", "noon"]]
# Fewer would make short answers.
FEWEST_SLOTS, SLOTS_HELD_OUT = 3, 100


def intent_reward(completions: Chats, label: list[str], labels: list[list[str]], **_: object) -> list[float]:
    right, alone = _OF_THE_EXAMPLE["accuracy"](completions, label, labels), _OF_THE_EXAMPLE["label_alone"]
    return [a + 0.2 * b for a, b in zip(right, alone(completions, labels), strict=True)]


def slots_reward(completions: Chats, slots: list[list[list[str]]], **_: object) -> list[float]:
    """F1 over the pairs of a slot and its value. Text around the pairs is passed over."""
    scores = []
    for reply, right in zip(completions, slots, strict=True):
        given, wanted = (
            Counter((name, value.strip().lower()) for name, value in pairs)
            for pairs in (re.findall(r'"(\w+)"\s*:\s*"([^"]*)"', reply[0]["content"]), right)
        )
        scores.append(2 * (given & wanted).total() / (given.total() + wanted.total()))
    return scores


def write_slots(data: Path, folder: Path) -> None:
    def question(text: str, slots: list[list[str]]) -> dict[str, str]:
        return {"role": "user", "content": SLOTS_QUESTION.format(text=text, keys=", ".join(sorted(dict(slots))))}

    answer = json.dumps(dict(SLOTS_EXAMPLE[1]), indent=2, sort_keys=True)
    example = [question(*SLOTS_EXAMPLE), {"role": "assistant", "content": answer}]
    for split, most in (("train", None), ("test", SLOTS_HELD_OUT)):
        rows = read_rows(data / f"snips/{split}.jsonl")
        usable = (row for row in rows if len(dict(row["slots"])) == len(row["slots"]) >= FEWEST_SLOTS)
        with (folder / f"{split}.jsonl").open("w") as output:
            for row in itertools.islice(usable, most):
                prompt = [*example, question(row["text"], row["slots"])]
                print(json.dumps({"prompt": prompt, "slots": row["slots"]}), file=output)


def read_rows(file: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, file.read_text().splitlines()))


@dataclass(frozen=True)
class Task:
    # From the data's folder, it writes train.jsonl and test.jsonl into the other.
    write: Callable[[Path, Path], None]
    reward: Callable[..., list[float]]
    max_completion_length: int
    # The task on which its learning rates are chosen.
    tuned_on: str


TASKS = {
    "snips": Task(write_snips, intent_reward, 6, "snips"),
    "slots": Task(write_slots, slots_reward, 72, "slots"),
    "banking77": Task(write_banking77, intent_reward, 6, "snips"),
}
