"""Trains the quick start on several seeds, and scores each saved adapter again with transformers and PEFT alone.

"Format only" is the base model choosing the likeliest of the three names in the question: what training would reach if
it taught nothing but the form of an answer.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

EXAMPLE = Path(__file__).parents[1] / "examples/quickstart"
CONFIG = tomllib.loads((EXAMPLE / "run.toml").read_text())
ROWS = [json.loads(line) for line in (EXAMPLE / "test.jsonl").read_text().splitlines()]
TOKENIZER = transformers.AutoTokenizer.from_pretrained(CONFIG["model"], padding_side="left")


def base_model() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(CONFIG["model"], dtype=torch.float32)


def batches() -> Any:
    for start in range(0, len(ROWS), 20):
        rows = ROWS[start : start + 20]
        chats = [row["prompt"] for row in rows]
        yield rows, TOKENIZER.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")


def exact_match(model: Any) -> float:
    right = []
    for rows, inputs in batches():
        outputs = model.generate(**inputs, do_sample=False, max_new_tokens=CONFIG["max_completion_length"])
        texts = TOKENIZER.batch_decode(outputs[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        right += [text.strip() == row["answer"] for text, row in zip(texts, rows, strict=True)]
    return statistics.fmean(right)


@torch.no_grad()
def format_only(model: Any) -> float:
    right = []
    for rows, inputs in batches():
        for row, logits in zip(rows, model(**inputs, logits_to_keep=1).logits[:, -1], strict=True):
            names = re.findall(r"(\w+) lives in \w+\.", row["prompt"][-1]["content"])
            first_tokens = [TOKENIZER(name).input_ids[0] for name in names]
            right.append(names[logits[first_tokens].argmax()] == row["answer"])
    return statistics.fmean(right)


def train(output: Path, *settings: str) -> tuple[list[dict[str, float]], float]:
    options = [f"--set={setting}" for setting in (f"output_dir={output}", *settings)]
    start = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "noria", "train", EXAMPLE / "run.toml", *options], check=True, stdout=subprocess.DEVNULL
    )
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()], time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for seed in arguments.seeds:
            output = Path(scratch) / str(seed)
            records, seconds = train(output, f"seed={seed}")
            before, after = (record["eval/reward"] for record in records if "eval/reward" in record)
            stale = records[-2]["tokens/stale_total"] / records[-2]["tokens/generated_total"]
            reloaded = exact_match(peft.PeftModel.from_pretrained(base_model(), output / "adapter"))
            scores = f"{before:.1%} -> {after:.1%}, with PEFT {reloaded:.1%}"
            print(f"seed {seed}: {scores}, stale {stale:.2%}, {seconds:.0f} s", flush=True)

        records, _ = train(Path(scratch) / "on-policy", "max_staleness=0", "max_steps=12", "eval_dataset=")
        errors = [abs(record["ratio"] - 1) for record in records if "ratio" in record]
        print(f"max_staleness = 0: the mean ratio is within {max(errors):.1e} of 1 on each of {len(errors)} steps")
    print(f"format only: {format_only(base_model()):.1%}")


if __name__ == "__main__":
    main()
