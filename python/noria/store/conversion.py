"""Pickled weights as safetensors, which is what the engine and weight sync read."""

import hashlib
import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path

from noria._core import BadInput


def as_safetensors(pickled: list[Path], stem: str) -> Path:
    """A folder in the user's cache with these shards converted, and with the small files that lie beside them."""
    others = [file for file in pickled[0].parent.iterdir() if file.is_file() and not _holds_weights(file)]
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(pickled + others)]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "noria/converted"
    target = cache / hashlib.sha256(json.dumps(stamps).encode()).hexdigest()[:32]
    if target.exists():
        return target
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        (partial := Path(scratch) / "model").mkdir()
        for file in others:
            shutil.copyfile(file, partial / file.name)
        _convert(pickled, stem, partial)
        try:
            partial.rename(target)
        except OSError:
            # Another rank or replica has been quicker.
            if not target.exists():
                raise
    return target


def _holds_weights(file: Path) -> bool:
    return bool({".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx", ".gguf"} & set(file.suffixes))


def _convert(pickled: list[Path], stem: str, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    places: dict[str, str] = {}
    for number, file in enumerate(pickled, 1):
        try:
            tensors = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError):
            raise BadInput(f"{file} is damaged, or holds more than tensors") from None
        # A tied head shares the embedding's memory, and safetensors checkpoints leave it out.
        head = tensors.get("lm_head.weight")
        if head is not None and sum(tensor.data_ptr() == head.data_ptr() for tensor in tensors.values()) > 1:
            del tensors["lm_head.weight"]
        name = f"{stem}-{number:05}-of-{len(pickled):05}.safetensors" if len(pickled) > 1 else f"{stem}.safetensors"
        save_file({key: x.contiguous().clone() for key, x in tensors.items()}, folder / name, {"format": "pt"})
        places |= dict.fromkeys(tensors, name)
    if len(pickled) > 1:
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
