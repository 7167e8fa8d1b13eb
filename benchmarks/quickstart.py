"""Trains the quick start on several seeds, and scores each saved adapter again with transformers and PEFT alone.

"Format only" is the base model choosing the likeliest of the three names in the question: what training would reach if
it taught nothing but the form of an answer.
"""

import argparse
import copy
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

EXAMPLE = Path(__file__).parents[1] / "examples/quickstart"
CONFIG = tomllib.loads((EXAMPLE / "run.toml").read_text())
ROWS = [json.loads(line) for line in (EXAMPLE / "test.jsonl").read_text().splitlines()]
TOKENIZER = transformers.AutoTokenizer.from_pretrained(CONFIG["model"])


def base_model() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(CONFIG["model"], dtype=torch.float32)


@torch.no_grad()
def answer(model: Any, max_new_tokens: int) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
    """Each held-out row, its greedy answer and the logits of the first token. The common preamble is computed once."""
    prompts = TOKENIZER.apply_chat_template([row["prompt"] for row in ROWS], add_generation_prompt=True)["input_ids"]
    common = next(i for i, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1)
    preamble = model(torch.tensor([prompts[0][:common]]), logits_to_keep=1).cache
    for length in set(map(len, prompts)):
        rows, tokens = zip(*((row, p) for row, p in zip(ROWS, prompts, strict=True) if len(p) == length), strict=True)
        cache, inputs = copy.deepcopy(preamble), torch.tensor(tokens)
        cache.batch_repeat_interleave(len(rows))
        output = model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            cache=cache,
            do_sample=False,
            max_new_tokens=max_new_tokens,
            output_logits=True,
            return_dict_in_generate=True,
        )
        texts = TOKENIZER.batch_decode(output.sequences[:, length:], skip_special_tokens=True)
        yield from zip(rows, texts, output.logits[0], strict=True)


def exact_match(model: Any) -> float:
    answers = answer(model, CONFIG["max_completion_length"])
    return statistics.fmean(text.strip() == row["answer"] for row, text, _ in answers)


def format_only(model: Any) -> float:
    right = []
    for row, _, logits in answer(model, 1):
        names = re.findall(r"(\w+) lives in \w+\.", row["prompt"][-1]["content"])
        first_tokens = [TOKENIZER(name).input_ids[0] for name in names]
        right.append(names[logits[first_tokens].argmax()] == row["answer"])
    return statistics.fmean(right)


def train(output: Path, *settings: str) -> tuple[list[dict[str, float]], float]:
    options = [f"--set={setting}" for setting in (f"output_dir={output}", "device=cpu", *settings)]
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
