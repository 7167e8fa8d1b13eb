"""How a model's live tensors lie in its checkpoint. transformers renames them as it loads, and fuses experts."""

import copy
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from noria._core import BadInput


def open_checkpoint(folder: Path) -> dict[str, Tensor]:
    """Every stored tensor, sorted by name. They are mapped, so only what is read takes memory."""
    index, single = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if single.exists():
        files = [single]
    elif index.exists():
        files = [folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]
    else:
        files = list(folder.glob("*.safetensors"))
    tensors: dict[str, Tensor] = {}
    for file in files:
        with safe_open(file, "pt") as shard:
            tensors |= {name: shard.get_tensor(name) for name in shard.keys()}  # noqa: SIM118 (not a dict)
    return dict(sorted(tensors.items()))


@dataclass(eq=False)
class TensorGroup:
    """Stored tensors and the live ones that are made of them: mostly one of each, or a layer's experts."""

    stored: list[str] = field(default_factory=list)
    # Keys of the model's `state_dict()`.
    live: list[str] = field(default_factory=list)
    # None where only the name differs.
    converter: Any = None
    # Of each stored tensor, its name as the converter sees it and the pattern that this matches.
    sources: list[tuple[str, str]] = field(default_factory=list)


class _KeepingViews(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is Tensor.contiguous else function(*args, **(kwargs or {}))


class CheckpointLayout:
    """Make it before an adapter changes the model's names. A stored tensor that the model ignores is in no group."""

    def __init__(self, model: Any, stored: Mapping[str, Tensor]) -> None:
        self._model = model
        self._stored = {name: tensor.to("meta") for name, tensor in stored.items()}
        live = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
        groups: dict[str, TensorGroup] = {}
        # These are the steps of `from_pretrained`, whose order is that in which experts are stacked.
        for name in sorted(stored, key=dot_natural_key):
            renamed, _ = rename_source_key(name, renamings, [])
            target, pattern = rename_source_key(renamed, [], converters, model.base_model_prefix, live)
            if target not in live and name in live:
                target, pattern = name, None
            if target in live:
                group = groups.setdefault(target, TensorGroup(live=[target], converter=converter_of.get(pattern)))
                group.stored.append(name)
                group.sources.append((renamed, pattern))
        self.groups = list(groups.values())
        for group in self.groups:
            group.live = list(self.to_live(group, self._stored))
        self._group_of = {name: group for group in self.groups for name in group.stored}

    def groups_of(self, stored_names: Iterable[str]) -> list[TensorGroup]:
        """Those that must be loaded again when these tensors have changed."""
        return list(dict.fromkeys(self._group_of[name] for name in stored_names if name in self._group_of))

    def to_live(self, group: TensorGroup, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The group's live tensors, in the type and on the device of the stored ones, whose memory they may share."""
        if group.converter is None:
            return {group.live[0]: stored[group.stored[0]]}
        converter = copy.deepcopy(group.converter)
        for name, (_, pattern) in zip(group.stored, group.sources, strict=True):
            converter.add_tensor(group.live[0], name, pattern, stored[name])
        return self._convert(converter, group.live[0])

    def to_stored(self, group: TensorGroup, live: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The group's tensors with the checkpoint's names, shapes and types. They need not be contiguous."""
        values = self._reverse(group, live) if group.converter else [live[group.live[0]]] * len(group.stored)
        return {name: value.to(self._stored[name].dtype) for name, value in zip(group.stored, values, strict=True)}

    def stored_views(self, group: TensorGroup, live: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """As `to_stored`, but in the live type, and sharing the live tensors' memory wherever strides can say it."""
        if group.converter is None:
            return dict.fromkeys(group.stored, live[group.live[0]])
        with _KeepingViews():
            return dict(zip(group.stored, self._reverse(group, live), strict=True))

    def stored_dtype(self, name: str) -> Any:
        return self._stored[name].dtype

    def check_reversible(self) -> None:
        """Raises BadInput unless `to_stored` works for every group."""
        for group in self.groups:
            try:
                found = self.to_stored(group, self.to_live(group, self._stored))
            except (LookupError, NotImplementedError, ValueError, RuntimeError):
                found = {}
            if [value.shape for value in found.values()] != [self._stored[name].shape for name in group.stored]:
                raise BadInput(
                    f"transformers cannot write {group.live[0]} back as the checkpoint has it, so only an adapter "
                    "can be trained on this model"
                )

    def _reverse(self, group: TensorGroup, live: Mapping[str, Tensor]) -> list[Tensor]:
        reverse = group.converter.reverse_transform()
        # The converter may know these names without the base model's prefix, or with one more.
        first, _ = group.converter.rename_source_key(group.sources[0][0])
        cut = len(group.live[0]) - len(first)
        for name in group.live:
            known_as = name[cut:] if cut >= 0 else first[:-cut] + name
            target, pattern = reverse.rename_source_key(known_as)
            reverse.add_tensor(target, known_as, pattern, live[name])
        converted = self._convert(reverse, reverse.rename_source_key(first)[0])
        return [converted[renamed] for renamed, _ in group.sources]

    def _convert(self, converter: Any, name: str) -> dict[str, Tensor]:
        converted = converter.convert(name, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}
