"""A supervised run. The steps happen in C++ on a second thread; this one turns rows into batches."""

import itertools
import statistics
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

from noria import _core
from noria.config.options import rollout_options
from noria.monitor.display import Display
from noria.monitor.monitor import Monitor
from noria.run.evaluate import serving
from noria.run.folder import RunFolder
from noria.run.results import Results
from noria.run.stops import evaluation_is_due, stops
from noria.task.evaluation import Evaluation
from noria.task.inputs import Inputs
from noria.task.lessons import Lesson, Lessons, trained_lengths
from noria.task.reward_hooks import TrainerState

_TICK_S = 0.02
_SKIPS_SHOWN = 5
# A stream has no known row that can be used.
_MOST_SKIPS_IN_A_ROW = 100_000


class SupervisedRun:
    def __init__(
        self,
        lessons: Lessons,
        inputs: Inputs,
        folder: RunFolder,
        state: _core.RunState,
        results: Results,
        monitor: Monitor,
        display: Display,
        resources: ExitStack,
    ) -> None:
        config, used = inputs.config, state.prompts()
        self._lessons, self._inputs, self._folder, self._state = lessons, inputs, folder, state
        self._results, self._monitor, self._say = results, monitor, display.say
        self._unused = itertools.chain(sorted(used.open), itertools.count(used.next))
        self._queued_steps, self._skipped = state.trainer.steps, 0
        display.say(
            f"training {config.model} on the dataset's answers with the {config.trainer} learner on {config.device}, "
            f"at a learning_rate of {config.learning_rate:g} on {config.samples_per_step} rows a step"
        )
        state.begin("", "")
        self._queue = _core.BatchQueue()
        self._loop = _core.Loop(state, self._queue, _core.MetricsLog(folder.metrics), rollout_options(config, "", ""))
        self._worker = resources.enter_context(ThreadPoolExecutor(1, "trainer"))
        # Unwinding stops the queue first, which is what lets the worker return.
        resources.callback(self._queue.stop)

    def train(self) -> None:
        config, start = self._inputs.config, self._state.trainer.steps
        if evaluation_is_due(self._inputs, self._folder, start):
            self._evaluate()
        for step in (stop for stop in stops(config) if stop > start):
            self._run_until(step)
            if step == config.max_steps:
                self._results.finish()
            if self._inputs.held_out_rows:
                self._evaluate()
        if self._skipped > _SKIPS_SHOWN:
            self._say(f"skipped {self._skipped} rows in all")

    def _run_until(self, last: int) -> None:
        training, is_done = self._worker.submit(self._loop.run_until, last), False
        while not is_done:
            if self._queued_steps < last and self._queue.has_room():
                self._queue_a_step()
            else:
                wait([training], timeout=_TICK_S)
            is_done = training.done()
            for step in self._loop.take_steps():
                self._monitor.step(step.number, step.metrics)
        training.result()

    def _queue_a_step(self) -> None:
        rows = dict(self._next_row() for _ in range(self._inputs.config.groups_per_step))
        lengths = trained_lengths(rows.values())
        metrics = {"completions/mean_length": statistics.fmean(lengths), "completions/max_length": max(lengths)}
        self._queue.add(_core.Batch([*rows.values()]), list(rows), metrics)
        self._queued_steps += 1

    def _next_row(self) -> tuple[int, Lesson]:
        for number in itertools.islice(self._unused, _MOST_SKIPS_IN_A_ROW):
            try:
                return number, self._lessons[number]
            except _core.BadInput as error:
                # The first rows were checked before the start. A later one is not worth the run.
                self._loop.skip_prompt(number)
                self._skipped += 1
                cause = str(error)
                if self._skipped <= _SKIPS_SHOWN:
                    self._say(f"skipped {cause}")
        raise _core.Error(f"none of the last {_MOST_SKIPS_IN_A_ROW} rows can be used, such as {cause}")

    def _evaluate(self) -> None:
        step, record = self._state.trainer.steps, self._held_out_loss()
        answered = self._answer(step) if self._inputs.held_out else None
        self._results.offer(answered.reward if answered else -record["eval/loss"])
        if answered:
            self._folder.add_answers(answered.records())
            record |= answered.metrics()
        record = self._loop.log_evaluation(record)
        if "eval/loss" in record:
            self._say(f"held-out loss at step {step}: {record['eval/loss']:.4f} on {len(self._lessons.held_out)} rows")
        if answered:
            self._monitor.evaluation(answered, record)
        else:
            self._monitor.track(step, record)

    def _held_out_loss(self) -> dict[str, float]:
        """The mean over all trained tokens, as a step's loss is."""
        rows, size = self._lessons.held_out, self._inputs.config.groups_per_step
        if not rows:
            return {}
        batches = (_core.Batch([*rows[first : first + size]]) for first in range(0, len(rows), size))
        total = sum(map(self._state.trainer.sum_logprobs, batches))
        return {"eval/loss": -total / sum(trained_lengths(rows))}

    def _answer(self, step: int) -> Evaluation:
        """On a replica that lives only for this, so that training has the machine's memory."""
        version, reached = self._state.version, TrainerState(step, self._inputs.config.max_steps)
        with serving(self._inputs, version, None, reached) as (_, answer):
            return Evaluation(step, version, answer(self._inputs, 1, 0.0))
