"""A training run. The steps happen in C++ on a second thread; this one feeds prompts and runs the rewards."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from noria import _core, engine
from noria.config.options import rollout_options
from noria.config.settings import Config
from noria.fleet.fleet import Fleet
from noria.machine import torchrun
from noria.monitor.display import Display
from noria.monitor.monitor import Monitor
from noria.run.feed import Feed
from noria.run.folder import RunFolder
from noria.run.resume import take_charge
from noria.store.buckets import open_bucket
from noria.store.hub import ModelFiles
from noria.task.evaluation import Evaluation, answer_held_out
from noria.task.inputs import Inputs

_T = TypeVar("_T")
_TICK_S = 0.02


def run(inputs: Inputs, folder: RunFolder) -> Path:
    """Returns the folder of the trained weights. A run that ends early leaves a checkpoint."""
    config = inputs.config
    engine.use_threads(config.threads)
    with Display(config.max_steps) as display:
        for note in inputs.notes:
            display.say(note)
        # The monitor closes last, so that no tracker holds up the checkpoint of a machine that is about to go.
        with ExitStack() as watching, take_charge(inputs, folder, display) as tenure, ExitStack() as resources:
            monitor = watching.enter_context(Monitor(config, display))
            if tenure.trainer.steps == config.max_steps:
                tenure.trainer.save(folder.weights)
            if tenure.trainer.steps < config.max_steps or _evaluation_is_due(inputs, folder, config.max_steps):
                _Run(inputs, folder, tenure, monitor, display, resources).train()
        display.say(f"saved {folder.weights}")
    return folder.weights


def _stops(config: Config) -> list[int]:
    """The steps after which the held-out prompts are answered."""
    return [*range(0, config.max_steps, config.eval_steps or config.max_steps), config.max_steps]


def _evaluation_is_due(inputs: Inputs, folder: RunFolder, step: int) -> bool:
    return bool(inputs.held_out) and step in _stops(inputs.config) and not folder.has_evaluation(step)


class _Run:
    def __init__(
        self,
        inputs: Inputs,
        folder: RunFolder,
        tenure: engine.Tenure,
        monitor: Monitor,
        display: Display,
        resources: ExitStack,
    ) -> None:
        config = inputs.config
        self._inputs, self._folder, self._tenure, self._monitor = inputs, folder, tenure, monitor
        self._step = tenure.trainer.steps
        model = ModelFiles(config.model, inputs.model_folder)
        self._fleet = resources.enter_context(Fleet(config, model, torchrun.local_ranks()))
        for note in [*self._fleet.notes, *inputs.fit_to(self._fleet.context)]:
            display.say(note)
        count = config.replicas if isinstance(config.replicas, int) else len(config.replicas)
        display.say(f"training {config.model} on {config.device} with {count} replicas behind {self._fleet.url}")
        tenure.begin(self._fleet.url, self._fleet.key)
        options = rollout_options(config, self._fleet.url, self._fleet.key)
        options.start_step, options.start_version, options.episodes = self._step, tenure.version, bool(inputs.episodes)
        folder.read_ledger(options.start_ledger)
        self._rollout = _core.Rollout(options)
        self._loop = engine.Loop(tenure, self._rollout, _core.MetricsLog(folder.metrics), options)
        self._feed = Feed(
            inputs, self._rollout, tenure.prompts(), self._loop.skip_prompt, display.say, self._save_while_stuck
        )
        self._feed.reach_step(self._step)
        resources.callback(self._feed.close)
        self._worker = resources.enter_context(ThreadPoolExecutor(1, "trainer"))
        # Unwinding stops the rollout first, which is what lets the worker return.
        resources.callback(self._rollout.stop)

    def train(self) -> None:
        config, start = self._inputs.config, self._step
        if _evaluation_is_due(self._inputs, self._folder, start):
            self._evaluate()
        for step in (stop for stop in _stops(config) if stop > start):
            self._in_background(functools.partial(self._loop.run_until, step), self._serve_trainer)
            if step == config.max_steps:
                self._tenure.trainer.save(self._folder.weights)
            if self._inputs.held_out:
                self._evaluate()

    def _in_background(self, work: Callable[[], _T], meanwhile: Callable[[], None] | None = None) -> _T:
        future = self._worker.submit(work)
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
        self._tenure.checkpoint_now(open_bucket(str(self._folder.rescue)))

    def _tend_fleet(self) -> None:
        if failure := self._fleet.failure():
            raise _core.Error(failure)

    def _take_steps(self) -> None:
        for step in self._loop.take_steps():
            self._step = step.number
            self._feed.reach_step(step.number, step.metrics)
            self._monitor.step(step.number, step.metrics)

    def _serve_trainer(self) -> None:
        self._take_steps()
        self._feed.add_prompts()
        self._feed.score(_TICK_S, functools.partial(self._monitor.scored, self._step))

    def _evaluate(self) -> None:
        length, rounds = self._inputs.config.max_completion_length, itertools.count()

        def generate(prompts: list[list[int]]) -> list[list[int]]:
            version = self._tenure.version
            return self._in_background(lambda: self._rollout.generate(prompts, version, 0.0, length, next(rounds)))

        evaluation = Evaluation(
            self._step, answer_held_out(self._inputs, generate, self._feed.scorer, self._tend_fleet)
        )
        self._folder.add_answers(evaluation.records())
        self._monitor.evaluation(evaluation, self._loop.log_evaluation(evaluation.metrics()))
