"""Folding an adapter into its base model."""

import shutil
import tempfile
from pathlib import Path


def merge_adapter(base: Path, adapter: Path, dtype: str) -> None:
    """Replaces the adapter's files by the merged model's, once that is whole."""
    import peft
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    # In fp32, so that the sum is rounded once.
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    # An adapter on a tied output head must not change the embedding too.
    head = model.get_output_embeddings()
    adapted = peft.PeftModel.from_pretrained(model, adapter)
    if model.config.tie_word_embeddings and model.get_output_embeddings() is not head:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    with tempfile.TemporaryDirectory(prefix=".noria-merge-", dir=adapter) as partial:
        adapted.merge_and_unload().to(getattr(torch, dtype)).save_pretrained(partial)
        transformers.AutoTokenizer.from_pretrained(base).save_pretrained(partial)
        for file in Path(partial).iterdir():
            # safetensors lets only the owner read its files.
            shutil.copymode(adapter / "adapter_config.json", file)
            file.replace(adapter / file.name)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (adapter / name).unlink()
