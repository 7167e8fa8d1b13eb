"""Which card each replica of a run gets, and how much of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from noria import _core
from noria.machine.cards import Card
from noria.machine.devices import card_index

_FULL_SHARE = _core.ServeOptions().gpu_memory_utilization
# What a replica needs beside its weights, for a step and a small cache.
_LEAST_WORKING_BYTES = 4 << 30


@dataclass(frozen=True)
class Place:
    device: str
    # Its gpu_memory_utilization, or None if this is not a card.
    share: float | None = None


def place_replicas(count: int, device: str, ranks: int, cards: Sequence[Card], weight_bytes: int) -> list[Place]:
    """`ranks` is how many of the trainer's are on this machine, and `cards` are as those have left them.

    Replicas take the cards that the trainer does not use, the emptiest first, and share the trainer's only if no other
    has room. With `cuda:N` they stay on the trainer's.
    """
    if not device.startswith("cuda") or not cards:
        return [Place(device)] * count
    named = card_index(device)
    first = named or 0
    own = range(first, first + max(ranks, 1))
    if own.stop > len(cards):
        raise _core.BadInput(f"there is no device cuda:{own[-1]}: this machine shows {len(cards)} GPUs")
    trainers = own[:ranks]
    allowed = range(len(cards)) if named is None else own
    load: Counter[int] = Counter()

    def room_with_one_more(index: int) -> float:
        return _bytes_each(cards[index], load[index] + 1, index in trainers, weight_bytes)

    def merit(index: int) -> tuple[bool, float]:
        fits = room_with_one_more(index) >= weight_bytes + _LEAST_WORKING_BYTES
        return fits and index not in trainers, room_with_one_more(index)

    chosen = []
    for _ in range(count):
        chosen.append(max(allowed, key=merit))
        load[chosen[-1]] += 1
    return [
        Place(f"cuda:{i}", cards[i].share(_bytes_each(cards[i], load[i], i in trainers, weight_bytes))) for i in chosen
    ]


def _bytes_each(card: Card, replicas: int, has_trainer: bool, weight_bytes: int) -> float:
    """Each replica gets its weights, and each process on the card an equal part of the rest."""
    usable = card.usable(_FULL_SHARE, replicas)
    rest = usable - replicas * weight_bytes
    return usable / replicas if rest < 0 else weight_bytes + rest / (replicas + has_trainer)
