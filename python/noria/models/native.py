"""Which models the C++ engine can run."""

from collections.abc import Iterable

from noria._core import BadInput
from noria.machine.devices import choose_device
from noria.store.hub import ModelFiles


def why_not_native(files: ModelFiles, load_in_4bit: bool, targets: Iterable[str] = ()) -> str | None:
    """None if it can run this base, the adapter on it, and new ones on `targets`. The base's weights are not needed."""
    if load_in_4bit:
        return "load_in_4bit needs bitsandbytes"

    from noria import engine

    try:
        config = engine.read_model_config(files.folder)
        if files.adapter:
            engine.check_plain_lora(files.adapter, config)
    except BadInput as error:
        return str(error).removeprefix(f"{files.folder / 'config.json'}: ")
    layers = [f".{name}" for name in config.linear_layers]
    for target in targets:
        if target != "all-linear" and not any(name.endswith(f".{target}") for name in layers):
            return f"{target} is not one of its linear layers"
    return None


def why_slow_on(device: str, files: ModelFiles) -> str | None:
    """For a model that it can run. None if the model's blocks have kernels of their own on that kind of device."""
    from noria import engine

    if choose_device(device) == "cpu" or engine.read_model_config(files.folder).has_cuda_path:
        return None
    return f"some of this model's blocks have no fast kernels for {device}"
