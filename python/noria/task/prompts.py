"""The order in which a run draws its prompts. A prompt's number is its place in that order."""

import functools
import random
from array import array
from collections.abc import Sequence

from noria.task.data import Dataset, Example


class PromptOrder:
    """Each row once an epoch: in a new order for each epoch, or in the dataset's own if there is no seed."""

    def __init__(self, dataset: Dataset, seed: int | None) -> None:
        self.dataset = dataset
        self._seed = seed
        # Slow prompts of one epoch are still open when the next begins.
        self._rows_of = functools.lru_cache(maxsize=2)(self._shuffle)

    def __getitem__(self, number: int) -> Example:
        epoch, place = divmod(number, len(self.dataset))
        return self.dataset[place if self._seed is None else self._rows_of(epoch)[place]]

    def _shuffle(self, epoch: int) -> Sequence[int]:
        rows = array("Q", range(len(self.dataset)))
        random.Random(f"{self._seed}/{epoch}").shuffle(rows)
        return rows
