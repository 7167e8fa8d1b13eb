"""The faults of a run's learning, which matter more than its speed. docs/reading-a-run.md gives each one's rule."""

import json
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from noria.report.progress import CERTAIN, LIKELY, Progress
from noria.report.run_log import RunLog
from noria.report.trend import Trend

_FEWEST_RECORDS, _FEWEST_FOR_A_GAIN = 8, 20
_COLLAPSED_SHARE, _COLLAPSED_NATS = 0.2, 0.3
# The default rates of the narrowest model, with LoRA and without.
_AMPLE_RATE = {True: 3e-4, False: 3e-5}
_RUNAWAY_KL = 0.3
_LOSS_RISE = 0.1  # Of the lowest held-out loss.
_BETA = 0.04
# Sampled from the server's own distribution, the ratio's expectation is 1 however stale the samples are.
_RATIO_DRIFT, _HIGH_KL, _LATEST_RECORDS = 0.01, 0.05, 16

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Fault:
    name: str
    finding: str
    # Those that the log has the present values for.
    settings: Settings = field(default_factory=dict)
    # It rests on a gain that has not come, which more steps may yet bring.
    is_provisional: bool = False

    @property
    def text(self) -> str:
        changes = " and ".join(f"{key} = {json.dumps(value)}" for key, value in self.settings.items())
        return f"{self.finding} Set {changes}." if changes else self.finding


def faults(log: RunLog) -> list[Fault]:
    """Those that hold at the end of the log, causes first."""
    run = Progress(log)
    # The other objectives do not climb the training reward.
    if (objective := log.config.get("objective", "grpo")) != "grpo":
        figure = ("teacher_kl", "KL from the teacher") if objective == "distill" else ("loss", "loss")
        first = _memorizing(run) or _rate_too_high(run, by_training=False) or _no_descent(run, *figure)
        return [first] if first else []
    overfit = _overfitting(run)
    too_high = _rate_too_high(run) if not (overfit and run.held_out_fell) else None
    collapse = _entropy_collapse(run)
    silence = None if collapse else _no_signal(run)
    standstill = None if too_high or collapse or silence else _standstill(run)
    found = [too_high, collapse, silence, standstill, overfit, _reward_conflict(run), _truncation(run)]
    return list(filter(None, found))


