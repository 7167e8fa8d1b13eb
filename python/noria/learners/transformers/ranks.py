"""The processes of one learner. Rank 0 gives orders, and the others follow them."""

import contextlib
import enum
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from noria import _core


class Order(enum.IntEnum):
    NONE = 0
    BEGIN = enum.auto()
    PASS = enum.auto()
    FINISH = enum.auto()
    LOGPROBS = enum.auto()
    UPDATE = enum.auto()
    STATE = enum.auto()
    GRADIENTS = enum.auto()
    RESTORE = enum.auto()
    WEIGHTS = enum.auto()
    TASK = enum.auto()
    LEAVE = enum.auto()


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """The current GPU is a setting of each thread, and a rank has several threads."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Ranks:
    """Once an order has failed midway the ranks are out of step, and every later one raises Error."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group if group and group.size() > 1 else None
        self.rank: int = self.group.rank() if self.group else 0
        self.count: int = self.group.size() if self.group else 1
        self._turn, self._left = threading.Lock(), threading.Event()
        self._failure: str | None = None

    def start_greeting(self) -> None:
        """Rank 0 then sends an empty order every second, so that the group's timeout measures silence and not the
        wait for a batch. From here on it may use the group only inside `order`."""
        if self.group and self.rank == 0:
            threading.Thread(target=self._greet, name="noria-ranks", daemon=True).start()

    @contextlib.contextmanager
    def order(self, order: Order) -> Iterator[None]:
        """Rank 0 sends it, and keeps its other threads from the group. All ranks can so run the same code inside."""
        if not self.group or self.rank > 0:
            yield
            return
        with self._turn:
            if self._left.is_set():
                raise _core.Error("the other ranks have left")
            if order == Order.LEAVE:
                self._left.set()
            with self.in_step():
                self._exchange(order)
                yield

    def follow(self) -> Order:
        return self._exchange(Order.NONE)

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        if self._failure:
            raise _core.Error(self._failure)
        try:
            yield
        except _core.NotFinite:
            # All ranks raise it at the same point.
            raise
        except BaseException as error:
            cause, own = str(error).partition("\n")[0], f"rank {self.rank} of {self.count}"
            # Gloo raises plain RuntimeErrors, which name its source files.
            if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in cause.lower()):
                self._failure = (
                    f"{own} has lost another rank, which has died or has been silent for ddp_timeout: {cause}"
                )
                raise _core.Error(self._failure) from None
            self._failure = f"{own} is out of step with the others, after this error: {cause}"
            raise

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.group:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's, in place."""
        if self.group:
            dist.broadcast(tensor, group=self.group, group_src=0)
        return tensor

    def from_leader(self, value: Any) -> Any:
        box = [value]
        if self.group:
            dist.broadcast_object_list(box, group=self.group, group_src=0, device=torch.device("cpu"))
        return box[0]

    def objects_from_each(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.group:
            dist.all_gather_object(values, value, self.group)
        return values

    def from_each(self, values: list[float]) -> Tensor:
        """A row for each rank."""
        table = torch.zeros((self.count, len(values)), dtype=torch.float64)
        table[self.rank] = torch.tensor(values, dtype=torch.float64)
        return self.sum(table)

    def _exchange(self, order: Order) -> Order:
        # A sum rather than a broadcast, so that it ends only once every rank has answered.
        return Order(int(self.sum(torch.tensor([int(order)]))))

    def _greet(self) -> None:
        # The next order raises the failure again. A ValueError says that the group has been destroyed.
        with contextlib.suppress(_core.Error, RuntimeError, ValueError):
            while not self._left.wait(1):
                with self.order(Order.NONE):
                    pass
