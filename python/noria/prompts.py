"""The order in which a run draws its prompts. A prompt's number is its place in that order."""

import functools
import random

from noria.data import Dataset, Example


class PromptOrder:
    """Each row once an epoch, in a new order for each epoch."""

    def __init__(self, dataset: Dataset, seed: int) -> None:
        self.dataset = dataset
        self._seed = seed
        # Slow prompts of one epoch are still open when the next begins.
        self._rows_of = functools.lru_cache(maxsize=2)(self._shuffle)

    def __getitem__(self, number: int) -> Example:
        epoch, place = divmod(number, len(self.dataset))
        return self.dataset[self._rows_of(epoch)[place]]

    def _shuffle(self, epoch: int) -> list[int]:
        rows = list(range(len(self.dataset)))
        random.Random(f"{self._seed}/{epoch}").shuffle(rows)
        return rows
