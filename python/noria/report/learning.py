"""Whether a run has failed to learn, which matters more than its speed."""

import itertools
import math

from noria.report.run_log import RunLog

_FEWEST_STEPS = 20
_COLLAPSE = 0.2  # Of the held-out reward.
_USUAL_PROMPTS = 100


def trouble(log: RunLog) -> str | None:
    """A few sentences, or None if the log shows neither a collapse nor a reward that stands still."""
    return _collapse(log) or _standstill(log)


def _collapse(log: RunLog) -> str | None:
    if not log.evaluations:
        return None
    (peak_step, peak), (step, last) = max(log.evaluations, key=lambda each: each[1]), log.evaluations[-1]
    if peak - last <= max(_COLLAPSE * max(abs(peak), abs(last)), 2 * _held_out_noise(log, peak, last)):
        return None
    fall = f"The held-out reward fell from {peak:.3g} at step {peak_step:.0f} to {last:.3g} at step {step:.0f}."
    if not log.folder or peak_step == 0:
        return f"{fall} Lower learning_rate, and check that the reward cannot be gamed."
    best = f" The best weights are in {log.folder / 'best'}." if (log.folder / "best").exists() else ""
    return f"{fall}{best} To go on from before the fall, lower learning_rate and use --resume-from STEP."


def _standstill(log: RunLog) -> str | None:
    rewards = [reward for _, reward in log.series("reward")]
    if len(rewards) < _FEWEST_STEPS:
        return None
    if len(log.evaluations) > 1:
        first, last = log.evaluations[0][1], log.evaluations[-1][1]
        if last - first > _held_out_noise(log, first, last):
            return None
    quarter = len(rewards) // 4
    start, end = _mean(rewards[:quarter]), _mean(rewards[-quarter:])
    # From neighbouring steps, so that a trend does not count as noise.
    noise = math.hypot(*(b - a for a, b in itertools.pairwise(rewards))) / math.sqrt(2 * (len(rewards) - 1))
    # A run may learn all that it can in its first few steps.
    for count in {min(quarter, 4**power) for power in range(6)}:
        if end - _mean(rewards[:count]) > 2.5 * noise * math.sqrt(1 / count + 1 / quarter) + 1e-9 * abs(end):
            return None
    return (
        f"The reward has not risen beyond its noise: it was {start:.3g} in the first quarter of the steps and "
        f"{end:.3g} in the last. Unless that is its ceiling, a faster run will not help. Check that the reward tells "
        f"good completions from bad, then try a {'lower' if end < start - noise else 'higher'} learning_rate or more "
        "steps."
    )


def _mean(values: list[float]) -> float:
    return sum(value / len(values) for value in values)


def _held_out_noise(log: RunLog, one: float, other: float) -> float:
    """The standard error of a difference. Rewards from 0 to 1 vary at most as coin tosses do."""
    prompts = max((count for _, count in log.series("eval/prompts") if count >= 1), default=_USUAL_PROMPTS)
    spreads = (math.sqrt(mean * (1 - mean)) if 0 <= mean <= 1 else abs(mean) / 2 for mean in (one, other))
    return math.hypot(*spreads) / math.sqrt(prompts)
