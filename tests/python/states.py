"""A checkpoint's state, read as docs/resume.md specifies it and by none of Noria's code."""

import torch
from safetensors.torch import load_file


def joined_state(bucket):
    """Of the newest finished checkpoint in this folder."""
    folder = max(bucket.glob("checkpoints/*.json")).with_suffix("")
    first, *others = map(load_file, sorted(folder.glob("state*.safetensors")))
    return {name: torch.cat([x, *(part[name] for part in others)]) if x.dim() else x for name, x in first.items()}
