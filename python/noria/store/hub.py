"""Finding a model's files."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from noria._core import BadInput, NotFound
from noria.store.conversion import as_safetensors

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# The metadata of those weights if they were trained on a 4-bit base. It has one key, since safetensors writes two in
# any order, and a version must always have the same bytes.
TRAINED_IN_4BIT = {"noria_base": "nf4"}
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]


class NoWeights(BadInput, NotFound):
    """Bad input to a command, and to a program a thing that is missing."""


@dataclass(frozen=True)
class ModelFiles:
    # The base model's Hub id or folder, as adapters and manifests name it.
    name: str
    # Its config.json and safetensors.
    folder: Path
    # A PEFT folder on that base.
    adapter: Path | None = None

    @property
    def tokenizer(self) -> Path:
        """An adapter may bring its own, with the chat template that it was trained on."""
        return self.adapter if self.adapter and (self.adapter / "tokenizer_config.json").exists() else self.folder


def open_model(
    model: str, trust_remote_code: bool = False, check: Callable[[Path], object] | None = None
) -> ModelFiles:
    """A model's or an adapter's folder or Hub id. The Hub's files are downloaded if they are not in the cache.

    `check` gets the base model's folder before its weights are downloaded, and may refuse it.
    """
    folder = _fetch(model, [*_SMALL_FILES, *(["*.py"] if trust_remote_code else [])])
    if not (folder / ADAPTER_CONFIG).exists():
        if check:
            check(folder)
        return ModelFiles(model, _with_weights(model, "model", "pytorch_model"))
    if any(folder.glob("model*.safetensors*")) or any(folder.glob("pytorch_model*.bin*")):
        raise BadInput(
            f"{model} holds both a model and an adapter, so it is not clear which is meant; "
            "move the adapter_* files to a folder of their own, and name one of the two"
        )
    try:
        return ModelFiles(
            name := _base_of(folder),
            model_folder(name, trust_remote_code, check),
            _with_weights(model, "adapter_model", "adapter_model"),
        )
    except BadInput as error:
        raise BadInput(f"cannot open the adapter {model}: {error}") from None


def model_folder(model: str, trust_remote_code: bool = False, check: Callable[[Path], object] | None = None) -> Path:
    """As `open_model`, where only a whole model will do."""
    if is_adapter(model):
        raise BadInput(f"{model} holds an adapter, where a whole model is needed")
    return open_model(model, trust_remote_code, check).folder


def was_trained_in_4bit(adapter: Path | None) -> bool:
    """Such an adapter has learnt to make up for its base's rounding, and answers otherwise on the original."""
    if not adapter:
        return False
    try:
        with (adapter / ADAPTER_WEIGHTS).open("rb") as weights:
            header = json.loads(weights.read(min(int.from_bytes(weights.read(8), "little"), 1 << 27)))
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot read {adapter / ADAPTER_WEIGHTS}: {error}") from None
    return isinstance(header, dict) and header.get("__metadata__") == TRAINED_IN_4BIT


def is_adapter(model: str) -> bool:
    # The Hub's client warns if no file matches.
    return (_fetch(model, [ADAPTER_CONFIG, "config.json"]) / ADAPTER_CONFIG).exists()


def base_resolver(override: str | None, trust_remote_code: bool = False) -> Callable[[str], Path]:
    def resolve(recorded: str) -> Path:
        try:
            return model_folder(override or recorded, trust_remote_code)
        except BadInput as error:
            raise BadInput(f"the run's base model is needed (--base says where it is): {error}") from None

    return resolve


def _base_of(adapter: Path) -> str:
    try:
        name = json.loads((adapter / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    except (ValueError, LookupError, TypeError):
        name = None
    if not name or not isinstance(name, str):
        raise BadInput(f"its {ADAPTER_CONFIG} names no base_model_name_or_path")
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _with_weights(model: str, stem: str, pickled_stem: str) -> Path:
    if any((folder := _fetch(model, [f"{stem}*.safetensors"])).glob("*.safetensors")):
        return folder
    if pickled := sorted(_fetch(model, [f"{pickled_stem}*.bin"]).glob(f"{pickled_stem}*.bin")):
        return as_safetensors(pickled, stem)
    raise NoWeights(f"{model} has no .safetensors file and no {pickled_stem}.bin")


def _fetch(model: str, patterns: list[str]) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if model.startswith(("/", ".")):
        raise BadInput(f"the model folder {model} does not exist")

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(f"the model {model!r} is not a folder here, and the Hub did not supply it: {cause}") from None
