"""Evaluations of weights that the trainer has left behind."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from noria import _core
from noria.monitor.monitor import Monitor
from noria.run.evaluate import serving
from noria.run.folder import RunFolder
from noria.run.results import Results, Weights
from noria.run.stops import interrupted_evaluation
from noria.store.buckets import open_bucket
from noria.store.versions import fetch_weights
from noria.task.evaluation import Evaluation, temperature_of
from noria.task.evaluation import Results as Answered
from noria.task.inputs import Inputs
from noria.task.reward_hooks import TrainerState
from noria.task.rewards import Reward


@dataclass(frozen=True)
class LateEvaluations:
    inputs: Inputs
    folder: RunFolder
    results: Results
    monitor: Monitor
    log: _core.MetricsLog
    teacher: Sequence[Reward]
    say: Callable[[str], None]

    def record(self, answered: Answered, weights: Weights, time: float, idle_s: float) -> None:
        """`time` is that of the weights' step, and `idle_s` is how long the trainer has stood still for this."""
        evaluation = Evaluation(weights.step, weights.version, answered)
        self.results.offer(evaluation.reward, weights)
        self.folder.add_answers(evaluation.records())
        record = evaluation.metrics() | {"perf/eval_s": idle_s, "time": time, "version": weights.version}
        self.log.append(weights.step, record)
        self.monitor.evaluation(evaluation, record)

    def answer_apart(self, step: int, version: int) -> Answered | None:
        """On a replica of its own. One evaluation is not worth the run, so a failure is only told."""
        self.say(f"the replicas no longer have the weights of step {step}, so one is started to evaluate them")
        reached = TrainerState(step, self.inputs.config.max_steps)
        # That replica may have a shorter context, which is not to limit the run's.
        inputs = replace(self.inputs, text=copy.copy(self.inputs.text), held_out=[*self.inputs.held_out], notes=[])
        try:
            with serving(inputs, version, None, reached, self.teacher) as (_, answer):
                return answer(inputs, 1, temperature_of(inputs))
        except (_core.Error, OSError) as error:
            self.say(f"step {step} stays without an evaluation: {error}")
            return None

    def catch_up(self, start: int) -> None:
        """Makes the evaluation that the trainer before this one did not finish, if there is one."""
        step = interrupted_evaluation(self.inputs.config, self.folder, start) if self.inputs.held_out else None
        if step is None or not (logged := self.folder.record_of(step)):
            return
        version = int(logged["version"])

        def fetch(folder: Path) -> None:
            bucket = open_bucket(self.inputs.config.bucket_url)
            fetch_weights(bucket, folder, lambda _: self.inputs.model.folder, version, None)

        if answered := self.answer_apart(step, version):
            self.record(answered, Weights(step, version, fetch), logged["time"], 0)
