"""What a verdict says otherwise of the speed of a run whose objective is not GRPO."""

from typing import Any

from noria.report.run_log import RunLog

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
        return verdict | _supervised_speed(verdict, log)
    if log.config.get("objective") == "distill":
        return verdict | _teacher_speed(verdict)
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
        "beyond_settings": [],
        "missing": [],
        "phases": [],
        "figures": {"first_step": steps[0]["step"], "last_step": steps[-1]["step"], "step_s": total / len(steps)},
    }
