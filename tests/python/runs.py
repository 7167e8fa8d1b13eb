"""A task that a tiny random model can learn, and reading what a run left."""

import json
import re
import tomllib

ROWS = [{"prompt": f"{i} {letter}", "letter": letter} for i in range(40) for letter in "xy"]
LEARNERS = ["native", "transformers"]


def lower_half(completion_ids, letter, **_):
    """After x, token ids from the lower half of the vocabulary are right; after y, from the upper half."""
    return [
        sum((token < 130) == (asked == "x") for token in ids) / 4
        for ids, asked in zip(completion_ids, letter, strict=True)
    ]


def settings(model, output_dir, **changes):
    return {
        "model": str(model),
        "output_dir": str(output_dir),
        "device": "cpu",
        "max_steps": 4,
        "max_completion_length": 4,
        "per_device_train_batch_size": 32,
        "learning_rate": 0.01,
        "threads": 1,
    } | changes


def write_run(folder, model, rows=ROWS, **changes):
    """The task as files, for `noria train`."""
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = settings(model, "out", dataset="rows.jsonl", reward_funcs=[f"{__file__}:lower_half"]) | changes
    (folder / "run.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in config.items()))
    return folder / "run.toml"


def pasted(text):
    """Every `key = value` in a piece of advice, as TOML reads it."""
    return tomllib.loads("\n".join(re.findall(r'\w+ = (?:\[.*?\]|".*?"|\S*[^\s.:,])', text)))


def last_record(output_dir):
    """Of a run that may be writing."""
    metrics = output_dir / "metrics.jsonl"
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return json.loads(lines[-1]) if lines else {"step": 0}


def read_metrics(output_dir, key="reward"):
    records = map(json.loads, (output_dir / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if key in record]
