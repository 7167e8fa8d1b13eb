"""What a run can train, given the model or the adapter that it starts from."""

import importlib.util
import json
from typing import Any

from noria._core import BadInput
from noria.config.settings import Config
from noria.models.description import ModelDescription
from noria.store.hub import ADAPTER_CONFIG, ModelFiles, was_trained_in_4bit

_PEFT_NAMES = {"lora_r": "r", "lora_alpha": "lora_alpha", "use_rslora": "use_rslora"}


def adapter_settings(config: Config, files: ModelFiles, model: ModelDescription) -> dict[str, Any]:
    """The config's values that a starting adapter decides. Raises BadInput for settings that contradict the model."""
    in_4bit = config.load_in_4bit if "load_in_4bit" in config.model_fields_set else was_trained_in_4bit(files.adapter)
    if in_4bit and not importlib.util.find_spec("bitsandbytes"):
        raise BadInput("load_in_4bit needs bitsandbytes, which is not installed; pip install 'noria[4bit]'")
    if not config.use_peft and (config.load_in_4bit or model.quantization):
        raise BadInput("quantized weights cannot be trained, only an adapter on them; leave use_peft at true")
    if not files.adapter:
        return {}
    if not config.use_peft:
        raise BadInput(
            f"{config.model} is an adapter, and use_peft = false trains a whole model; "
            "merge it first, with noria pull --merge or PEFT's merge_and_unload"
        )
    stored = json.loads((files.adapter / ADAPTER_CONFIG).read_bytes())
    if stored.get("peft_type") != "LORA":
        raise BadInput(f"{config.model} is a {stored.get('peft_type')} adapter, and only LoRA adapters can be trained")
    values = {key: stored[name] for key, name in _PEFT_NAMES.items() if name in stored}
    for key, value in values.items():
        if key in config.model_fields_set and getattr(config, key) != value:
            raise BadInput(f"{key} is {getattr(config, key)}, but the adapter {config.model} has {value}; leave it out")
    return values | {"load_in_4bit": in_4bit}
