"""Scoring groups with the rewards, sync and async alike, so that a call which fails costs at most its group."""

import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from noria._core import Error
from noria.task.call_guard import CallFailed, Overdue
from noria.task.call_runner import CallRunner, Pending
from noria.task.reward_health import Failures
from noria.task.reward_hooks import RewardLog, TrainerState
from noria.task.rewards import Answers, BadResult, Reward, checked
from noria.task.user_code import describe

_MAX_OPEN_GROUPS = 64
_MAX_ABANDONED_CALLS = 64
_MAX_OUTAGE_S = 60.0
_TICK_S = 0.1


@dataclass(frozen=True)
class Scores:
    by_function: dict[str, list[float]]
    # 1 for a function that has none.
    weights: dict[str, float] = field(default_factory=dict)
    # From `log_metric` and `log_extra`.
    metrics: dict[str, float] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    # Why the group is left out. Every value is then NaN.
    failure: str | None = None

    @property
    def totals(self) -> list[float]:
        """Each completion's weighted sum over the functions that scored it, or NaN if none did."""
        weighted = [[self.weights.get(name, 1) * v for v in values] for name, values in self.by_function.items()]
        scored = [[v for v in values if not math.isnan(v)] for values in zip(*weighted, strict=True)]
        return [sum(values) if values else math.nan for values in scored]

    @property
    def any_scored(self) -> bool:
        return not all(map(math.isnan, self.totals))

    def extra_of(self, place: int) -> dict[str, Any]:
        """To add to one completion's record."""
        extra = {column: values[place] for column, values in self.extras.items() if place < len(values)}
        return {"extra": extra} if extra else {}


@dataclass(eq=False)
class _Group:
    answers: Answers
    deliver: Callable[[Scores], None]
    # In place of the scorer's.
    state: TrainerState | None = None
    results: dict[str, list[float]] = field(default_factory=dict)
    logs: list[RewardLog] = field(default_factory=list)


