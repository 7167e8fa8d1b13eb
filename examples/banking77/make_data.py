"""Turns Banking77's train.csv and test.csv into prompts for eight of its intents.

The data is by Casanueva et al. 2020, under CC BY 4.0, in the folder banking_data of
https://github.com/PolyAI-LDN/task-specific-datasets.
"""

import argparse
import csv
import json
from pathlib import Path

INTENTS = [
    "age limit",
    "atm support",
    "card arrival",
    "change pin",
    "country support",
    "exchange rate",
    "request refund",
    "terminate account",
]
QUESTION = "Classify the request as one of: {intents}.\n\nRequest: {text}\n\nAnswer with the category alone."


def convert(source: Path, target: Path) -> None:
    with source.open(encoding="utf-8", newline="") as rows, target.open("w", encoding="utf-8") as output:
        for row in csv.DictReader(rows):
            if (intent := row["category"].replace("_", " ")) in INTENTS:
                question = QUESTION.format(intents=", ".join(INTENTS), text=row["text"].strip())
                record = {"prompt": [{"role": "user", "content": question}], "label": intent, "labels": INTENTS}
                print(json.dumps(record), file=output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking_data", type=Path, help="The folder with train.csv and test.csv.")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    for split in ("train", "test"):
        convert(arguments.banking_data / f"{split}.csv", arguments.output / f"{split}.jsonl")
