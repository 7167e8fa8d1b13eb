"""The time of a replica's decode step, as a client sees it over HTTP."""

import contextlib
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass

from noria.check.device import Device
from noria.check.random_model import RandomModel
from noria.check.roles import Client, Completion, serving

_BLOCK_TOKENS = 16
# The shorter request, whose time is taken off the longer one's.
_SHORT = 2
_ROUNDS, _ENOUGH_S = 3, 1.0


@dataclass(frozen=True)
class Decoding:
    """Sequences with no common prefix. `name` is BASE or ADAPTER, and `batch` takes that many of the prompts."""

    replica: Client
    prompts: list[list[int]]
    steps: int

    @property
    def context(self) -> float:
        """The keys that a sequence reads in a timed step, on average."""
        return len(self.prompts[0]) + _SHORT + (self.steps - 1) / 2

    def warm_up(self, name: str, batch: int) -> list[Completion]:
        """Fills the cache with the prompts, and takes every step that will be timed."""
        self.replica.generate(self.prompts[:batch], 1, model=name)
        return self.replica.sample(self.prompts[:batch], _SHORT + self.steps, model=name)

    def step_seconds(self, name: str, batch: int) -> float:
        """From the difference between two requests, which leaves out the prompts' parsing and lookup."""

        def seconds(tokens: int) -> float:
            start = time.perf_counter()
            self.replica.generate(self.prompts[:batch], tokens, model=name)
            return time.perf_counter() - start

        # A delay in the short request would flatter the result, so that one gets more tries.
        short, long = [seconds(_SHORT) for _ in range(_ROUNDS)], [seconds(_SHORT + self.steps)]
        while (len(long) < _ROUNDS and sum(long) < _ENOUGH_S) or min(long) <= min(short):
            short.append(seconds(_SHORT))
            long.append(seconds(_SHORT + self.steps))
        return (min(long) - min(short)) / self.steps


@contextlib.contextmanager
def decoding(model: RandomModel, device: Device, batch: int, context: int, steps: int) -> Iterator[Decoding]:
    """A replica with the adapter loaded, and room for `batch` sequences of about `context` tokens."""
    # Whole blocks and one more token: a cached prompt then costs exactly one decode step.
    length = max(1, (context - steps // 2) // _BLOCK_TOKENS) * _BLOCK_TOKENS + 1
    slots = batch * (length + _SHORT + steps + 2 * _BLOCK_TOKENS)
    limits = {
        "kv_cache_gib": slots * model.shape.kv_values * device.kv_itemsize / 2**30,
        "max_num_seqs": batch,
        "max_num_batched_tokens": max(batch, 512 if device.is_cpu else 8192),
    }
    with serving(model.folder, device, **limits) as replica:
        replica.load_adapter(model.adapter)
        yield Decoding(replica, model.distinct_runs(random.Random(0), batch, length), steps)
