"""The teacher as one more reward, so that its calls are timed, tried again and given up as a reward's are."""

import math
import statistics
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass

from noria._core import Insertion
from noria.task.inputs import Inputs
from noria.task.reward_hooks import RewardLog, TrainerState
from noria.task.rewards import Answers, Reward, Sampled

# For sequences of tokens and a place, the logprobs of each one's tokens from there on.
Logprobs = Callable[[list[list[int]], int], Awaitable[list[list[float]]]]


@dataclass(frozen=True)
class TeacherReward(Reward):
    """Its value is a completion's mean advantage, which is minus its reverse KL for each token."""

    def __call__(self, answers: Answers, state: TrainerState, log: RewardLog) -> list[float] | Awaitable[list[float]]:
        if not answers.sampled:
            return [math.nan] * len(answers.tokens)
        return self._teach(answers.sampled, log)

    async def _teach(self, sampled: Sampled, log: RewardLog) -> list[float]:
        samples = zip(sampled.completions, sampled.insertions or [[]] * len(sampled.completions), strict=True)
        paths = [path for each in samples for path in _paths(sampled.prompt, *each)]
        first = min(places[0] for _, places in paths)
        scored = await self.function([tokens for tokens, _ in paths], first)
        taught = (values[place - first] for (_, places), values in zip(paths, scored, strict=True) for place in places)
        sampled.advantages[:] = [[next(taught) - logprob for logprob in logprobs] for logprobs in sampled.logprobs]
        log.log_metric("teacher_kl", -statistics.fmean(value for values in sampled.advantages for value in values))
        return list(map(statistics.fmean, sampled.advantages))


def teacher_rewards(logprobs: Logprobs, inputs: Inputs) -> list[Reward]:
    """One for each task of the run. Beside other rewards it adds nothing to their sum."""
    weight = 1.0 if inputs.is_judged_by_teacher else 0.0
    return [TeacherReward("teacher_model", logprobs, weight, part) for part in inputs.config.parts()]


def _paths(
    prompt: list[int], completion: list[int], insertions: Sequence[Insertion]
) -> Iterator[tuple[list[int], list[int]]]:
    """What the student had read on each branch of its sample, with the places of the tokens that it sampled there."""
    tokens, waiting = list(prompt), list(reversed(insertions))
    places: list[int] = []
    for index, token in enumerate(completion):
        while waiting and waiting[-1].before == index:
            inserted = waiting.pop()
            if inserted.dropped and places:
                yield tokens, places
                places = []
            tokens = tokens[: len(tokens) - inserted.dropped] + inserted.tokens
        places.append(len(tokens))
        tokens.append(token)
    yield tokens, places
