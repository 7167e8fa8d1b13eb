"""What a run shows on the terminal."""

from collections.abc import Mapping
from typing import Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from noria.task.evaluation import Evaluation

_SHOWN_METRICS = {"reward": "reward {:.3f}", "teacher_kl": "teacher KL {:.4f}", "ratio": "ratio {:.4f}",
                  "sample/staleness_mean": "staleness {:.1f}",
                  "completions/mean_length": "length {:.1f}", "perf/step_s": "{:.1f} s"}  # fmt: skip
_SHOWN_WITHOUT_SAMPLING = {"loss": "loss {:.4f}", "grad_norm": "gradient {:.3g}", "entropy": "entropy {:.2f}",
                           "completions/mean_length": "length {:.1f}", "perf/step_s": "{:.1f} s"}  # fmt: skip
_SHOWN_ANSWERS = 4


class Display:
    def __init__(self, max_steps: int, shows_steps: bool = True) -> None:
        self._max_steps, self._shows_steps = max_steps, shows_steps
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
        shown = self._console.is_terminal
        self._progress = Progress(
            *columns, console=self._console, transient=True, refresh_per_second=2, disable=not shown
        )
        self._bar = self._progress.add_task("training", total=max_steps)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def say(self, text: str) -> None:
        self._console.print(text)

    def step(self, step: int, record: Mapping[str, float]) -> None:
        if not self._shows_steps:
            return
        shown = _SHOWN_METRICS if "reward" in record else _SHOWN_WITHOUT_SAMPLING
        figures = [form.format(record[key]) for key, form in shown.items() if key in record]
        self.say("  ".join([f"step {step}/{self._max_steps}", *figures]))
        self._progress.update(self._bar, completed=step)

    def evaluation(self, evaluation: Evaluation) -> None:
        self.say(
            f"held-out reward at step {evaluation.step}: {evaluation.reward:.3f} on {evaluation.prompts} prompts, "
            f"by version {evaluation.version}"
        )
        for answers, scores in evaluation.results[:_SHOWN_ANSWERS]:
            prompt = answers.prompt
            question = prompt if isinstance(prompt, str) else prompt[-1]["content"]
            # As Python literals, so that no text can steer the terminal.
            self.say(f"  {question!r:.200}\n    {answers.texts[0]!r:.200}  reward {scores.totals[0]:g}")
