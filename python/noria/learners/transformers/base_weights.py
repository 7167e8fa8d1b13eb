"""The model's own weights: from the checkpoint into this rank's share, and in a full run back again."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from noria import _core
from noria.learners.transformers.sharding import local, own_part
from noria.learners.transformers.trained import Trained
from noria.models.checkpoint_layout import CheckpointLayout, TensorGroup, open_checkpoint
from noria.models.structure import text_modules
from noria.sync.tensors import RawTensor, host_bytes, to_raw


class BaseWeights:
    """Make it from the bare model. It finds each tensor again once an adapter or FSDP has changed that."""

    def __init__(self, model: Any, folder: Path) -> None:
        self._model, self._folder = model, folder
        self._stored = open_checkpoint(folder)
        self.layout = CheckpointLayout(model, self._stored)
        self._owners = {
            name: model.get_submodule(name.rpartition(".")[0]) for group in self.layout.groups for name in group.live
        }
        self._trained: dict[str, Trained] = {}
        self._host: dict[str, Tensor] = {}
        head = model.get_output_embeddings()
        if head is not None and head.weight.is_meta and self._has_two_values(head.weight):
            # `from_pretrained` too unties what the checkpoint holds apart.
            head.weight = nn.Parameter(torch.empty_like(head.weight), requires_grad=False)
        found = {id(self._live(name)) for name in self._owners}
        for name, weight in model.named_parameters():
            if weight.is_meta and id(weight) not in found:
                raise _core.BadInput(f"{folder} lacks {name}")

    def fill(self) -> None:
        """Reads the checkpoint into a model that was made empty, with one group of tensors on the host at a time."""
        for group in self.layout.groups:
            for name, values in self.layout.to_live(group, self._stored).items():
                live = self._live(name)
                if values.shape != live.shape:
                    raise _core.BadInput(f"{self._folder} has {name} in another shape than its config.json implies")
                local(live).copy_(own_part(live, values))

    def unfreeze(self) -> None:
        """Everything in the text half that the checkpoint holds."""
        self.layout.check_reversible()
        text = {id(weight) for part in text_modules(self._model).values() for weight in part.parameters(recurse=False)}
        for name in self._owners:
            if id(live := self._live(name)) in text and live.is_floating_point():
                live.requires_grad_(True)

    def make_masters(self, keep_host_copy: bool) -> list[Trained]:
        """For what is unfrozen. They start from the stored values, which may be finer than the live ones."""
        by_weight: dict[int, Trained] = {}
        names = {id(weight): name for name, weight in self._model.named_parameters()}
        for group in self.layout.groups:
            if not any(self._live(name).requires_grad for name in group.live):
                continue
            for name, values in self.layout.to_live(group, self._stored).items():
                if id(live := self._live(name)) not in by_weight:
                    master = torch.empty_like(local(live), dtype=torch.float32, memory_format=torch.contiguous_format)
                    master.copy_(own_part(live, values))
                    by_weight[id(live)] = Trained(names[id(live)], live, master, values.dtype)
                self._trained[name] = by_weight[id(live)]
        if keep_host_copy:
            self._host = {name: tensor.clone() for name, tensor in self._stored.items()}
        self._stored = {}
        return list(by_weight.values())

    def host_copy(self) -> list[RawTensor]:
        """Every tensor of the checkpoint, trained or not."""
        return [to_raw(name, tensor) for name, tensor in self._host.items()]

    def write(self, writer: _core.WeightWriter | None) -> None:
        """Brings the masters to the host copy, if there is one."""
        places = {name: place for place, name in enumerate(self._host)}
        for group, trained in self.trained_groups() if self._host else ():
            masters = {name: each.master.to(each.published_as) for name, each in trained.items()}
            for name, values in self.layout.to_stored(group, masters).items():
                if writer is None:
                    self._host[name].copy_(values)
                else:
                    writer.write(places[name], host_bytes(values))

    def trained_groups(self) -> Iterator[tuple[TensorGroup, dict[str, Trained]]]:
        for group in self.layout.groups:
            if trained := {name: self._trained[name] for name in group.live if name in self._trained}:
                yield group, trained

    def untrained(self) -> dict[str, Tensor]:
        """The checkpoint's other tensors, mapped."""
        trained = {name for group, _ in self.trained_groups() for name in group.stored}
        return {name: tensor for name, tensor in open_checkpoint(self._folder).items() if name not in trained}

    def _live(self, name: str) -> Tensor:
        return getattr(self._owners[name], name.rpartition(".")[2])

    def _has_two_values(self, weight: Tensor) -> bool:
        groups = [group for group in self.layout.groups if self._live(group.live[0]) is weight]
        first, *others = [self._stored[group.stored[0]] for group in groups] or [None]
        return any(not torch.equal(first, other) for other in others)
