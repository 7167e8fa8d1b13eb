"""examples/trl/lora.py on SNIPS, on TRL and on Noria with only its import changed.

DATA has the folder snips. The times are of the whole script, with the processes that it starts. Accuracy is that of
greedy answers by transformers and PEFT, from the adapter that the script has saved.
"""

import argparse
import itertools
import json
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers
from defaults import SNIPS_HELD_OUT

SCRIPT = Path(__file__).parents[1] / "examples/trl/lora.py"
IMPORT = "from {} import GRPOConfig, GRPOTrainer"
BATCH = 30


def run_script(package: str, data: Path, folder: Path) -> tuple[float, float]:
    """Its wall and CPU seconds."""
    source = SCRIPT.read_text()
    assert IMPORT.format("noria") in source
    (folder / "script.py").write_text(source.replace(IMPORT.format("noria"), IMPORT.format(package)))
    variables = {"DATA": str(data / "snips/train.jsonl"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    began, used = time.monotonic(), cpu_of_children()
    subprocess.run([sys.executable, "script.py"], cwd=folder, env=os.environ | variables, stdout=sys.stderr, check=True)
    return time.monotonic() - began, cpu_of_children() - used


def cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def accuracy(task: dict, rows: list[dict], adapter: Path | None) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(task["MODEL"], padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(task["MODEL"], dtype=torch.float32)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    answers = []
    for first in range(0, len(rows), BATCH):
        chats = [task["to_prompt"](row)["prompt"] for row in rows[first : first + BATCH]]
        batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        tokens = model.generate(**batch, max_new_tokens=4, do_sample=False)[:, batch["input_ids"].shape[1] :]
        answers += [[{"content": text}] for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)]
    return sum(task["accuracy"](answers, [row["label"] for row in rows])) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--packages", nargs="+", choices=["noria", "trl"], default=["noria", "trl"])
    arguments = parser.parse_args()
    task = runpy.run_path(str(SCRIPT))
    with (arguments.data / "snips/test.jsonl").open() as lines:
        rows = list(map(json.loads, itertools.islice(lines, SNIPS_HELD_OUT)))
    before, table = accuracy(task, rows, None), []
    for package in arguments.packages:
        with tempfile.TemporaryDirectory() as scratch:
            wall_s, cpu_s = run_script(package, arguments.data.resolve(), Path(scratch))
            after = accuracy(task, rows, Path(scratch, "runs/lora"))
        table.append(f"| {package} | {wall_s:.0f} | {cpu_s:.0f} | {before:.1%} | {after:.1%} |")
        print(table[-1], file=sys.stderr, flush=True)
    print("| Import | Wall, s | CPU, s | Accuracy before | After |", "|---|---:|---:|---:|---:|", *table, sep="\n")


if __name__ == "__main__":
    main()