@dataclass(eq=False)
class _Call:
    group: _Group
    reward: Reward
    is_retry: bool = False
    log: RewardLog = field(default_factory=RewardLog)


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Scorer:
    """A failed call is tried once more, and then its group is delivered with a `failure`.

    Any method but `close` throws Error if the failures last. `on_stuck` gets the cause when the process has to exit.
    """

    def __init__(
        self,
        rewards: Sequence[Reward],
        timeout_s: float,
        say: Callable[[str], None] = _to_stderr,
        on_stuck: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.state = TrainerState()
        self._rewards, self._timeout_s, self._on_stuck = rewards, timeout_s, on_stuck
        self._weights = {reward.name: reward.weight for reward in rewards}
        self._failures = Failures(min(timeout_s, _MAX_OUTAGE_S), say)
        self._has_scored = False
        self._open: set[_Group] = set()
        self._retries: dict[_Call, float] = {}
        self._pending: dict[Pending, _Call] = {}
        self._runner = CallRunner(timeout_s, self._stuck)

    @property
    def busy(self) -> bool:
        return bool(self._open)

    @property
    def full(self) -> bool:
        return len(self._open) >= _MAX_OPEN_GROUPS

    def submit(self, answers: Answers, deliver: Callable[[Scores], None], state: TrainerState | None = None) -> None:
        """Delivers at once, or from `advance` if a reward is async or has to be tried again."""
        group = _Group(answers, deliver, state)
        self._open.add(group)
        for reward in self._rewards_of(group):
            self._start(_Call(group, reward))
        self._deliver_if_scored(group)

    def advance(self, seconds: float) -> None:
        """Runs the async rewards until a call ends or the time is up, and the retries that are due."""
        if self._pending:
            for pending in self._runner.advance(seconds):
                self._finish(pending)
        elif self._retries:
            time.sleep(max(0, min(seconds, min(self._retries.values()) - time.monotonic())))
        for call in [call for call, due in self._retries.items() if due <= time.monotonic()]:
            del self._retries[call]
            if call.group in self._open:
                self._start(call)
                self._deliver_if_scored(call.group)

    def score_all(
        self, groups: Sequence[Answers], state: TrainerState | None = None, meanwhile: Callable[[], None] = lambda: None
    ) -> list[Scores]:
        """Waits for these. What `meanwhile` submits goes first. Throws Error if no completion has ever been scored."""
        scores: dict[int, Scores] = {}
        submitted = 0
        while len(scores) < len(groups):
            meanwhile()
            if submitted < len(groups) and not self.full:
                self.submit(groups[submitted], functools.partial(scores.__setitem__, submitted), state)
                submitted += 1
            else:
                self.advance(_TICK_S)
        if groups and not self._has_scored:
            raise Error(scores[0].failure or self.explain_silence(groups[0], scores[0], len(groups)))
        return [scores[index] for index in range(len(groups))]

    def explain_silence(self, answers: Answers, scores: Scores, groups: int) -> str:
        hints = "".join(f"; {hint}" for reward in self._rewards if (hint := reward.none_means))
        return (
            f"every reward ({', '.join(scores.by_function)}) returned None or NaN for {groups} groups in a row, "
            f"such as that of {answers.example.origin}, so there is nothing to learn from{hints}"
        )

    def close(self) -> None:
        self._runner.close()
        self._failures.sum_up()

    def _rewards_of(self, group: _Group) -> list[Reward]:
        return [reward for reward in self._rewards if reward.part == group.answers.example.part]

    def _start(self, call: _Call) -> None:
        state = call.group.state or self.state
        try:
            result = self._runner.call(functools.partial(call.reward, call.group.answers, state, call.log))
        except CallFailed as failed:
            self._fail(call, failed.__cause__ or failed)
            return
        if isinstance(result, list):
            self._keep(call, result)
        else:
            self._pending[self._runner.start(result)] = call

    def _finish(self, pending: Pending) -> None:
        # Another of its group's calls may have failed just before.
        if not (call := self._pending.pop(pending, None)):
            return
        if pending.error:
            self._fail(call, pending.error)
        else:
            self._keep(call, pending.result)
            self._deliver_if_scored(call.group)

    def _keep(self, call: _Call, values: list[float]) -> None:
        call.group.results[call.reward.name] = values
        call.group.logs.append(call.log)

    def _fail(self, call: _Call, error: BaseException) -> None:
        cause = self._cause(call, error)
        if self._runner.abandoned > _MAX_ABANDONED_CALLS:
            raise Error(f"over {_MAX_ABANDONED_CALLS} reward calls that were given up are still running: {cause}")
        if call.is_retry:
            self._leave_out(call.group, cause)
        else:
            self._failures.retried(cause)
            self._retries[_Call(call.group, call.reward, True)] = time.monotonic() + self._failures.retry_delay_s

    def _cause(self, call: _Call, error: BaseException) -> str:
        name, origin = call.reward.name, call.group.answers.example.origin
        if isinstance(error, BadResult):
            return str(error)
        if isinstance(error, Overdue):
            place = f" (at {error})" if error.args else ""
            return f"the reward {name} took longer than reward_timeout, {self._timeout_s:g} s{place}, on {origin}"
        return f"the reward {name} raised {describe(error)} on {origin}"

    def _leave_out(self, group: _Group, cause: str) -> None:
        self._open.remove(group)
        for pending in [pending for pending, call in self._pending.items() if call.group is group]:
            del self._pending[pending]
            self._runner.cancel(pending)
        self._failures.left_out(cause, time.monotonic())
        nothing = [math.nan] * len(group.answers.texts)
        group.deliver(
            Scores(
                dict.fromkeys([each.name for each in self._rewards_of(group)] or ["environment"], nothing),
                failure=cause,
            )
        )

    def _deliver_if_scored(self, group: _Group) -> None:
        if group not in self._open or len(group.results) < len(self._rewards_of(group)):
            return
        results = {reward.name: group.results[reward.name] for reward in self._rewards_of(group)}
        if transcripts := group.answers.transcripts:
            name, given = transcripts[0].reward_name, [transcript.reward for transcript in transcripts]
            name = f"{part}/{name}" if (part := group.answers.example.part) else name
            name += "_" * (name in results)
            try:
                if any(reward is not None for reward in given) or not results:
                    results[name] = checked(name, given, group.answers)
            except BadResult as error:
                self._leave_out(group, str(error))
                return
        logged = {name for log in group.logs for name in log.metrics} - {f"rewards/{name}" for name in results}
        metrics = {
            name: statistics.fmean(v for log in group.logs for v in log.metrics.get(name, [])) for name in logged
        }
        extras = {column: values for log in group.logs for column, values in log.extras.items()}
        scores = Scores(results, self._weights, metrics, extras)
        self._open.remove(group)
        self._failures.scored()
        self._has_scored |= scores.any_scored
        group.deliver(scores)

    def _stuck(self, place: str) -> None:
        cause = f"a reward is past reward_timeout, and cannot be interrupted at {place}"
        _to_stderr(f"noria: error: {cause}")
        self._on_stuck(cause)
