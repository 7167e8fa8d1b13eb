"""Finding a model's files."""

from pathlib import Path

from noria._core import BadInput

_FILES = ["*.json", "model*.safetensors", "*.jinja", "*.txt", "tokenizer.model"]


def model_folder(model: str) -> Path:
    """The folder itself, or the Hub's files for this id, downloaded if they are not in the cache."""
    if Path(model).is_dir():
        return Path(model)
    if model.startswith(("/", ".")):
        raise BadInput(f"the model folder {model} does not exist")

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=_FILES, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(f"the model {model!r} is not a folder here, and the Hub did not supply it: {cause}") from None
