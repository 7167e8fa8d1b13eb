"""A training run. The steps happen in C++ on a second thread; this one feeds prompts and runs the rewards."""

import functools
import itertools
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from noria import _core, engine
from noria.config.options import rollout_options
from noria.fleet.fleet import Fleet
from noria.fleet.teacher import Teacher
from noria.machine import torchrun
from noria.monitor.display import Display
from noria.monitor.monitor import Monitor
from noria.run import signals
from noria.run.feed import Feed
from noria.run.folder import RunFolder
from noria.run.late_evaluations import LateEvaluations
from noria.run.results import Results, Weights
from noria.run.resume import take_charge
from noria.run.start import Start
from noria.run.stops import evaluation_is_due, last_step_beside, stops
from noria.run.supervised import SupervisedRun
from noria.store.buckets import open_bucket
from noria.task.evaluation import Evaluation, answer_held_out, temperature_of
from noria.task.evaluation import Results as Answered
from noria.task.inputs import Inputs
from noria.task.teaching import teacher_rewards

_T = TypeVar("_T")
_TICK_S = 0.02


def run(start: Start) -> Path:
    """Returns the folder of the trained weights. A run that ends early leaves a checkpoint."""
    inputs, folder, config = start.inputs, start.folder, start.inputs.config
    engine.use_threads(config.threads)
    with signals.handling(signals.exit_by_exception), Display(config.max_steps) as display:
        for note in inputs.notes:
            display.say(note)
        # The monitor closes last, so that no tracker holds up the checkpoint of a machine that is about to go.
        with ExitStack() as watching, take_charge(start, display) as (state, results), ExitStack() as resources:
            monitor = watching.enter_context(Monitor(config, display))
            if state.trainer.steps in (config.max_steps, folder.earlier_config.get("max_steps")):
                results.finish()
            if state.trainer.steps < config.max_steps or evaluation_is_due(inputs, folder, config.max_steps):
                parts = inputs, folder, state, results, monitor, display, resources
                (SupervisedRun(start.lessons, *parts) if start.lessons else Run(*parts, start.teacher)).train()
        display.say(f"saved {folder.weights}")
        if (best := results.best) and start.lessons and not inputs.held_out:
            loss = -(best.reward or 0)
            display.say(f"the lowest held-out loss, {loss:.4f} at step {best.step}, is that of {folder.best}")
        elif best:
            display.say(f"the best held-out reward, {best.reward:.3f} at step {best.step}, is that of {folder.best}")
    return folder.weights


