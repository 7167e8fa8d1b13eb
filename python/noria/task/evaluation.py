"""One version's answers to the held-out prompts, and their scores."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from noria._core import Ask, Error
from noria.task.episodes.rounds import Generate, play_in_rounds
from noria.task.episodes.setup import EpisodeSetup
from noria.task.inputs import Inputs
from noria.task.rewards import Answers, Sampled
from noria.task.scoring import Scorer, Scores

Results = list[tuple[Answers, Scores]]
_Score = Callable[[list[Answers]], list[Scores]]
_MAX_OPEN_EPISODES = 256


def temperature_of(inputs: Inputs) -> float:
    """For a run's evaluations. A KL is a mean over samples, which greedy answers are not."""
    return inputs.config.temperature if inputs.is_judged_by_teacher else 0.0


def answer_held_out(
    inputs: Inputs, generate: Generate, scorer: Scorer, heartbeat: Callable[[], None], samples: int = 1
) -> Results:
    """`samples` answers to each prompt. Episodes that fail are left out, and so is a prompt with no other.

    The rewards see the scorer's present `state`, even if `heartbeat` lets training go on.
    """
    score = functools.partial(scorer.score_all, state=scorer.state, meanwhile=heartbeat)
    if inputs.episodes:
        return list(_play(inputs, inputs.episodes, generate, score, heartbeat, samples))
    asks = [Ask(tokens, inputs.config.max_completion_length) for _, tokens in inputs.held_out for _ in range(samples)]
    generated, answers = iter(generate(asks)), []
    for example, prompt in inputs.held_out:
        own = list(itertools.islice(generated, samples))
        tokens, logprobs = [answer.tokens for answer in own], [answer.logprobs for answer in own]
        sampled = Sampled(prompt, tokens, logprobs) if inputs.is_judged_by_teacher else None
        answers.append(replace(inputs.answers(example, tokens), sampled=sampled))
    return list(zip(answers, score(answers), strict=True))


def _play(
    inputs: Inputs, setup: EpisodeSetup, generate: Generate, score: _Score, heartbeat: Callable[[], None], samples: int
) -> Iterator[tuple[Answers, Scores]]:
    at_once = max(1, min(_MAX_OPEN_EPISODES, inputs.config.queue_maxsize) // samples)
    scored: set[str] = set()
    failures: dict[str, str] = {}
    for first in range(0, len(inputs.held_out), at_once):
        examples = [example for example, _ in inputs.held_out[first : first + at_once]]
        episodes = play_in_rounds(setup, [e for e in examples for _ in range(samples)], generate, heartbeat)
        failures = {episode.part: episode.failure for episode in reversed(episodes) if episode.failure} | failures
        groups = [inputs.answers_in(e, episodes[i * samples : (i + 1) * samples]) for i, e in enumerate(examples)]
        answers = [group for group in groups if group.tokens]
        yield from zip(answers, score(answers), strict=True)
        scored |= {group.example.part for group in answers}
        for episode in episodes:
            episode.release()
    if broken := sorted(failures.keys() - scored):
        raise Error(f"every held-out episode has failed: {failures[broken[0]]}")


def by_part(results: Results) -> dict[str, Results]:
    """Empty without a mix."""
    parts: dict[str, Results] = {}
    for answers, scores in results:
        if answers.example.part:
            parts.setdefault(answers.example.part, []).append((answers, scores))
    return parts


@dataclass(frozen=True)
class Evaluation:
    step: int
    version: int
    # One completion each.
    results: Results

    @property
    def reward(self) -> float:
        return mean_of_scored(scores.totals[0] for _, scores in self.results)

    @property
    def prompts(self) -> int:
        """Without those for which a reward has failed."""
        return sum(not scores.failure for _, scores in self.results)

    def metrics(self) -> dict[str, float]:
        record = {
            "eval/reward": self.reward,
            "eval/prompts": self.prompts,
            "eval/completions/mean_length": statistics.fmean(len(answers.tokens[0]) for answers, _ in self.results),
        }
        each = [scores.by_function for _, scores in self.results]
        for name in dict.fromkeys(itertools.chain(*each)):
            record[f"eval/rewards/{name}"] = mean_of_scored(values[name][0] for values in each if name in values)
        logged = [scores.metrics for _, scores in self.results]
        for name in dict.fromkeys(itertools.chain(*logged)):
            record[f"eval/{name}"] = statistics.fmean(values[name] for values in logged if name in values)
        for name, results in by_part(self.results).items():
            own = Evaluation(self.step, self.version, results)
            record |= {f"eval/mix/{name}/reward": own.reward, f"eval/mix/{name}/prompts": own.prompts}
        return record

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "step": self.step,
                "version": self.version,
                "prompt": answers.prompt,
                "completion": answers.texts[0],
                "reward": None if math.isnan(scores.totals[0]) else scores.totals[0],
            }
            | ({"mix": answers.example.part} if answers.example.part else {})
            | scores.extra_of(0)
            for answers, scores in self.results
        ]


def mean_of_scored(values: Iterable[float]) -> float:
    scored = [value for value in values if not math.isnan(value)]
    return statistics.fmean(scored) if scored else math.nan
