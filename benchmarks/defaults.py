"""Held-out accuracy on real intents with the default settings, or with the settings given.

DATA has the folders snips and banking77. Each result is added to a file, and one that is there is not run again.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/banking77"
SNIPS_LABELS = ["playlist", "restaurant", "weather", "music", "rating", "search", "cinema"]
SNIPS_QUESTION = "Classify the request as one of: {labels}.\n\nRequest: {text}\n\nAnswer with one word."
SNIPS_HELD_OUT = 210


def write_snips(data: Path, folder: Path) -> None:
    for split, most in (("train", None), ("test", SNIPS_HELD_OUT)):
        with (data / f"snips/{split}.jsonl").open() as lines, (folder / f"{split}.jsonl").open("w") as output:
            for row in map(json.loads, itertools.islice(lines, most)):
                question = SNIPS_QUESTION.format(labels=", ".join(SNIPS_LABELS), text=row["text"])
                prompt = [{"role": "user", "content": question}]
                print(json.dumps({"prompt": prompt, "label": row["label"], "labels": SNIPS_LABELS}), file=output)


def write_banking77(data: Path, folder: Path) -> None:
    subprocess.run([sys.executable, EXAMPLE / "make_data.py", data / "banking77", "--output", folder], check=True)


TASKS = {"snips": write_snips, "banking77": write_banking77}


def train(data: Path, task: str, seed: int, settings: list[str]) -> dict[str, float]:
    """The example's config and rewards, on this task's rows."""
    with tempfile.TemporaryDirectory() as scratch:
        TASKS[task](data, folder := Path(scratch))
        places = [f"dataset={folder}/train.jsonl", f"eval_dataset={folder}/test.jsonl", f"output_dir={folder}/run"]
        options = [f"--set={setting}" for setting in (*places, f"seed={seed}", *settings)]
        start = time.monotonic()
        command = [sys.executable, "-m", "noria", "train", EXAMPLE / "run.toml", *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.monotonic() - start
        records = list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))
    before, *_, after = (record["eval/rewards/accuracy"] for record in records if "eval/reward" in record)
    return {"before": before, "after": after, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--task", choices=TASKS, default="snips")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="settings")
    parser.add_argument("--results", type=Path, default=Path("build/defaults.jsonl"))
    arguments = parser.parse_args()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    arguments.results.touch()
    known, results = list(map(json.loads, arguments.results.read_text().splitlines())), []
    for seed in arguments.seeds:
        case = {"task": arguments.task, "seed": seed, "settings": sorted(arguments.settings)}
        result = next((result for result in known if result["case"] == case), None)
        if not result:
            result = {"case": case} | train(arguments.data.resolve(), arguments.task, seed, arguments.settings)
            with arguments.results.open("a") as file:
                print(json.dumps(result), file=file)
        results.append(result)
        print(f"seed {seed}: {result['before']:.1%} -> {result['after']:.1%} in {result['seconds']:.0f} s", flush=True)
    mean = statistics.fmean(result["after"] for result in results)
    print(f"{arguments.task} with {' '.join(arguments.settings) or 'the defaults'}: mean {mean:.1%}")


if __name__ == "__main__":
    main()
