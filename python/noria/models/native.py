"""Which models the C++ engine can run."""

from noria._core import BadInput
from noria.store.hub import ModelFiles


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
