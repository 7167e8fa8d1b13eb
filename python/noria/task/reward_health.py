"""When the rewards' failures deserve a word, and when they end the run. There is no clock here."""

from collections.abc import Callable

from noria._core import Error

_SHOWN = 5
_WARNING_SHARE = 0.02
_LASTING_GROUPS = 8
# Each call of a reward that always hangs takes minutes, so fewer groups have to do.
_SLOW_GROUPS, _SLOW_S = 3, 1800.0
_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.25, 8.0
_UNSCORED_GROUPS, _UNSCORED_STEPS, _BY_CHANCE = 16, 10, 1e-9


class Failures:
    """Of groups that are left out because a reward raised, hung or returned nonsense."""

    def __init__(self, patience_s: float, say: Callable[[str], None]) -> None:
        """Rewards that have worked may fail for `patience_s`, as when their server restarts."""
        self._patience_s, self._say = patience_s, say
        self._scored = self._retried = self._left_out = self._next_warning = 0
        self._streak, self._streak_began = 0, 0.0

    @property
    def retry_delay_s(self) -> float:
        """It grows during an outage, so that few prompts are used up."""
        return min(_FIRST_DELAY_S * 2.0 ** min(self._streak // _LASTING_GROUPS, 16), _LONGEST_DELAY_S)

    def scored(self) -> None:
        self._scored += 1
        self._streak = 0
        self._warn()

    def retried(self, cause: str) -> None:
        self._retried += 1
        if self._retried == 1:
            self._say(f"trying again, because {cause}")

    def left_out(self, cause: str, now_s: float) -> None:
        """Throws Error if the failure lasts."""
        self._left_out += 1
        self._streak += 1
        if self._streak == 1:
            self._streak_began = now_s
        lasted_s = now_s - self._streak_began
        hopeless = self._streak >= _LASTING_GROUPS and (lasted_s >= self._patience_s or not self._scored)
        if hopeless or (self._streak >= _SLOW_GROUPS and lasted_s >= _SLOW_S):
            raise Error(f"the rewards have failed for the last {self._streak} groups: {cause}")
        if self._left_out <= _SHOWN:
            self._say(f"left out a group, because {cause}")
        self._warn()

    def sum_up(self) -> None:
        if self._retried:
            self._say(f"reward calls tried again: {self._retried}; groups left out: {self._share()}")

    def _warn(self) -> None:
        groups = self._scored + self._left_out
        # One group is over 2% of any fewer than 50.
        if self._left_out >= max(2, self._next_warning) and self._left_out > _WARNING_SHARE * groups:
            self._next_warning = 4 * self._left_out
            self._say(
                f"warning: the rewards have failed for {self._share()} groups. Slow groups are often the long ones, "
                "so leaving them out biases training; mend the reward, or raise reward_timeout"
            )

    def _share(self) -> str:
        return f"{self._left_out} of {self._scored + self._left_out}"


class Silence:
    """Of training groups for which every reward gave None, which is normal for some rows and teaches nothing."""

    def __init__(self, groups_per_step: int, max_steps: int) -> None:
        self._at_first = min(_UNSCORED_GROUPS, groups_per_step * max_steps)
        self._later = max(_UNSCORED_GROUPS, _UNSCORED_STEPS * groups_per_step)
        self._scored = self._unscored = self.streak = 0

    def has_lasted(self, is_scored: bool) -> bool:
        """Counts a group. True once there have been more in a row than the run's earlier share of them explains."""
        if is_scored:
            self._scored, self._unscored, self.streak = self._scored + 1, self._unscored + self.streak, 0
            return False
        self.streak += 1
        if not self._scored:
            return self.streak >= self._at_first
        share = (self._unscored + 1) / (self._scored + self._unscored + 2)
        return self.streak >= self._later and share**self.streak < _BY_CHANCE
