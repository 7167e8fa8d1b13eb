"""Counts what ATen is asked to do."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_NO_KERNEL = {"empty", "empty_like", "empty_strided", "_unsafe_view"}
_OVERWRITING = {"copy_", "zero_", "fill_"}
# These touch a few elements of their first argument.
_SPARSE = {"take", "index_select", "index_add_", "index_copy_"}


class Operations(TorchDispatchMode):
    """`counts` has every call. `launches` and `bytes` have those that read or write memory, each tensor once."""

    def __init__(self):
        super().__init__()
        self.counts, self.launches, self.bytes = Counter(), Counter(), Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        self.counts[name] += 1
        result = operation(*args, **kwargs)
        if not operation.is_view and name not in _NO_KERNEL:
            read = args[1:] if name in _OVERWRITING | _SPARSE else args
            written = args[-1] if name in _SPARSE and name.endswith("_") else result
            self.launches[name] += 1
            self.bytes[name] += sum(x.nbytes for x in tree_leaves([read, written]) if isinstance(x, torch.Tensor))
        return result
