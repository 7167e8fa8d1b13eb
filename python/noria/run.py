"""A training run. The steps happen in C++ on a second thread; this one feeds prompts and runs the rewards."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

from noria import _core, engine
from noria.config import Config
from noria.data import Example
from noria.display import Display
from noria.evaluation import Evaluation
from noria.fleet import Fleet
from noria.inputs import Inputs
from noria.options import rollout_options
from noria.rewards import Answers
from noria.scoring import Scorer, Scores
from noria.tenure import take_charge

_T = TypeVar("_T")
_TICK_S = 0.02


def run(inputs: Inputs) -> Path:
    """Returns the folder of the trained weights. A run that ends early leaves a checkpoint."""
    config, folder = inputs.config, inputs.folder
    engine.use_threads(config.threads)
    with Display(config.max_steps) as display:
        with take_charge(inputs, display) as tenure, ExitStack() as resources:
            if tenure.trainer.steps == config.max_steps:
                tenure.trainer.save(folder.weights)
            if tenure.trainer.steps < config.max_steps or _evaluation_is_due(inputs, config.max_steps):
                _Run(inputs, tenure, display, resources).train()
        display.say(f"saved {folder.weights}")
    return folder.weights


def _stops(config: Config) -> list[int]:
    """The steps after which the held-out prompts are answered."""
    return [*range(0, config.max_steps, config.eval_steps or config.max_steps), config.max_steps]


def _evaluation_is_due(inputs: Inputs, step: int) -> bool:
    return bool(inputs.held_out) and step in _stops(inputs.config) and not inputs.folder.has_evaluation(step)


class _Run:
    def __init__(self, inputs: Inputs, tenure: engine.Tenure, display: Display, resources: ExitStack) -> None:
        config = inputs.config
        self._inputs, self._tenure, self._trainer, self._display = inputs, tenure, tenure.trainer, display
        self._fleet = resources.enter_context(Fleet(config, inputs.model_folder))
        count = config.replicas if isinstance(config.replicas, int) else len(config.replicas)
        display.say(f"training {config.model} with {count} replicas behind {self._fleet.url}")
        tenure.begin(self._fleet.url)
        options = rollout_options(config, self._fleet.url)
        options.start_step, options.start_version = self._trainer.steps, tenure.version
        self._rollout = _core.Rollout(options)
        self._loop = engine.Loop(tenure, self._rollout, _core.MetricsLog(inputs.folder.metrics), options)
        self._scorer = resources.enter_context(closing(Scorer(inputs.rewards)))
        self._worker = resources.enter_context(ThreadPoolExecutor(1))
        # Unwinding stops the rollout first, which is what lets the worker return.
        resources.callback(self._rollout.stop)
        ledger = tenure.prompts()
        self._unused_prompts = itertools.chain(sorted(ledger.open), itertools.count(ledger.next))

    def train(self) -> None:
        config, start = self._inputs.config, self._trainer.steps
        if _evaluation_is_due(self._inputs, start):
            self._evaluate()
        for step in (stop for stop in _stops(config) if stop > start):
            self._in_background(functools.partial(self._loop.run_until, step), self._serve_trainer)
            if step == config.max_steps:
                self._trainer.save(self._inputs.folder.weights)
            self._evaluate()

    def _in_background(self, work: Callable[[], _T], meanwhile: Callable[[], None] | None = None) -> _T:
        future = self._worker.submit(work)
        while not future.done():
            if failure := self._fleet.failure():
                raise _core.Error(failure)
            if meanwhile:
                meanwhile()
            else:
                wait([future], timeout=_TICK_S)
        self._take_steps()
        return future.result()

    def _take_steps(self) -> None:
        for step in self._loop.take_steps():
            self._display.step(step.number, step.metrics)

    def _serve_trainer(self) -> None:
        self._take_steps()
        self._feed()
        patience = timedelta(seconds=0 if self._scorer.busy else _TICK_S)
        group = None if self._scorer.full else self._rollout.take_unscored(patience)
        if group:
            answers = self._answers(self._inputs.prompts[group.prompt_id], group.completions)
            self._scorer.submit(answers, functools.partial(self._deliver, group.id))
        self._scorer.advance(0 if group else _TICK_S)

    def _deliver(self, group: int, scores: Scores) -> None:
        self._rollout.score(group, scores.totals, scores.by_function)

    def _feed(self) -> None:
        for number in itertools.islice(self._unused_prompts, self._rollout.prompts_wanted()):
            try:
                tokens = self._inputs.text.encode(self._inputs.prompts[number])
            except _core.BadInput as error:
                # The first prompts were checked before the start. A later one is not worth the run.
                self._display.say(f"skipped {error}")
                self._loop.skip_prompt(number)
                continue
            self._rollout.add_prompt(number, tokens)

    def _answers(self, example: Example, completions: list[list[int]]) -> Answers:
        return Answers(example, completions, [self._inputs.text.decode(tokens) for tokens in completions])

    def _evaluate(self) -> None:
        if not self._inputs.held_out:
            return
        examples, prompts = zip(*self._inputs.held_out, strict=True)
        length = self._inputs.config.max_completion_length
        completions = self._in_background(lambda: self._rollout.generate(prompts, self._tenure.version, 0.0, length))
        answers = [self._answers(example, [tokens]) for example, tokens in zip(examples, completions, strict=True)]
        evaluation = Evaluation(self._trainer.steps, list(zip(answers, self._scorer.score_all(answers), strict=True)))
        self._inputs.folder.add_answers(evaluation.records())
        self._loop.log_evaluation(evaluation.metrics())
        self._display.evaluation(evaluation)
