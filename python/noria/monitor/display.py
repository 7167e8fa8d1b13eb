"""What a run shows on the terminal."""

from collections.abc import Mapping
from typing import Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from noria.report.progress import reward_names
from noria.task.evaluation import Evaluation

_SHOWN_METRICS = {
    "teacher_kl": "teacher KL {:.4f}",
    "completions/mean_length": "length {:.1f}",
    "completions/clipped_ratio": "truncated {:.0%}",
    "entropy": "entropy {:.3g}",
    "kl": "kl {:.2g}",
    "grad_norm": "grad_norm {:.3g}",
    "ratio": "ratio {:.4f}",
    "sample/staleness_mean": "staleness {:.1f}",
    "perf/step_s": "{:.1f} s",
}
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
        figures = [form.format(record[key]) for key, form in _SHOWN_METRICS.items() if key in record]
        self.say("  ".join([f"step {step}/{self._max_steps}", *_rewards(record), *figures]))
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


def _rewards(record: Mapping[str, float]) -> list[str]:
    """The reward, with its parts if it has several. An objective without one shows its loss."""
    if "reward" not in record:
        return [f"loss {record['loss']:.4f}"] if "loss" in record else []
    parts = [f"{name} {record[metric]:.3f}" for metric, name in reward_names(set(record)).items()]
    return [f"reward {record['reward']:.3f}" + (f" ({', '.join(parts)})" if len(parts) > 1 else "")]
