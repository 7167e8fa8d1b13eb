"""The held-out reward of the agents in examples/agents, before and after training."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples/agents"
NAMES = ["directory", "doors"]


def train(name: str, seed: int, settings: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--set={setting}" for setting in (f"output_dir={folder}", f"seed={seed}", *settings)]
        start = time.monotonic()
        command = [sys.executable, "-m", "noria", "train", EXAMPLES / f"{name}.toml", *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.monotonic() - start
        records = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
    before, *_, after = (record["eval/reward"] for record in records if "eval/reward" in record)
    curve = " ".join(f"{record['reward']:.2f}" for record in records if "reward" in record)
    return f"{name}, seed {seed}: {before:.2f} -> {after:.2f} held out, in {seconds:.0f} s; by step {curve}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="settings")
    arguments = parser.parse_args()
    for seed, name in itertools.product(arguments.seeds, arguments.agents):
        print(train(name, seed, arguments.settings), flush=True)


if __name__ == "__main__":
    main()
