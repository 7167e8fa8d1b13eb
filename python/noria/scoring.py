"""Running the rewards, sync and async alike, on the caller's thread.

That is the main thread, which libraries that time out by signal need, such as math_verify.
"""

import asyncio
import functools
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from noria._core import Error
from noria.rewards import Answers, Reward, checked

_MAX_OPEN_GROUPS = 64
_STALL_S = 1800


@dataclass(frozen=True)
class Scores:
    by_function: dict[str, list[float]]
    # 1 for a function that has none.
    weights: dict[str, float] = field(default_factory=dict)

    @property
    def totals(self) -> list[float]:
        """Each completion's weighted sum over the functions that scored it, or NaN if none did."""
        weighted = [[self.weights.get(name, 1) * v for v in values] for name, values in self.by_function.items()]
        scored = [[v for v in values if not math.isnan(v)] for values in zip(*weighted, strict=True)]
        return [sum(values) if values else math.nan for values in scored]


class Scorer:
    def __init__(self, rewards: Sequence[Reward]) -> None:
        self._rewards = rewards
        self._weights = {reward.name: reward.weight for reward in rewards}
        self._loop = asyncio.new_event_loop()
        self._open: set[asyncio.Task[None]] = set()

    @property
    def busy(self) -> bool:
        return bool(self._open)

    @property
    def full(self) -> bool:
        return len(self._open) >= _MAX_OPEN_GROUPS

    def submit(self, answers: Answers, deliver: Callable[[Scores], None]) -> None:
        """Delivers at once, or from `advance` if a reward is async."""
        results = {reward.name: reward(answers) for reward in self._rewards}
        if transcripts := answers.transcripts:
            name = type(transcripts[0].environment).__name__
            if hasattr(transcripts[0].environment, "get_reward") or not results:
                results[name] = checked(name, [transcript.reward for transcript in transcripts], answers)
        ready = {name: result for name, result in results.items() if isinstance(result, list)}
        waiting = {name: result for name, result in results.items() if not isinstance(result, list)}
        if waiting:
            self._open.add(self._loop.create_task(self._finish(ready, waiting, deliver)))
        else:
            deliver(Scores(ready, self._weights))

    def advance(self, seconds: float) -> None:
        """Runs the async rewards until a group is scored or the time is up, and raises what they raised."""
        if not self._open:
            return
        first = asyncio.wait(self._open, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        done, self._open = self._loop.run_until_complete(first)
        for error in [task.exception() for task in done]:
            if error:
                raise error

    def score_all(self, groups: Sequence[Answers]) -> list[Scores]:
        """Waits for these, and gives up if no group at all is scored for half an hour."""
        scores: dict[int, Scores] = {}
        for index, answers in enumerate(groups):
            self._advance_while(lambda: self.full)
            self.submit(answers, functools.partial(scores.__setitem__, index))
        self._advance_while(lambda: len(scores) < len(groups))
        return [scores[index] for index in range(len(groups))]

    def _advance_while(self, waiting: Callable[[], bool]) -> None:
        while waiting():
            before = len(self._open)
            self.advance(_STALL_S)
            if len(self._open) == before:
                raise Error(f"no async reward has returned for {_STALL_S} s")

    def close(self) -> None:
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=5))
        self._loop.close()

    async def _finish(
        self,
        ready: dict[str, list[float]],
        waiting: dict[str, Awaitable[list[float]]],
        deliver: Callable[[Scores], None],
    ) -> None:
        results = await asyncio.gather(*waiting.values())
        deliver(Scores(ready | dict(zip(waiting, results, strict=True)), self._weights))
