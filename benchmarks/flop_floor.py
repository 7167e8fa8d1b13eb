"""The arithmetic that a step cannot avoid, and how fast PyTorch's best plain matrix product does arithmetic here."""

import json
import statistics
import time
from pathlib import Path

from workloads import GROUP_SIZE, Workload


def needed_flops(model: Path, workload: Workload) -> float:
    """Each distinct token meets each weight three times: generated, forward and backward.

    Attention and the adapter are left out, so this is less than any trainer must do.
    """
    c = json.loads((model / "config.json").read_text())
    hidden = c["hidden_size"]
    keys = hidden * c["num_key_value_heads"] // c["num_attention_heads"]
    layers = c["num_hidden_layers"] * hidden * (2 * hidden + 2 * keys + 3 * c["intermediate_size"])
    # A completion's last token is never an input.
    continued = sum(workload.lengths) - GROUP_SIZE
    multiplies = (workload.prompt_tokens + continued) * layers + (1 + continued) * hidden * c["vocab_size"]
    return float(3 * 2 * workload.groups * multiplies)


def plain_product_rates(dtype: str, layers: int) -> dict[str, float]:
    """Median FLOP/s against that many weights of 3072 x 576, for each library and number of rows."""
    import torch

    weights = [torch.randn(3072, 576, dtype=getattr(torch, dtype)) for _ in range(layers)]
    products = {}
    for rows in (256, 1024):
        x = torch.randn(rows, 576, dtype=weights[0].dtype)
        packed = [torch.ops.mkldnn._reorder_linear_weight(weight, rows) for weight in weights]
        products[f"linear, {rows} rows"] = torch.nn.functional.linear, x, weights, ()
        products[f"oneDNN, {rows} rows"] = torch.ops.mkldnn._linear_pointwise, x, packed, (None, "none", [], "")
    rates: dict[str, list[float]] = {name: [] for name in products}
    for _ in range(6):
        for name, (product, x, matrices, more) in products.items():
            start = time.perf_counter()
            for matrix in matrices:
                product(x, matrix, *more)
            rates[name].append(2 * len(x) * sum(map(torch.numel, weights)) / (time.perf_counter() - start))
    return {name: statistics.median(found[1:]) for name, found in rates.items()}
