"""What a verdict says otherwise of a run whose objective is not GRPO."""

import itertools
import math
import statistics
from typing import Any

from noria.report.run_log import RunLog

_FEWEST_STEPS = 20
# Of the lowest held-out loss.
_RISE = 0.1
_TRAINER_SETTINGS = ("token_budget", "gradient_checkpointing", "activation_memory_gib", "save_steps")
_PARTS = {
    "perf/fwd_bwd_s": "the forward and backward passes",
    "perf/rollout_wait_s": "waiting for rows",
    "perf/optimizer_s": "the optimizer",
    "perf/weight_sync_s": "publishing",
    "perf/checkpoint_s": "checkpoints",
}


def amended(verdict: dict[str, Any], log: RunLog) -> dict[str, Any]:
    if log.config.get("objective") == "sft":
        return verdict | _supervised_speed(verdict, log) | {"learning": _overfitting(log) or _standstill(log, "loss")}
    if log.config.get("objective") == "distill":
        return verdict | _teacher_speed(verdict) | {"learning": _standstill(log, "teacher_kl", "KL from the teacher")}
    return verdict


def _teacher_speed(verdict: dict[str, Any]) -> dict[str, Any]:
    if verdict["bottleneck"] != "reward":
        return {}
    cure = "Serve it on a device of its own, and give its URL as teacher_model."
    return {"summary": f"{verdict['summary']} The teacher's time counts as a reward's. {cure}"}


def _supervised_speed(verdict: dict[str, Any], log: RunLog) -> dict[str, Any]:
    """It has no replicas, rewards or staleness to blame."""
    steps = [record for record in log.latest if "perf/step_s" in record]
    total = sum(record["perf/step_s"] for record in steps)
    if not total > 0:
        return {}
    shares = {name: sum(record.get(name, 0) for record in steps) / total for name in _PARTS}
    largest = max(shares, key=shares.__getitem__)
    tokens = sum(record.get("batch/forwarded_tokens_per_step", 0) for record in steps)
    return {
        "bottleneck": {"perf/rollout_wait_s": "data", "perf/weight_sync_s": "sync"}.get(largest, "trainer"),
        "summary": f"A step takes {total / len(steps):.3g} s, {shares[largest]:.0%} of it for {_PARTS[largest]}.",
        "evidence": [
            f"The model reads {tokens / total:,.0f} tokens a second.",
            *(f"{share:.0%} goes to {_PARTS[name]}." for name, share in shares.items() if share >= 0.05),
        ],
        "advice": [advice for advice in verdict["advice"] if advice["setting"] in _TRAINER_SETTINGS],
        "missing": [],
        "phases": [],
        "figures": {name: value for name, value in verdict["figures"].items() if name.endswith(("_step", "_s"))},
    }


def _overfitting(log: RunLog) -> str | None:
    if not (losses := log.series("eval/loss")):
        return None
    (best_step, best), (step, last) = min(losses, key=lambda each: each[1]), losses[-1]
    if last <= (1 + _RISE) * best:
        return None
    rise = f"The held-out loss rose from {best:.3g} at step {best_step:.0f} to {last:.3g} at step {step:.0f}."
    if best_step == losses[0][0]:
        return f"{rise} Lower learning_rate, and check that the held-out rows are like the training rows."
    return f"{rise} The model is learning its rows by heart: set max_steps = {best_step:.0f}, or add rows."


def _standstill(log: RunLog, metric: str, name: str = "loss") -> str | None:
    """Of a figure that should fall."""
    values = [value for _, value in log.series(metric)]
    if len(values) < _FEWEST_STEPS:
        return None
    quarter = len(values) // 4
    start, end = statistics.fmean(values[:quarter]), statistics.fmean(values[-quarter:])
    # From neighbouring steps, so that a trend does not count as noise.
    noise = statistics.median(abs(b - a) for a, b in itertools.pairwise(values))
    # A run may learn all that it can in its first few steps.
    for count in {min(quarter, 4**power) for power in range(6)}:
        if statistics.fmean(values[:count]) - end > 2.5 * noise * math.sqrt(1 / count + 1 / quarter):
            return None
    return (
        f"The {name} has not fallen beyond its noise: it was {start:.3g} in the first quarter of the steps and "
        f"{end:.3g} in the last. Try a {'lower' if end > start + noise else 'higher'} learning_rate."
    )
