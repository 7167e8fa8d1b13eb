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
from noria.data import Example
from noria.display import Display
from noria.evaluation import Evaluation
from noria.fleet import Fleet
from noria.inputs import Inputs
from noria.options import rollout_options, trainer_options
from noria.rewards import Answers
from noria.scoring import Scorer, Scores

_T = TypeVar("_T")
_TICK_S = 0.02


def run(inputs: Inputs) -> Path:
    """Returns the folder of the trained weights. A run that ends early leaves a checkpoint."""
    config, folder = inputs.config, inputs.folder
    engine.use_threads(config.threads)
    trainer = engine.Trainer(inputs.model_folder, trainer_options(config))
    trainer.connect(config.bucket_url, config.model, config.keep_versions, config.anchor_interval)
    folder.create()
    with Display(config.max_steps) as display:
        try:
            with ExitStack() as resources:
                _Run(inputs, trainer, display, resources).train()
        except BaseException:
            if not trainer.steps:
                folder.discard()
            elif not folder.weights.exists():
                trainer.save_checkpoint(folder.checkpoint(trainer.steps))
                display.say(f"saved {folder.checkpoint(trainer.steps)}")
            raise
        display.say(f"saved {folder.weights}")
    return folder.weights


class _Run:
    def __init__(self, inputs: Inputs, trainer: engine.Trainer, display: Display, resources: ExitStack) -> None:
        config = inputs.config
        self._inputs, self._trainer, self._display = inputs, trainer, display
        self._fleet = resources.enter_context(Fleet(config, inputs.model_folder))
        display.say(f"training {config.model} with {config.replicas} replicas behind {self._fleet.url}")
        options = rollout_options(config, self._fleet.url)
        self._rollout = _core.Rollout(options)
        self._log = _core.MetricsLog(inputs.folder.metrics)
        self._loop = engine.Loop(trainer, self._rollout, self._log, options)
        self._scorer = resources.enter_context(closing(Scorer(inputs.rewards)))
        self._worker = resources.enter_context(ThreadPoolExecutor(1))
        # Unwinding stops the rollout first, which is what lets the worker return.
        resources.callback(self._rollout.stop)
        self._prompt_ids = itertools.count()
        self._open_examples: dict[int, Example] = {}

    def train(self) -> None:
        config = self._inputs.config
        self._evaluate()
        every = config.eval_steps or config.max_steps
        for step in [*range(every, config.max_steps, every), config.max_steps]:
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
            for prompt_id in step.prompt_ids:
                del self._open_examples[prompt_id]

    def _serve_trainer(self) -> None:
        self._take_steps()
        self._feed()
        patience = timedelta(seconds=0 if self._scorer.busy else _TICK_S)
        group = None if self._scorer.full else self._rollout.take_unscored(patience)
        if group:
            answers = self._answers(self._open_examples[group.prompt_id], group.completions)
            self._scorer.submit(answers, functools.partial(self._deliver, group.id))
        self._scorer.advance(0 if group else _TICK_S)

    def _deliver(self, group: int, scores: Scores) -> None:
        self._rollout.score(group, scores.totals, scores.by_function)

    def _feed(self) -> None:
        for example in itertools.islice(self._inputs.examples, self._rollout.prompts_wanted()):
            try:
                tokens = self._inputs.text.encode(example)
            except _core.BadInput as error:
                # The first prompts were checked before the start. A later one is not worth the run.
                self._display.say(f"skipped {error}")
                continue
            prompt_id = next(self._prompt_ids)
            self._open_examples[prompt_id] = example
            self._rollout.add_prompt(prompt_id, tokens)

    def _answers(self, example: Example, completions: list[list[int]]) -> Answers:
        return Answers(example, completions, [self._inputs.text.decode(tokens) for tokens in completions])

    def _evaluate(self) -> None:
        if not self._inputs.held_out:
            return
        examples, prompts = zip(*self._inputs.held_out, strict=True)
        length = self._inputs.config.max_completion_length
        completions = self._in_background(lambda: self._rollout.generate(prompts, self._loop.version, 0.0, length))
        answers = [self._answers(example, [tokens]) for example, tokens in zip(examples, completions, strict=True)]
        evaluation = Evaluation(self._trainer.steps, list(zip(answers, self._scorer.score_all(answers), strict=True)))
        self._log.append(evaluation.step, evaluation.metrics())
        self._inputs.folder.add_answers(evaluation.records())
        self._display.evaluation(evaluation)
