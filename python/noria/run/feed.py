"""What the rollout needs from Python while the trainer works: prompts, episodes and rewards."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from noria import _core
from noria.task.episodes.director import Director, metrics_of
from noria.task.episodes.episode import Episode
from noria.task.inputs import Inputs
from noria.task.mix import part_metrics
from noria.task.reward_health import Silence
from noria.task.reward_hooks import TrainerState
from noria.task.rewards import Answers, Reward, Sampled
from noria.task.scoring import Scorer, Scores

OnScored = Callable[[Answers, Scores], None]
_SKIPS_SHOWN = 5
_HISTORY_STEPS = 100
_PAUSE_S = 0.002


class Feed:
    def __init__(
        self,
        inputs: Inputs,
        rollout: _core.Rollout,
        used: _core.PromptLedger,
        skip: Callable[[int], None],
        say: Callable[[str], None],
        on_stuck: Callable[[str], None],
        teacher: Sequence[Reward] = (),
    ) -> None:
        self._inputs, self._rollout, self._skip, self._say = inputs, rollout, skip, say
        self._unused = itertools.chain(sorted(used.open), itertools.count(used.next))
        self._skipped = 0
        self._silence = Silence(inputs.config.groups_per_step, inputs.config.max_steps)
        self._has_teacher = bool(teacher)
        self.scorer = Scorer([*inputs.rewards, *teacher], inputs.config.reward_timeout, say, on_stuck)
        # For the rewards, in place of the run's own account.
        self.trainer_state: Any = None
        # If this is set, it gets each scored group by its prompt's number.
        self.scored: dict[int, tuple[Answers, Scores]] | None = None
        # While this is true, the next group waits unscored.
        self.pauses: Callable[[], bool] = lambda: False
        self._next: _core.UnscoredGroup | None = None
        self._director = Director(inputs.episodes, rollout, inputs.prompts) if inputs.episodes else None

    def close(self) -> None:
        if self._director:
            self._director.close()
        self.scorer.close()
        if self._skipped > _SKIPS_SHOWN:
            self._say(f"skipped {self._skipped} prompts in all")

    def reach_step(self, step: int, record: Mapping[str, float] | None = None) -> None:
        """Updates the rewards' `trainer_state`."""
        config, history = self._inputs.config, self.scorer.state.log_history
        epochs_a_step = config.groups_per_step / len(self._inputs.prompts.dataset)
        self.scorer.state = self.trainer_state or TrainerState(
            global_step=step,
            max_steps=config.max_steps,
            epoch=step * epochs_a_step,
            num_train_epochs=math.ceil(config.max_steps * epochs_a_step),
            log_history=[*history, {"step": step, **record}][-_HISTORY_STEPS:] if record else history,
        )

    def add_prompts(self) -> None:
        for number in itertools.islice(self._unused, self._rollout.prompts_wanted()):
            try:
                tokens = self._inputs.encode(self._inputs.prompts[number])
            except _core.BadInput as error:
                # The first prompts were checked before the start. A later one is not worth the run.
                self._skip(number)
                self._skipped += 1
                if self._skipped <= _SKIPS_SHOWN:
                    self._say(f"skipped {error}")
            else:
                self._rollout.add_prompt(number, tokens)

    def score(self, patience_s: float, on_scored: OnScored) -> bool:
        """Starts on one group, if it can, and lets the async rewards work. It waits only if there is nothing to do."""
        patience = timedelta(seconds=0 if self.scorer.busy else patience_s)
        group, self._next = self._next or (None if self.scorer.full else self._rollout.take_unscored(patience)), None
        if group and self.pauses():
            self._next = group
            time.sleep(_PAUSE_S)
            return False
        if group:
            self._submit(group, on_scored)
        self.scorer.advance(0 if group else patience_s)
        return group is not None

    def _submit(self, group: _core.UnscoredGroup, on_scored: OnScored) -> None:
        example = self._inputs.prompts[group.prompt_id]
        if self._director:
            episodes = self._director.take(group)
            answers = self._inputs.answers_in(example, episodes)
        else:
            episodes = []
            answers = self._inputs.answers(example, group.completions)
        if self._has_teacher:
            answers = replace(
                answers, sampled=Sampled(group.prompt, group.completions, group.logprobs, group.insertions)
            )
        if answers.tokens:
            self.scorer.submit(answers, functools.partial(self._deliver, group, answers, episodes, on_scored))

    def _deliver(
        self, group: _core.UnscoredGroup, answers: Answers, episodes: list[Episode], on_scored: OnScored, scores: Scores
    ) -> None:
        metrics = scores.metrics | (metrics_of(episodes) if answers.transcripts else {})
        metrics |= part_metrics(answers.example.part, self._inputs.config.mix, scores.totals, answers.tokens)
        if scores.failure:
            # Its environments are not used again, since a call that was given up may still hold them.
            self._rollout.fail_scoring(group.id)
            return
        if self._silence.has_lasted(scores.any_scored):
            raise _core.Error(self.scorer.explain_silence(answers, scores, self._silence.streak))
        advantages = answers.sampled.advantages if answers.sampled else []
        self._rollout.score(group.id, scores.totals, scores.by_function, metrics, advantages)
        if self.scored is not None:
            self.scored[group.prompt_id] = answers, scores
        for episode in episodes:
            episode.release()
        on_scored(answers, scores)
