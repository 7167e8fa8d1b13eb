"""What examples/reasoning_gym gains on held-out seeds. The task's scorer gives part of a point to a wordy answer."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/reasoning_gym/run.toml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="settings")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            options = [f"--set={each}" for each in (f"output_dir={folder}", f"seed={seed}", *arguments.settings)]
            start = time.monotonic()
            subprocess.run([sys.executable, "-m", "noria", "train", EXAMPLE, *options], check=True, stdout=sys.stderr)
            print(f"seed {seed}: {time.monotonic() - start:.0f} s")
            answers = [json.loads(line) for line in (Path(folder) / "eval.jsonl").read_text().splitlines()]
        for step in sorted({answer["step"] for answer in answers}):
            rewards = [answer["reward"] for answer in answers if answer["step"] == step]
            exact, contained = rewards.count(1) / len(rewards), 1 - rewards.count(0) / len(rewards)
            print(
                f"  step {step}: reward {statistics.fmean(rewards):.3f}, exact {exact:.1%}, any credit {contained:.1%}"
            )


if __name__ == "__main__":
    main()
