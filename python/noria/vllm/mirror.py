"""A run's weights as the checkpoint names them, in a file that the follower patches and vLLM's workers read.

vLLM's own tensors are fused, sharded and perhaps repacked, so a delta can be neither decoded nor verified against them.
"""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from noria import _core
from noria.sync import tensors


def path_for_workers(file: IO[bytes]) -> str:
    """The file has no name, so that no crash can leave a model behind on the disk."""
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


class Mirror:
    def __init__(self, bucket: _core.Bucket, version: int, base: Path) -> None:
        import numpy as np

        with tempfile.TemporaryDirectory(prefix="noria-") as scratch:
            _core.pull(bucket, version, Path(scratch, "pulled"), lambda _: base)
            self._file = Path(scratch, "pulled/model.safetensors").open("r+b")  # noqa: SIM115
        self.path = path_for_workers(self._file)
        content = np.asarray(np.memmap(self._file, mode="r+"))
        self.tensors: list[tensors.RawTensor] = [
            (name, dtype, shape, content[offset : offset + size])
            for name, dtype, shape, offset, size in _core.tensor_layout(Path(self.path))
        ]

    def write_changes(self, positions: Mapping[str, Any], file: IO[bytes]) -> None:
        """As `Receiver.prepare_from_mirror` reads them."""
        import torch

        changes: dict[str, Any] = dict.fromkeys(positions)
        for name, dtype, _, content in self.tensors:
            if positions.get(name) is not None:
                places = torch.from_numpy(positions[name])
                changes[name] = places, torch.from_numpy(content).view(tensors.torch_dtype(dtype))[places]
        torch.save(changes, file)
        file.flush()
