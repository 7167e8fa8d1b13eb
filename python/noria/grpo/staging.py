"""The script's model and tokenizer as they are in memory, written as the folder that a run starts from."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import peft
import safetensors.torch
import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper

from noria.grpo.policy import base_of, has_adapter
from noria.models.checkpoint_layout import open_checkpoint
from noria.store.hub import ADAPTER_WEIGHTS

# Text that no template has of its own.
_ANSWER = "noria7answer"


def stage(model: Any, tokenizer: Any, folder: Path, in_bf16: bool) -> Path:
    """Returns the model's folder, or the adapter's, within `folder`. Weights that are on disk already are linked.

    With `in_bf16`, the run may compute with weights that are rounded to the type that they have there.
    """
    base, place = base_of(model), folder / "model"
    config, origin = copy.deepcopy(base.config), _origin(base)
    # Checkpoints there come and go.
    stays = origin and not origin.resolve().is_relative_to(folder.parent.resolve())
    stored = open_checkpoint(origin) if origin and stays else {}
    with _without_adapter(base):
        if origin and _holds(stored, base.state_dict(), in_bf16 or has_adapter(model)):
            place.mkdir()
            for file in [*origin.glob("*.safetensors"), *origin.glob("*.safetensors.index.json"), *origin.glob("*.py")]:
                (place / file.name).symlink_to(file.resolve())
            config.dtype = max(stored.values(), key=lambda each: each.is_floating_point() * each.numel()).dtype
        else:
            base.save_pretrained(place)
            config.dtype = base.dtype
    config.architectures, config.use_cache = [type(base).__name__], True
    config.save_pretrained(place)
    ends = [*_as_list(base.generation_config.eos_token_id), *_as_list(tokenizer.eos_token_id)]
    transformers.GenerationConfig(eos_token_id=list(dict.fromkeys(ends)) or None).save_pretrained(place)
    tokenizer.save_pretrained(place)
    return _stage_adapter(model, place, folder / "adapter") if has_adapter(model) else place


def stop_at_end_of_turn(model: Any, tokenizer: Any) -> None:
    """A base model's generation config may lack the token with which its chat template closes an answer."""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER}]
    closing = tokenizer.apply_chat_template(chat, tokenize=False).partition(_ANSWER)[2].rstrip()
    last = tokenizer(closing, add_special_tokens=False).input_ids[-1:]
    settings = base_of(model).generation_config
    ends = _as_list(settings.eos_token_id)
    if last and last[0] in tokenizer.get_added_vocab().values() and last[0] not in ends:
        settings.eos_token_id = [*ends, *last]


@contextlib.contextmanager
def _without_adapter(base: Any) -> Iterator[None]:
    """PEFT's own `unload` cannot be undone."""
    with contextlib.ExitStack() as restore:
        for parent, name, child in [(each, *named) for each in base.modules() for named in each.named_children()]:
            if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
                restore.callback(setattr, parent, name, child)
                inner = child.get_base_layer() if isinstance(child, BaseTunerLayer) else child.original_module
                setattr(parent, name, inner)
        yield


def _as_list(ids: Any) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _origin(base: Any) -> Path | None:
    if base.name_or_path and Path(base.name_or_path).is_dir():
        return Path(base.name_or_path)
    # Any other name is no Hub id either.
    with contextlib.suppress(ValueError):
        commit = getattr(base.config, "_commit_hash", None)
        if isinstance(
            found := huggingface_hub.try_to_load_from_cache(base.name_or_path, "config.json", None, commit), str
        ):
            return Path(found).parent
    return None


def _holds(stored: dict[str, Any], tensors: dict[str, Any], in_any_type: bool) -> bool:
    """Whether the stored tensors are these, apart from those that are tied to another."""
    if not stored or stored.keys() - tensors.keys():
        return False
    places = {tensors[name].data_ptr() for name in stored}
    return all(each.data_ptr() in places for each in tensors.values()) and all(
        (in_any_type or values.dtype == tensors[name].dtype) and torch.equal(values, tensors[name].cpu())
        for name, values in stored.items()
    )


def _stage_adapter(model: Any, base: Path, folder: Path) -> Path:
    config = copy.deepcopy(model.active_peft_config)
    # A start such as PiSSA's has changed the base, which is written as it is now.
    config.base_model_name_or_path, config.init_lora_weights, config.lora_dropout = str(base.resolve()), True, 0.0
    config.save_pretrained(str(folder))
    tensors = peft.get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    copies = {name: values.to("cpu", torch.float32, copy=True).contiguous() for name, values in tensors.items()}
    safetensors.torch.save_file(copies, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    return folder
