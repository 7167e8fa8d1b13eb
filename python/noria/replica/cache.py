"""The tensors behind the scheduler's slots and cells, shown to a model as a cache of transformers' own kind."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionLayer

from noria.replica.batches import Span

# Any other kind of layer holds something that is neither a token's keys and values nor a sequence's state.
# By name, since not every release of transformers has them all.
_KNOWN_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
}
_STATES = {"conv_states": "update_conv_state", "recurrent_states": "update_recurrent_state"}


class CacheShape:
    """Read from the cache that a model made for one sequence. Raises TypeError if slots and cells cannot hold that."""

    def __init__(self, keyword: str, example: Any) -> None:
        if type(example) is not DynamicCache or {type(x).__name__ for x in example.layers} - _KNOWN_LAYERS:
            raise TypeError("its cache is of a kind of its own")
        # By which the model takes it.
        self.keyword = keyword
        self.example = example
        # By layer, a token's key and value.
        self.slots: dict[int, list[Tensor]] = {
            index: [layer.keys[0, :, 0], layer.values[0, :, 0]]
            for index, layer in enumerate(example.layers)
            if getattr(layer, "keys", None) is not None
        }
        # By layer, attribute and number.
        self.states: dict[tuple[int, str, int], Tensor] = {
            (index, kind, number): state[0]
            for index, layer in enumerate(example.layers)
            for kind in _STATES
            for number, state in getattr(layer, kind, {}).items()
            if state is not None
        }
        self.layer_slot_bytes = [sum(each.nbytes for each in pair) for pair in self.slots.values()]
        self.state_bytes = sum(state.nbytes for state in self.states.values())


@dataclass(frozen=True)
class Placement:
    """Where the rows of one pass lie in the store."""

    # The padded length of the contexts.
    past: int
    # [rows, width]. Padding repeats a slot of the same row, since a masked NaN would still spread.
    slots: Tensor
    # The row, the column and the slot of each new token.
    rows: Tensor
    columns: Tensor
    new_slots: Tensor

    @classmethod
    def of(cls, spans: Sequence[Span], past: int, length: int, device: torch.device) -> "Placement":
        padded = [s.slots[:1] * (past - s.context) + s.slots + s.slots[:1] * (length - len(s.tokens)) for s in spans]
        slots = torch.tensor(padded, device=device)
        lengths = torch.tensor([len(span.tokens) for span in spans], device=device)
        rows, columns = (torch.arange(length, device=device) < lengths[:, None]).nonzero(as_tuple=True)
        return cls(past, slots, rows, columns, slots[rows, past + columns])


class CacheStore:
    """The host gives it memory only as slots are first written."""

    def __init__(self, shape: CacheShape, slots: int, cells: int) -> None:
        self._shape = shape
        self._slots = {i: [like.new_empty(slots, *like.shape) for like in pair] for i, pair in shape.slots.items()}
        self._states = {key: like.new_empty(cells, *like.shape) for key, like in shape.states.items()}

    def copy(self, slots: Sequence[Sequence[int]], cells: Sequence[Sequence[int]]) -> None:
        """Each is a source, a target and a count. They take effect in order."""
        _copy([table for pair in self._slots.values() for table in pair], slots)
        _copy(list(self._states.values()), cells)

    def open(self, spans: Sequence[Span], placement: Placement) -> Any:
        """For one pass. With recurrent state, either all the spans have a context or none has."""
        cache = copy.copy(self._shape.example)
        cache.layers = list(self._layers(placement))
        if spans[0].context:
            cells = torch.tensor([span.state for span in spans], device=placement.slots.device)
            for (index, kind, number), table in self._states.items():
                getattr(cache.layers[index], _STATES[kind])(table[cells], number)
                if hasattr(cache.layers[index], "cumulative_length_linear"):
                    cache.layers[index].cumulative_length_linear.fill_(placement.past)
        return cache

    def keep_states(self, spans: Sequence[Span], cache: Any) -> None:
        """After the pass."""
        for (index, kind, number), table in self._states.items():
            states = getattr(cache.layers[index], kind)[number]
            table[[span.state for span in spans]] = states
            for span, state in zip(spans, states, strict=True):
                if span.snapshot is not None:
                    table[span.snapshot] = state

    def _layers(self, placement: Placement) -> Iterator[Any]:
        for index, example in enumerate(self._shape.example.layers):
            is_recurrent = isinstance(example, LinearAttentionLayer)
            if index in self._slots:
                layer = (_HybridLayer if is_recurrent else _SlotLayer)()
                layer.attach(self._slots[index], placement)
            else:
                layer = copy.copy(example)
            if is_recurrent:
                LinearAttentionLayer.__init__(layer, example.number_of_states)
            yield layer


def _copy(tables: Sequence[Tensor], copies: Sequence[Sequence[int]]) -> None:
    origin: dict[int, int] = {}
    for source, target, count in copies:
        origin |= {target + i: origin.get(source + i, source + i) for i in range(count)}
    if origin and tables:
        targets, sources = torch.tensor([list(origin), list(origin.values())], device=tables[0].device)
        for table in tables:
            table.index_copy_(0, targets, table.index_select(0, sources))


class _SlotLayer(DynamicLayer):  # type: ignore[misc]
    """It gathers a layer's keys only while that layer runs. It gives all of them, and leaves a window to the mask."""

    def attach(self, tables: list[Tensor], placement: Placement) -> None:
        self._tables, self._placement, self._length = tables, placement, placement.past
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._length = self._placement.slots.shape[1]
        return self._extend(self._tables[0], key_states), self._extend(self._tables[1], value_states)

    def get_seq_length(self) -> int:
        return self._length

    def _extend(self, table: Tensor, new: Tensor) -> Tensor:
        place = self._placement
        table.index_copy_(0, place.new_slots, new[place.rows, :, place.columns])
        return table.index_select(0, place.slots.flatten()).unflatten(0, place.slots.shape).transpose(1, 2)


class _HybridLayer(LinearAttentionLayer, _SlotLayer):  # type: ignore[misc]
    def __init__(self) -> None:
        _SlotLayer.__init__(self)

    def get_seq_length(self) -> int:
        return self._length
