"""A task that a tiny random model can learn, and reading what a run left."""

import json

ROWS = [{"prompt": f"{i} {letter}", "letter": letter} for i in range(40) for letter in "xy"]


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
        "max_steps": 4,
        "max_completion_length": 4,
        "per_device_train_batch_size": 32,
        "learning_rate": 0.01,
        "threads": 1,
    } | changes


def read_metrics(output_dir, key="reward"):
    records = map(json.loads, (output_dir / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if key in record]
