"""The transformers engine: the arithmetic below the replica's scheduler, for any causal language model."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from noria._core import BadInput, ServeOptions
from noria.models.checkpoint_layout import CheckpointLayout, open_checkpoint
from noria.models.description import describe
from noria.models.loading import load_causal_lm
from noria.models.structure import linear_layers
from noria.replica.adapters import Adapter, load_adapter, without_weights
from noria.replica.batches import PassLimits, Span
from noria.replica.passes import CachedPasses, FreshPasses
from noria.replica.probe import ALONE, find_method
from noria.sync.tensors import RawTensor, to_raw

# What the scheduler keeps for a slot, and the token in it.
_BOOKKEEPING_BYTES = 32
# The most of one layer's keys and values that a pass gathers, unless one row has more.
_GATHERED_BYTES = 128 << 20


class TransformersRunner:
    """For `noria.engine.Replica`, which reads the public attributes and calls the methods, in about this order."""

    engine = "transformers"

    def __init__(
        self, folder: Path, options: ServeOptions, *, load_in_4bit: bool = False, trust_remote_code: bool = False
    ) -> None:
        description = describe(folder, trust_remote_code)
        self._folder = folder
        self._model = load_causal_lm(
            folder,
            device=options.model.device,
            bf16=options.model.bf16,
            load_in_4bit=load_in_4bit,
            trust_remote_code=trust_remote_code,
        )
        # Adapters are made from this one, on which no pass runs.
        self._idle_model = without_weights(self._model)
        self._loading = threading.Lock()
        self._config = self._model.config.get_text_config(decoder=True)
        self._can_change = not (load_in_4bit or description.quantization)
        self.device, self.dtype = str(self._model.device), str(self._model.dtype)
        self.quantization = "bitsandbytes" if load_in_4bit or description.quantization == "bitsandbytes" else None
        self.eos_tokens = description.eos_tokens

        steady = _steady_positions(self._config, description.max_positions)
        is_steady = options.max_model_len <= steady
        self._max_positions = steady if is_steady else description.max_positions
        with torch.inference_mode():
            try:
                logits = self._model(input_ids=torch.tensor([[3]], device=self.device), use_cache=False).logits
            except Exception as error:
                raise BadInput(f"transformers cannot run {folder}: {error}") from None
            # A head may have fewer rows than the embedding.
            self.vocab_size = int(logits.shape[-1])
            self.method = find_method(self._model, self.vocab_size, steady) if is_steady else ALONE
        self.shares_prefixes = self.method.cache is not None

    def footprint(self) -> dict[str, int]:
        """The fields of `serve::Footprint`. Those for a step's working memory are estimates."""
        cache, width = self.method.cache, self._model.get_input_embeddings().weight.shape[-1]
        return {
            "max_positions": self._max_positions,
            "weight_bytes": self._model.get_memory_footprint(),
            "slot_bytes": _BOOKKEEPING_BYTES + (sum(cache.layer_slot_bytes) if cache else 0),
            "state_bytes": cache.state_bytes if cache else 0,
            "token_bytes": 128 * width * self._model.dtype.itemsize,
            "sequence_bytes": 3 * 4 * self.vocab_size,
            "rank_bytes": 4 * 3 * width * len(linear_layers(self._model)),
        }

    def allocate(self, slots: int, cells: int, step_tokens: int) -> None:
        # A pass reads every weight, and launches every kernel.
        overhead = 48 if self.device == "cpu" else 512
        limits = PassLimits(self._max_positions, step_tokens, overhead)
        self._fresh = FreshPasses(ALONE if self.method.cache else self.method, limits, slots)
        self._cached = None
        if cache := self.method.cache:
            area = _GATHERED_BYTES // max(cache.layer_slot_bytes, default=1)
            self._cached = CachedPasses(self.method, PassLimits(self._max_positions, area, overhead), slots, cells)

    def stored_weights(self) -> list[RawTensor]:
        """Private mappings of the checkpoint, which take memory only once they are patched."""
        self._stored = open_checkpoint(self._folder) if self._can_change else {}
        self._layout: CheckpointLayout | None = None
        return [to_raw(name, tensor) for name, tensor in self._stored.items()]

    def load_adapter(self, files: Mapping[str, bytes]) -> Adapter:
        with self._loading:
            return load_adapter(self._idle_model, files)

    def run(
        self, step: Sequence[tuple[Any, ...]], copies: Sequence[Sequence[int]], state_copies: Sequence[Sequence[int]]
    ) -> NDArray[np.float32]:
        """`step` has the fields of each `Span`. Returns a row of logits for each of their outputs.

        The engine's thread is in inference mode.
        """
        if self._cached:
            self._cached.store.copy(copies, state_copies)
        rows: list[Any] = []
        for _, same in itertools.groupby(map(Span._make, step), lambda span: id(span.adapter)):
            spans = list(same)
            adapter = spans[0].adapter or Adapter(self._model, rank=0, shares_prefixes=True)
            passes = self._cached if self._cached and adapter.shares_prefixes else self._fresh
            rows += [row for logits in passes.run(adapter.model, spans) for row in logits]
        return torch.stack(rows).float().cpu().numpy() if rows else np.empty((0, self.vocab_size), np.float32)

    def take_changes(self, stored_names: Sequence[str]) -> None:
        self._layout = self._layout or CheckpointLayout(self._model, self._stored)
        live = self._model.state_dict()
        for group in self._layout.groups_of(stored_names):
            for name, value in self._layout.to_live(group, self._stored).items():
                live[name].copy_(value)


def _steady_positions(config: Any, max_positions: int) -> int:
    """Past this length LongRoPE rotates every token differently, also those that are cached or in the same batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [each for each in (rope, *rope.values()) if isinstance(each, dict) and each.get("rope_type") == "longrope"]
    return min([max_positions, *(int(each["original_max_position_embeddings"]) for each in kinds)])
