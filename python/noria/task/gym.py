"""A reasoning-gym task: rows that are made from seeds, and the task's own scorer."""

import dataclasses
import difflib
import functools
import json
import warnings
from collections.abc import Mapping
from importlib import metadata
from typing import Any, cast

from noria._core import BadInput
from noria.task.builtin_rewards import BuiltinReward, last_answer
from noria.task.data import Dataset, PromptForm, Row
from noria.task.reasoning import reply_of

# Held-out rows have the seeds from 0. Some tasks seed NumPy, which takes 32 bits.
_FIRST_TRAINING_SEED = 2**31
_TRIES = 64
# Far more than a run has open at once.
_REMEMBERED_ROWS = 16_384


class Gym:
    def __init__(self, name: str, options: Mapping[str, Any], size: int, held_out_size: int) -> None:
        """Throws BadInput for an unknown task or option."""
        try:
            # One of its own packages draws these warnings.
            with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
                from reasoning_gym.factory import DATASETS, create_dataset
        except ImportError as error:
            raise BadInput(f'the task {name} needs its package: pip install "noria[reasoning-gym]" ({error})') from None
        if name not in DATASETS:
            close = difflib.get_close_matches(name, DATASETS, n=1)
            raise BadInput(f"reasoning-gym has no task {name!r}" + (f" (did you mean {close[0]!r}?)" if close else ""))
        fields = {field.name: field for field in dataclasses.fields(DATASETS[name][1])}
        known = [option for option in fields if option not in ("seed", "size")]
        if unknown := sorted(options.keys() - set(known)):
            raise BadInput(f"dataset_options: {name} takes {', '.join(known) or 'none'}, and not {unknown[0]!r}")
        # TOML has no tuples.
        typed = {key: tuple(v) if isinstance(fields[key].default, tuple) else v for key, v in options.items()}
        self._name, self._size, self._held_out_size = f"reasoning-gym:{name}", size, held_out_size
        self._facts = f"{self._name} {json.dumps(options, sort_keys=True, default=str)}"
        try:
            self._training = create_dataset(name, **typed, seed=_FIRST_TRAINING_SEED, size=size)
            others = create_dataset(name, **typed, seed=0, size=max(held_out_size, 1))
            self._held_out = [_row_of(others[index]) for index in range(held_out_size)]
        except Exception as error:
            raise BadInput(f"{self._name} fails with these dataset_options: {error!r}") from None
        self._taken = {row["prompt"] for row in self._held_out}
        # A row is read for its prompt and again for its reward, and not every task makes the same one twice.
        self._training_row = functools.lru_cache(_REMEMBERED_ROWS)(self._make_training_row)
        self.reward = _Scorer(self._training)

    def training_rows(self, form: PromptForm) -> Dataset:
        facts = f"{self._size} rows of {self._facts} without {self._held_out_size}"
        return _Seeded(_Rows(self._training_row, self._size), self._name, form, facts)

    def held_out_rows(self, form: PromptForm) -> Dataset | None:
        rows, facts = _Rows(self._held_out.__getitem__, self._held_out_size), f"{self._held_out_size} of {self._facts}"
        return _Seeded(rows, f"{self._name} (held out)", form, facts) if self._held_out else None

    def _make_training_row(self, index: int) -> Row:
        """Another seed may give a question that is held out."""
        for attempt in range(_TRIES):
            try:
                row = _row_of(self._training[(index + attempt * max(1, self._size // _TRIES)) % self._size])
            except Exception as error:
                raise BadInput(f"{self._name}, row {index}: the task raised {error!r}") from None
            if row["prompt"] not in self._taken:
                return row
        raise BadInput(
            f"{self._name} has hardly any questions but the {self._held_out_size} that are held out; "
            "widen its dataset_options or lower eval_dataset_size"
        )


def _row_of(entry: Mapping[str, Any]) -> Row:
    return {"prompt": entry["question"], **entry}


class _Rows:
    column_names = ("prompt", "question", "answer", "metadata")

    def __init__(self, row: Any, size: int) -> None:
        self._row, self._size = row, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        return self._row(index)


class _Seeded(Dataset):
    """Known by what makes its rows, since making them all would take long."""

    def __init__(self, rows: _Rows, name: str, form: PromptForm, facts: str) -> None:
        super().__init__(cast(Any, rows), name, dataclasses.replace(form, column="prompt"))
        self._facts = facts

    def fingerprint(self) -> str:
        return self._facts

    def digest(self) -> str:
        return f"reasoning-gym {metadata.version('reasoning-gym')}"


class _Scorer(BuiltinReward):
    """Scores what the last `<answer>` tags hold, or else the whole reply."""

    def __init__(self, task: Any) -> None:
        super().__init__("reasoning_gym", "answer")
        self._task = task

    def __call__(self, completions: list[Any], in_reasoning: bool = False, **columns: Any) -> list[Any]:
        return [
            self._score(
                reply_of(last_answer(completion), in_reasoning),
                {key: columns[key][place] for key in ("question", "answer", "metadata")},
            )
            for place, completion in enumerate(completions)
        ]

    def _score(self, reply: str | None, entry: dict[str, Any]) -> float:
        from reasoning_gym.utils import extract_answer

        if reply is None:
            return 0.0
        tagged = extract_answer(reply)
        try:
            return float(self._task.score_answer(reply.strip() if tagged is None else tagged, entry))
        except Exception:
            # Some scorers raise at an answer that is not in their form.
            return 0.0
