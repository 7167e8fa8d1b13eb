"""What a log shows of a run's learning. A figure that it lacks is NaN, so that it proves nothing."""

import math
import re
from functools import cached_property

from noria.report.run_log import RunLog
from noria.report.trend import Level, Trend, mean, noise_of

# In standard errors. A run is given the benefit of the doubt: a gain counts sooner than a fault does.
LIKELY, CERTAIN = 2.5, 4.0
_USUAL_PROMPTS, _USUAL_GROUPS = 100, 8
_TELLING_GROUPS = 48
_NEAR_THE_TOP = 0.2  # Of the reward's range.
# TRL adds /mean, and logs deviations beside it.
_A_REWARD = re.compile(r"rewards/(?!.*[/_]std$)(.+?)(?:/mean)?")


def reward_names(metrics: set[str]) -> dict[str, str]:
    """The metrics that are one reward function's mean, and the functions' names."""
    return {metric: match[1] for metric in sorted(metrics) if (match := _A_REWARD.fullmatch(metric))}


class Progress:
    def __init__(self, log: RunLog) -> None:
        self.log = log
        self.reward, self.entropy = self.trend("reward"), self.trend("entropy")
        self.truncated = self.trend("completions/clipped_ratio")
        # The share of groups whose rewards are all equal.
        self.flat = Trend(
            log.series("frac_zero_std_groups") or [(step, float(std < 1e-6)) for step, std in log.series("reward_std")]
        )
        self._groups = max([1, *(n for _, n in log.series("batch/groups_per_step") or [(0, _USUAL_GROUPS)])])
        prompts = max((count for _, count in log.series("eval/prompts") if count >= 1), default=_USUAL_PROMPTS)
        self.held_out = [Level(score, _spread(score) / math.sqrt(prompts), step) for step, score in log.evaluations]

    def trend(self, metric: str) -> Trend:
        return Trend(self.log.series(metric))

    def rewards(self) -> dict[str, Trend]:
        names = reward_names(set().union(*self.log.history))
        return {name: self.trend(metric) for metric, name in names.items()}

    @property
    def best_held_out(self) -> Level:
        return max(self.held_out, key=lambda level: level.value)

    @cached_property
    def held_out_rose(self) -> bool:
        return len(self.held_out) > 1 and self.held_out[-1].above(self.held_out[0], 1)

    @cached_property
    def held_out_fell(self) -> bool:
        if len(self.held_out) < 2:
            return False
        # The best of many is high by luck too.
        errors = 1 + math.sqrt(2 * math.log(len(self.held_out)))
        return self.best_held_out.far_above(self.held_out[-1], errors, 0.2)

    @cached_property
    def gained(self) -> bool:
        return self.held_out_rose or self.reward.rose(LIKELY)

    @cached_property
    def at_the_top(self) -> bool:
        """Whether most groups agree because they are right. No log states the highest reward, but its spread shows."""
        if not (self.flat.end.value >= 0.5 and min(self.flat.values) < 1 and len(self.reward)):
            return False
        steps = [(each["reward"], each.get("reward_std", 0) / 2) for each in self.log.history if "reward" in each]
        bottom, top = min(reward - half for reward, half in steps), max(reward + half for reward, half in steps)
        # Where some prompts always succeed and others never do, steps differ by the prompts that they draw.
        agreeing = (each for each in self.log.latest if each.get("frac_zero_std_groups", 1) >= 0.5)
        latest = [each["reward"] for each in agreeing if "reward" in each]
        between_prompts = noise_of(latest[-2 * self.reward.window :]) * math.sqrt(self._groups)
        now = self.reward.end.value
        shortfall = max(top - now, between_prompts / 2)
        return shortfall <= _NEAR_THE_TOP * max(top - bottom, abs(top))

    @cached_property
    def is_silent(self) -> bool:
        """Nine in ten of the latest groups have no signal, and they are too many for that to be chance."""
        count = len(self.flat)
        window = max(self.flat.window, 8, math.ceil(_TELLING_GROUPS / self._groups / self.log.span))
        if count < max(window, 20):
            return count >= 8 and self.flat.level(count - window, count).value >= 0.97
        return self.flat.level(count - window, count).value >= 0.9

    @cached_property
    def is_stuck(self) -> bool:
        """Short of the top, and no longer rising."""
        return not self.at_the_top and not self.reward.is_rising(LIKELY)

    @cached_property
    def policy_is_still(self) -> bool:
        """Its entropy is where it began, and stale samples are as likely under it as under their sampler."""
        start, end = self.entropy.start, self.entropy.end
        moved = start.far_above(end, LIKELY, 0.01) or end.far_above(start, LIKELY, 0.01)
        return len(self.entropy) >= 2 * self.entropy.window and not moved and not mean(self.trend("kl").values) > 2e-3

    @cached_property
    def rate(self) -> float:
        given = self.log.config.get("learning_rate")
        logged = max((rate for _, rate in self.log.series("learning_rate")), default=math.nan)
        return float(given) if isinstance(given, int | float) and abs(given) < 1e9 else logged


def _spread(score: float) -> float:
    """Of one prompt's reward. From 0 to 1, it varies at most as a coin toss does."""
    return math.sqrt(score * (1 - score)) if 0 <= score <= 1 else abs(score) / 2
