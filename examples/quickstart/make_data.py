"""Writes train.jsonl and test.jsonl: three people, three cities, and a question about one of them."""

import json
import random
from pathlib import Path

NAMES = ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Alice", "Jack", "Laura", "Mark"]
CITIES = ["Paris", "Rome", "Tokyo", "Cairo", "Lima", "Oslo", "Berlin", "Madrid", "London", "Dublin"]
# Two worked examples show the form of an answer, so that what training adds is reading and not formatting.
PREAMBLE = [
    {"role": "system", "content": "Answer in one word."},
    {"role": "user", "content": "Tom lives in Bern. Sara lives in Delhi. Who lives in Delhi?"},
    {"role": "assistant", "content": "Sara"},
    {"role": "user", "content": "Paul lives in Boston. Nina lives in Sydney. Who lives in Boston?"},
    {"role": "assistant", "content": "Paul"},
]


def make_rows(count: int) -> list[str]:
    """No two rows state the same set of facts, in any order."""
    rng = random.Random(0)
    rows: dict[frozenset[tuple[str, str]], str] = {}
    while len(rows) < count:
        facts = list(zip(rng.sample(NAMES, 3), rng.sample(CITIES, 3), strict=True))
        name, city = rng.choice(facts)
        question = " ".join(f"{who} lives in {where}." for who, where in facts) + f" Who lives in {city}?"
        row = {"prompt": [*PREAMBLE, {"role": "user", "content": question}], "answer": name}
        rows.setdefault(frozenset(facts), json.dumps(row, separators=(",", ":")) + "\n")
    return list(rows.values())


if __name__ == "__main__":
    rows = make_rows(800)
    Path(__file__).with_name("test.jsonl").write_text("".join(rows[:200]))
    Path(__file__).with_name("train.jsonl").write_text("".join(rows[200:]))
