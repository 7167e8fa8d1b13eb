"""Finding a model's files."""

from collections.abc import Callable
from pathlib import Path

from noria._core import BadInput

_FILES = ["*.json", "model*.safetensors", "*.jinja", "*.txt", "tokenizer.model"]


def model_folder(model: str, check_config: Callable[[Path], object] | None = None) -> Path:
    """The folder itself, or the Hub's files for this id, downloaded if they are not in the cache.

    `check_config` gets a folder with the model's config.json before the weights are downloaded, and may refuse it.
    """
    if Path(model).is_dir():
        return Path(model)
    if model.startswith(("/", ".")):
        raise BadInput(f"the model folder {model} does not exist")

    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        if check_config:
            check_config(Path(hf_hub_download(model, "config.json")).parent)
        return Path(snapshot_download(model, allow_patterns=_FILES, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(f"the model {model!r} is not a folder here, and the Hub did not supply it: {cause}") from None


def base_resolver(override: str | None) -> Callable[[str], Path]:
    def resolve(recorded: str) -> Path:
        try:
            return model_folder(override or recorded)
        except BadInput as error:
            raise BadInput(f"the run's base model is needed (--base says where it is): {error}") from None

    return resolve
