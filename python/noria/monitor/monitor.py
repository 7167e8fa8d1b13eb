"""Everything that watches a run: the terminal, the trackers, the samples, the alarms and the closing verdict."""

from collections.abc import Mapping
from typing import Self

from noria._core import Error
from noria.config.settings import Config
from noria.monitor.alarms import Alarms
from noria.monitor.display import Display
from noria.monitor.samples import Samples
from noria.monitor.trackers import Tracker
from noria.report.run_log import read_run
from noria.report.verdict import as_text, diagnose
from noria.task.evaluation import Evaluation
from noria.task.rewards import Answers
from noria.task.scoring import Scores


class Monitor:
    """Use it as a context manager. Nothing that fails here ends the run."""

    def __init__(self, config: Config, display: Display) -> None:
        self._config, self._display = config, display
        self._samples: Samples | None = Samples(config.output_dir, config.max_steps)
        self._alarms: Alarms | None = Alarms(config.output_dir, config.max_steps)
        self._trackers: list[Tracker] = []
        self._has_stepped = False

    def __enter__(self) -> Self:
        self._trackers = [Tracker(name, self._config, self._display.say) for name in set(self._config.report_to)]
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._has_stepped:
                self._display.say(f"\n{as_text(diagnose(read_run(self._config.output_dir)))}\n")
        except (Error, OSError) as error:
            self._display.say(f"no verdict: {error}")
        finally:
            for tracker in self._trackers:
                tracker.close()

    def step(self, step: int, record: Mapping[str, float]) -> None:
        self._has_stepped = True
        self._display.step(step, record)
        self.track(step, record)
        self._warn(step)

    def evaluation(self, evaluation: Evaluation, record: Mapping[str, float]) -> None:
        self._display.evaluation(evaluation)
        self.track(evaluation.step, record)
        self._warn(evaluation.step, has_evaluated=True)

    def scored(self, step: int, answers: Answers, scores: Scores) -> None:
        try:
            if self._samples:
                self._samples.offer(step, answers, scores)
        except OSError as error:
            self._samples = None
            self._display.say(f"keeping no more sample completions: {error}")

    def _warn(self, step: int, has_evaluated: bool = False) -> None:
        try:
            for fault in self._alarms.new_faults(step, has_evaluated) if self._alarms else []:
                self._display.say(f"warning at step {step} ({fault.name}): {fault.text}")
        except (Error, OSError) as error:
            self._alarms = None
            self._display.say(f"watching the learning no more: {error}")

    def track(self, step: int, record: Mapping[str, float]) -> None:
        for tracker in self._trackers:
            tracker.log(step, record)