class Run:
    def __init__(
        self,
        inputs: Inputs,
        folder: RunFolder,
        state: _core.RunState,
        results: Results,
        monitor: Monitor,
        display: Display,
        resources: ExitStack,
        teacher: Teacher | None = None,
    ) -> None:
        config = inputs.config
        self._inputs, self._folder, self._state, self._monitor = inputs, folder, state, monitor
        self._results, self._step = results, state.trainer.steps
        self._latest: dict[str, float] = {}
        # Before the replicas, which take the memory that is left.
        self._teacher = teacher and resources.enter_context(teacher)
        for note in inputs.fit_to(teacher.context, of_teacher=True) if teacher and teacher.context else []:
            display.say(note)
        taught = teacher_rewards(teacher.logprobs, inputs) if teacher else []
        log = _core.MetricsLog(folder.metrics)
        self._late = LateEvaluations(inputs, folder, results, monitor, log, taught, display.say)
        self._late.catch_up(self._step)
        self._fleet = resources.enter_context(Fleet(config, inputs.model, torchrun.local_ranks()))
        for note in [*self._fleet.notes, *inputs.fit_to(self._fleet.context)]:
            display.say(note)
        count = config.replicas if isinstance(config.replicas, int) else len(config.replicas)
        display.say(
            f"training {config.model} with the {config.trainer} learner on {config.device}, "
            f"at a learning_rate of {config.learning_rate:g} on {config.samples_per_step} samples a step, "
            f"with {count} replicas behind {self._fleet.url}"
        )
        state.begin(self._fleet.url, self._fleet.key)
        options = rollout_options(config, self._fleet.url, self._fleet.key)
        options.start_step, options.start_version, options.episodes = self._step, state.version, bool(inputs.episodes)
        options.route_width = state.trainer.route_width
        folder.read_ledger(options.start_ledger)
        self._rollout = _core.Rollout(options)
        self._loop = _core.Loop(state, self._rollout, log, options)
        self._feed = Feed(
            inputs, self._rollout, state.prompts(), self._loop.skip_prompt, display.say, self._save_while_stuck, taught
        )
        self._feed.reach_step(self._step)
        resources.callback(self._feed.close)
        # One thread takes the steps, and the other waits for held-out answers.
        self._worker = resources.enter_context(ThreadPoolExecutor(2, "trainer"))
        # Unwinding stops the rollout first, which is what lets the worker return.
        resources.callback(self._rollout.stop)

    def train(self) -> None:
        config, start = self._inputs.config, self._step
        if evaluation_is_due(self._inputs, self._folder, start):
            self._evaluate()
        for step in (stop for stop in stops(config) if stop > start):
            self._in_background(functools.partial(self._loop.run_until, step), self._serve_trainer)
            if step == config.max_steps:
                self._results.finish()
            if self._inputs.held_out:
                last = last_step_beside(config, step)
                self._evaluate_and_train(last) if last > step else self._evaluate()

    def answer(self, inputs: Inputs, samples: int, temperature: float) -> Answered:
        """The present weights' answers to the held-out prompts of these inputs. Call it between steps."""
        return self._answer(inputs, samples, temperature, self._state.version, False)

    def _answer(self, inputs: Inputs, samples: int, temperature: float, version: int, is_training: bool) -> Answered:
        rounds = itertools.count()

        def generate(asks: list[_core.Ask]) -> list[_core.Answer]:
            work = functools.partial(self._rollout.generate, asks, version, temperature, next(rounds))
            return self._in_background(work, self._serve_trainer if is_training else None)

        def heartbeat() -> None:
            self._tend_fleet()
            while is_training and self._serve_trainer(0):
                pass

        return answer_held_out(inputs, generate, self._feed.scorer, heartbeat, samples)

    def _in_background(self, work: Callable[[], _T], meanwhile: Callable[[], object] | None = None) -> _T:
        return self._wait_for(self._worker.submit(work), meanwhile)

    def _wait_for(self, future: Future[_T], meanwhile: Callable[[], object] | None) -> _T:
        while not future.done():
            self._tend_fleet()
            if meanwhile:
                meanwhile()
            else:
                wait([future], timeout=_TICK_S)
        self._take_steps()
        return future.result()

    def _save_while_stuck(self, cause: str) -> None:
        """On another thread, because a reward holds this one for good and the process is about to exit."""
        self._rollout.fail(cause)
        self._worker.shutdown()
        self._state.checkpoint_now(open_bucket(str(self._folder.rescue)))

    def _tend_fleet(self) -> None:
        if failure := self._fleet.failure() or (self._teacher and self._teacher.failure()):
            raise _core.Error(failure)

    def _take_steps(self) -> None:
        for step in self._loop.take_steps():
            self._on_step(step)

    def _on_step(self, step: _core.Step) -> None:
        self._step, self._latest = step.number, step.metrics
        self._feed.reach_step(step.number, step.metrics)
        self._monitor.step(step.number, step.metrics)

    def _serve_trainer(self, patience_s: float = _TICK_S) -> bool:
        """Returns whether there was a group to score."""
        self._take_steps()
        self._feed.add_prompts()
        return self._feed.score(patience_s, functools.partial(self._monitor.scored, self._step))

    def _evaluate(self) -> None:
        answered = self.answer(self._inputs, 1, temperature_of(self._inputs))
        evaluation = Evaluation(self._step, self._state.version, answered)
        self._results.offer(evaluation.reward)
        self._folder.add_answers(evaluation.records())
        self._monitor.evaluation(evaluation, self._loop.log_evaluation(evaluation.metrics()))

    def _evaluate_and_train(self, last: int) -> None:
        """Evaluates the present weights while the trainer goes on, at most to step `last`."""
        step, version, time = self._step, self._state.version, self._latest["time"]
        with ExitStack() as scratch:
            try:
                copy = Path(scratch.enter_context(self._folder.scratch()), "copy")
                self._state.trainer.save(copy)
            except (_core.Error, OSError):
                # With no room for a copy, the trainer's own weights have to stay as they are.
                return self._evaluate()
            # A replica that is behind goes straight to the newest version, and would pass over this one.
            self._in_background(functools.partial(self._rollout.generate, [], version, 0), self._serve_trainer)
            idle_s = self._loop.take_idle_s()
            training = self._worker.submit(self._loop.run_until, last)
            answered: Answered | None
            try:
                answered = self._answer(self._inputs, 1, temperature_of(self._inputs), version, True)
            except _core.NotFound:
                # So does one that has been started again.
                self._wait_for(training, self._serve_trainer)
                answered = self._late.answer_apart(step, version)
            idle_s += self._loop.take_idle_s() if training.done() else 0
            if answered:
                weights = Weights(step, version, functools.partial(shutil.copytree, copy))
                self._late.record(answered, weights, time, idle_s)
        self._wait_for(training, self._serve_trainer)
