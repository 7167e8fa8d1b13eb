"""The methods that benchmarks/delta.py compares with. TRL's are written here from its two proposals for delta sync."""

import ctypes
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import zstandard
from safetensors.torch import load_file, save

Model = dict[str, torch.Tensor]
# For each tensor that has changed: the positions and the new values.
Changes = dict[str, tuple[torch.Tensor, torch.Tensor]]

_TRL_METADATA = {"format": "sparse_weight_patch", "version": "1", "sparse": "True"}
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def copy_model(source: Model, target: Model) -> None:
    for name, tensor in source.items():
        target[name].copy_(tensor)


def bare_compare(model: Model, equal_copy: Model) -> None:
    """The C library's memcmp, which reads two copies of the model once and writes nothing."""
    threads = torch.get_num_threads()

    def compare_share(thread: int) -> None:
        for name, tensor in model.items():
            begin, end = (tensor.nbytes * i // threads for i in (thread, thread + 1))
            assert _memcmp(tensor.data_ptr() + begin, equal_copy[name].data_ptr() + begin, end - begin) == 0

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(compare_share, range(threads)))


def torch_encode(before: Model, after: Model, as_integers: bool) -> Changes:
    changes = {}
    for name, tensor in after.items():
        old, new = before[name].view(-1), tensor.view(-1)
        positions = (old.view(torch.int16) != new.view(torch.int16) if as_integers else old != new).nonzero()[:, 0]
        if len(positions) > 0:
            changes[name] = positions.int(), new.index_select(0, positions)
    return changes


def trl_file(changes: Changes) -> bytes:
    parts = {}
    for name, (positions, values) in changes.items():
        parts[f"{name}.indices"], parts[f"{name}.values"] = positions, values
    return save(parts, _TRL_METADATA | {"changed_params": json.dumps(list(changes))})


def trl_gap_file(changes: Changes) -> bytes:
    parts = {}
    for name, (positions, values) in changes.items():
        gaps = positions.diff(prepend=torch.tensor([-1])) - 1
        parts[f"{name}.idx"], parts[f"{name}.val"] = (
            gaps.to(torch.uint32 if gaps.max() > 65535 else torch.uint16),
            values,
        )
    return save(parts, _TRL_METADATA | {"encoding": "gap_delta"})


def trl_pause(file: Path, snapshot: Model, live: Model) -> None:
    """What TRL does while the server is paused, without the download: the file is already in the page cache."""
    parts = load_file(file)
    for name in (key.removesuffix(".values") for key in parts if key.endswith(".values")):
        snapshot[name].view(-1).index_put_((parts[f"{name}.indices"],), parts[f"{name}.values"])
        live[name].copy_(snapshot[name])


def xor_zstd_sizes(before: Model, after: Model) -> dict[str, int]:
    """Level 1 on the XOR as it lies, and level 15 with its low and high bytes apart."""

    def compress(name: str) -> tuple[int, int]:
        xor = (before[name].view(torch.int16) ^ after[name].view(torch.int16)).numpy().reshape(-1).view(np.uint8)
        planes = (zstandard.compress(xor[start::2].tobytes(), 15) for start in (0, 1))
        return len(zstandard.compress(xor.tobytes(), 1)), sum(map(len, planes))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        fast, small = zip(*pool.map(compress, before), strict=True)
    return {"xor_zstd_1": sum(fast), "xor_planes_zstd_15": sum(small)}