def ratio_drift(log: RunLog) -> str | None:
    def typical(metric: str, neutral: float) -> float:
        """How far most of the latest steps are from neutral. One with few trained tokens may be far off by chance."""
        values = sorted(record[metric] for record in log.latest[-_LATEST_RECORDS:] if metric in record)
        if len(values) < 5:
            return math.nan
        return min(max(neutral, values[len(values) // 5]), values[-1 - len(values) // 5])

    ratio, kl = typical("ratio", 1), typical("kl", 0)
    if log.config.get("objective") == "sft" or not (abs(ratio - 1) >= _RATIO_DRIFT or kl >= _HIGH_KL):
        return None
    figures = " and ".join(f"{name} of {x:.4g}" for name, x in [("a ratio", ratio), ("a KL", kl)] if math.isfinite(x))
    finding = (
        f"Ratio drift: the trainer and the sampler disagree, with {figures}. Check that the replicas serve the "
        "trainer's weights with its sampling settings. If they do, the weights move too far between versions."
    )
    return Fault("ratio_drift", finding, _rate(Progress(log).rate / 2)).text


def _rate_too_high(run: Progress, by_training: bool = True) -> Fault | None:
    if run.held_out_fell:
        peak, last, folder = run.best_held_out, run.held_out[-1], run.log.folder
        finding = (
            f"The held-out reward fell from {peak.value:.3g} at step {peak.step:.0f} to {last.value:.3g} at step "
            f"{last.step:.0f}. The learning rate is too high, or the reward can be gamed."
        )
        if folder and peak.step > 0:
            finding += f" The best weights are in {folder / 'best'}." if (folder / "best").exists() else ""
            finding += " To go on from before the fall, use --resume-from STEP."
    elif by_training and (sign := _fall(run) or _lurch(run)):
        finding = f"The learning rate is too high: {sign}."
    else:
        return None
    return Fault("rate_too_high", finding, _rate(run.rate / (10 if _lurch(run) else 3)))


def _fall(run: Progress) -> str | None:
    peak, end = run.reward.peak(), run.reward.end
    # Prompts may have become harder, which a later evaluation shows.
    is_cleared = run.held_out_rose and run.held_out[-1].step >= end.step
    if len(run.reward) < 2 * _FEWEST_RECORDS or is_cleared or not peak.far_above(end, CERTAIN + 1, 0.2):
        return None
    return f"the reward fell from {peak.value:.3g} near step {peak.step:.0f} to {end.value:.3g}"


def _lurch(run: Progress) -> str | None:
    """Updates changed the policy out of recognition, and it is getting nowhere."""
    if len(run.reward) < _FEWEST_FOR_A_GAIN or run.at_the_top or run.held_out_rose:
        return None
    kl = run.trend("kl").values
    if not run.gained and len(kl) >= _FEWEST_RECORDS and statistics.median_low(kl) >= _RUNAWAY_KL:
        return f"the model is a KL of {statistics.median_low(kl):.2g} from its sampler, and the reward has not risen"
    if run.log.span > 1 or any(run.reward.end.far_above(level, LIKELY, 0.25) for level in run.reward.beginnings()):
        return None
    if len(entropies := run.entropy.values) >= 2:
        low, high = sorted([entropies[0], then := statistics.median_low(entropies[1:6])])
        if high - low > 1 and high > 3 * low:
            return f"the first updates took the entropy from {entropies[0]:.3g} to {then:.2g}, for little reward"
    # Saturated layers pass no gradient, although the groups have a signal.
    if len(norms := run.trend("grad_norm").values) >= 16 and run.flat.level(0, 16).value < 0.25:
        first, then = min(norms[:2]), statistics.median_low(norms[4:16])
        if then < first / 10:
            return f"the first updates took the gradient's norm from {first:.3g} to {then:.2g}, for little reward"
    return None


def _entropy_collapse(run: Progress) -> Fault | None:
    if len(run.reward) < _FEWEST_RECORDS or len(run.entropy) < 2 or not run.is_stuck:
        return None
    start = max(level.value for level in run.entropy.beginnings())
    if run.is_silent:
        # Entropy is logged only for groups with a signal, so its last values are from before the end.
        end = min(run.entropy.values[-3:])
        has_collapsed = end < start / 2 and run.flat.level(0, 2).value <= 0.75
    else:
        end = run.entropy.end.value
        is_low = end < min(_COLLAPSED_SHARE * start, _COLLAPSED_NATS)
        # A policy that is sure of what it has learnt still finds prompts to learn from.
        has_collapsed = is_low and len(run.reward) >= _FEWEST_FOR_A_GAIN and not run.gained
    if not has_collapsed:
        return None
    finding = (
        f"The entropy has collapsed, from {start:.3g} to {end:.2g}, and the reward is stuck at "
        f"{run.reward.end.value:.3g}: the model no longer tries other answers. Start again, or from an earlier "
        "checkpoint, with smaller updates."
    )
    return Fault("entropy_collapse", finding, _rate(run.rate / (10 if _lurch(run) else 3)))


def _no_signal(run: Progress) -> Fault | None:
    share, is_silent = run.flat.end.value, run.is_silent
    is_faint = share >= 0.75 and len(run.flat) >= _FEWEST_FOR_A_GAIN and not run.gained
    if not ((is_silent or is_faint) and run.is_stuck):
        return None
    finding = f"No reward signal in {min(share, 1):.0%} of groups: their rewards are all equal"
    finding += f" (the mean reward is {run.reward.end.value:.3g})" if len(run.reward) else ""
    if run.flat.values[0] <= 0.25 and is_silent:
        finding += ". There was one at first, so the model has settled too soon. Start again with smaller updates."
        return Fault("no_signal", finding, _rate(run.rate / 3))
    finding += (
        ", so they give no gradient at any learning rate. The prompts are too easy or too hard, or the reward is too "
        "coarse. Read the samples, and give partial credit. Larger groups find more of the rare differences."
    )
    return Fault("no_signal", finding, _larger(run, "num_generations"), is_provisional=not is_silent)


def _standstill(run: Progress) -> Fault | None:
    if len(run.reward) < _FEWEST_FOR_A_GAIN or run.gained or run.at_the_top:
        return None
    finding = (
        f"The reward has not risen beyond its noise: it was {run.reward.start.value:.3g} in the first fifth of the "
        f"steps and {run.reward.end.value:.3g} in the last."
    )
    ample = _AMPLE_RATE[run.log.config.get("use_peft") is not False]
    if run.policy_is_still and not run.rate >= ample:
        finding += " The model has hardly changed, so the learning rate is too low."
        return Fault("rate_too_low", finding, _rate(max(10 * run.rate, ample / 10)), is_provisional=True)
    finding += (
        " Unless that is its ceiling, a faster run will not help. Check that the reward tells good completions from "
        "bad before you change learning_rate. More samples in a step lower the noise."
    )
    return Fault("no_gain", finding, _larger(run), is_provisional=True)


def _overfitting(run: Progress) -> Fault | None:
    if len(run.held_out) < 2 or len(run.reward) < 2 * _FEWEST_RECORDS:
        return None
    best, last = run.best_held_out, run.held_out[-1]
    now = run.reward.around(last.step)
    # Held-out answers are greedy and may start higher. Catching up with them is no fault.
    if not now.above(last, LIKELY):
        return None
    for earlier in (best, run.held_out[0]):
        then = run.reward.around(earlier.step)
        gain, followed = now.value - then.value, last.value - earlier.value
        # Held-out noise is that of two evaluations, and could hide a gain of this size.
        is_beyond_noise = gain - followed > LIKELY * math.hypot(now.error, then.error, last.error, earlier.error)
        is_left_behind = followed < gain / 4 and (run.held_out_fell or not run.held_out_rose)
        if now.far_above(then, CERTAIN, 0.1) and is_beyond_noise and is_left_behind:
            finding = (
                f"The training reward has left the held-out reward behind: from step {earlier.step:.0f} to "
                f"{last.step:.0f} it rose from {then.value:.3g} to {now.value:.3g}, while the held-out one went from "
                f"{earlier.value:.3g} to {last.value:.3g}. Train on more varied rows, like the held-out ones."
            )
            if run.held_out_fell and best.step >= 1:
                return Fault("overfitting", f"{finding} Or stop at the best step.", {"max_steps": int(best.step)})
            beta = run.log.config.get("beta")
            settings = {"beta": max(_BETA, 2 * beta) if isinstance(beta, float) and beta < 1e3 else _BETA}
            return Fault("overfitting", f"{finding} A KL term keeps the model nearer to its start.", settings)
    return None


def _memorizing(run: Progress) -> Fault | None:
    if not (losses := run.log.series("eval/loss")):
        return None
    (best_step, best), (step, last) = min(losses, key=lambda each: each[1]), losses[-1]
    if last <= (1 + _LOSS_RISE) * best:
        return None
    rise = f"The held-out loss rose from {best:.3g} at step {best_step:.0f} to {last:.3g} at step {step:.0f}."
    if best_step == losses[0][0]:
        finding = f"{rise} The learning rate is too high, or the held-out rows are unlike the training rows."
        return Fault("rate_too_high", finding, _rate(run.rate / 3))
    finding = f"{rise} The model is learning its rows by heart: add rows, or stop at the best step."
    return Fault("overfitting", finding, {"max_steps": int(best_step)})


def _no_descent(run: Progress, metric: str, name: str) -> Fault | None:
    descent = Trend([(step, -value) for step, value in run.log.series(metric)])
    if len(descent) < _FEWEST_FOR_A_GAIN or descent.rose(LIKELY):
        return None
    finding = (
        f"The {name} has not fallen beyond its noise: it was {-descent.start.value:.3g} in the first fifth of the "
        f"steps and {-descent.end.value:.3g} in the last."
    )
    if descent.start.above(descent.end, LIKELY):
        return Fault("rate_too_high", finding, _rate(run.rate / 3), is_provisional=True)
    return Fault("no_gain", finding, _rate(3 * run.rate), is_provisional=True)


def _reward_conflict(run: Progress) -> Fault | None:
    weights, trends = run.log.reward_weights, run.rewards()
    # A reward with a negative weight should fall, and without their names nothing says which that is.
    listed = run.log.config.get("reward_weights")
    if not weights and isinstance(listed, list) and any(isinstance(each, float) and each < 0 for each in listed):
        return None
    better, worse = [], []
    for name, trend in trends.items():
        if len(trend) >= 2 * _FEWEST_RECORDS:
            start, end = (trend.end, trend.start) if weights.get(name, 1) < 0 else (trend.start, trend.end)
            better += [name] if end.far_above(start, CERTAIN, 0.1) else []
            worse += [name] if start.far_above(end, CERTAIN, 0.1) else []
    if not (better and worse):
        return None
    gain, loss = (
        f"{name} went from {trends[name].start.value:.3g} to {trends[name].end.value:.3g}"
        for name in (better[0], worse[0])
    )
    finding = (
        f"One reward rises while another falls: {gain}, and {loss}. The model trades one for the other, so read the "
        f"samples for a way to game {better[0]}, or give {worse[0]} more weight."
    )
    raised = [(2 * weight or 1.0) if name == worse[0] else weight for name, weight in weights.items()]
    return Fault("reward_conflict", finding, {"reward_weights": raised} if worse[0] in weights else {})


def _truncation(run: Progress) -> Fault | None:
    start, end = run.truncated.start, run.truncated.end
    if len(run.truncated) < _FEWEST_RECORDS or not end.value >= 0.3 or run.at_the_top:
        return None
    grew = end.above(start, CERTAIN) and end.value - start.value >= 0.2
    # A task may read only the start of each answer, and a model may be learning to be brief.
    is_harmless = run.gained and (end.value >= 0.9 or end.value < 0.5 or start.far_above(end, LIKELY, 0.1))
    if is_harmless and not grew:
        return None
    finding = f"Answers are truncated: {min(end.value, 1):.0%} reach max_completion_length"
    finding += f", up from {start.value:.0%}" if grew else ""
    finding += ", and the rewards see only their start. Give them more room, if the model's context has it."
    longest = max((length for _, length in run.log.series("completions/max_length")), default=None)
    limit = _count(run.log.config.get("max_completion_length", longest))
    return Fault("truncation", finding, {"max_completion_length": 2 * limit} if limit else {}, is_provisional=not grew)


def _rate(rate: float) -> Settings:
    return {"learning_rate": float(f"{rate:.2g}")} if 0 < rate < 1e9 else {}


def _count(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 1 <= value < 2**29 else None


def _larger(run: Progress, *also: str) -> Settings:
    """Twice the samples in a step, and twice these settings, with a queue that holds the step."""
    config = run.log.config
    doubled = {key: 2 * count for key in (*also, "per_device_train_batch_size") if (count := _count(config.get(key)))}
    samples, queue = _count(run.log.setup.samples_per_step), _count(config.get("queue_maxsize"))
    return doubled | ({"queue_maxsize": 2 * queue} if samples and queue and queue < 2 * samples else {})
