"""A run whose caller takes each step, and decides when to evaluate, what to save and where to stop."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noria import _core, engine
from noria.monitor.display import Display
from noria.monitor.monitor import Monitor
from noria.run import signals
from noria.run.resume import take_charge
from noria.run.run import Run
from noria.run.saved_state import save_state
from noria.run.start import Start
from noria.task.evaluation import Results
from noria.task.rewards import Answers
from noria.task.scoring import Scores


@dataclass(frozen=True)
class Step:
    metrics: dict[str, float]
    # Those that it has trained on.
    groups: Results


class SteppedRun(Run):
    """The replicas go on sampling between its calls, within `max_staleness`."""

    def __init__(self, trainer_state: Any, *parts: Any) -> None:
        super().__init__(*parts)
        self._scored: dict[int, tuple[Answers, Scores]] = {}
        self._feed.trainer_state, self._feed.scored = trainer_state, self._scored
        self._feed.reach_step(self._step)

    @property
    def trainer(self) -> _core.Trainer:
        return self._state.trainer

    def step(self) -> Step:
        number = self._step + 1
        # The new weights' samples wait until the caller has seen this step, and has brought `trainer_state` up to date.
        self._feed.pauses = lambda: self.trainer.steps >= number
        self._in_background(functools.partial(self._loop.run_until, number), self._serve_trainer)
        used = self._state.prompts()
        below, unused = used.next, used.open
        trained = sorted(number for number in self._scored if number < below and number not in unused)
        return Step(self._latest, [self._scored.pop(number) for number in trained])

    def tokens_of(self, answers: Answers) -> int:
        """Those that were sampled, and for each completion its prompt's."""
        text, transcripts = self._inputs.text, answers.transcripts
        tokens = text.render(transcripts[0].prompt) if transcripts else text.encode(answers.example)
        return sum(len(tokens) + len(completion) for completion in answers.tokens)

    def save_state(self, folder: Path) -> None:
        save_state(self._state, folder)

    def stop(self) -> None:
        """After it the weights are those of the last whole step, however `step` has ended."""
        self._rollout.stop()
        self._worker.shutdown()


@contextlib.contextmanager
def stepped_run(start: Start, trainer_state: Any) -> Iterator[SteppedRun]:
    """It keeps no weights and no checkpoint of its own accord. The rewards get this `trainer_state`."""
    inputs, config = start.inputs, start.inputs.config
    engine.use_threads(config.threads)
    display = Display(config.max_steps, shows_steps=False)
    for note in inputs.notes:
        display.say(note)
    with (
        signals.handling(signals.exit_by_exception),
        take_charge(start, display, leaves_checkpoint=False) as (state, results),
        Monitor(config, display) as monitor,
        contextlib.ExitStack() as resources,
    ):
        yield SteppedRun(trainer_state, inputs, start.folder, state, results, monitor, display, resources)
