"""Work that every rank does by itself, such as an upload. The ranks go on following rank 0's orders meanwhile."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch

from noria import _core
from noria.learners.transformers.ranks import Order, Ranks, on_device

T = TypeVar("T")

_KINDS = (_core.BadInput, _core.NotFound, _core.Corrupt, _core.Retryable, _core.Error)
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.001, 1.0


class Tasks:
    def __init__(self, ranks: Ranks, works: Sequence[Callable[..., Any]], device: torch.device) -> None:
        """`works` have different names, and the same on every rank."""
        self._ranks, self._works, self._device = ranks, {work.__name__: work for work in works}, device
        self._numbers = itertools.count()
        self._started: dict[int, Future[Any]] = {}

    def run(self, work: Callable[..., T], *arguments: Any, in_order: bool = False) -> list[T]:
        """On any of rank 0's threads. Returns each rank's result, or raises the first rank's error once all have ended.

        A dead rank is noticed within a second. Only a work that runs `in_order` may use the group.
        """
        number, pause = next(self._numbers), _SHORTEST_PAUSE_S
        self._lead((number, work.__name__, arguments, in_order))
        while True:
            wait([self._started[number]], _LONGEST_PAUSE_S)
            if outcomes := self._lead((number,)):
                break
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_S)
        for rank, (kind, value) in enumerate(outcomes):
            if kind is not None:
                raise _KINDS[kind](f"rank {rank}: {value}" if rank else value)
        return [value for _, value in outcomes]

    def follow(self, message: Any = None) -> Any:
        """What the order TASK asks of a rank: to start a task, or to say how one stands."""
        number, *start = self._ranks.from_leader(message)
        return self._start(number, *start) if start else self._outcomes(number)

    def _lead(self, message: tuple[Any, ...]) -> Any:
        with on_device(self._device), self._ranks.order(Order.TASK):
            return self.follow(message)

    def _start(self, number: int, work: str, arguments: tuple[Any, ...], in_order: bool) -> None:
        outcome = self._started[number] = Future()

        def attempt() -> None:
            try:
                with on_device(self._device):
                    outcome.set_result((None, self._works[work](*arguments)))
            except Exception as error:
                kind = next((i for i, kind in enumerate(_KINDS) if isinstance(error, kind)), None)
                outcome.set_result((-1, f"{type(error).__name__}: {error}") if kind is None else (kind, str(error)))

        if in_order:
            attempt()
        else:
            # A rank that has lost the others must be able to exit in the middle of it.
            threading.Thread(target=attempt, name=f"noria-{work}", daemon=True).start()

    def _outcomes(self, number: int) -> list[Any] | None:
        if not self._ranks.from_each([self._started[number].done()]).all():
            return None
        return self._ranks.objects_from_each(self._started.pop(number).result())
