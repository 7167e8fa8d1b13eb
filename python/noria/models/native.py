"""Which models the C++ engine can run."""

from collections.abc import Iterable

from noria._core import BadInput
from noria.store.hub import ModelFiles

_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head", "all-linear")


def why_not_native(files: ModelFiles, load_in_4bit: bool) -> str | None:
    """None if it can run this base, and the adapter on it. The base's weights are not needed yet."""
    if load_in_4bit:
        return "load_in_4bit needs bitsandbytes"

    from noria import engine

    try:
        engine.read_model_config(files.folder)
        if files.adapter:
            engine.check_plain_lora(files.adapter)
    except BadInput as error:
        return str(error).removeprefix(f"{files.folder / 'config.json'}: ")
    return None


def foreign_target(target_modules: Iterable[str]) -> str | None:
    """Why it cannot adapt one of these, or None."""
    foreign = [name for name in target_modules if name.rpartition(".")[2] not in _TARGETS]
    return f"{foreign[0]} is not one of its linear layers" if foreign else None
