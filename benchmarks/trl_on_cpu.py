"""What TRL's AsyncGRPOTrainer lacks on a CPU: padded, batched SDPA stands in for its GPU attention kernel."""

import functools
import types
from collections import defaultdict
from typing import Any

import torch
from trl.trainer import async_grpo_trainer


@functools.cache
def _padding(query_ends: tuple[int, ...], key_ends: tuple[int, ...]) -> tuple[list[tuple[torch.Tensor, ...]], Any]:
    """Segments of like length are padded together, so that a prompt does not widen its completions."""
    buckets = defaultdict(list)
    for i in range(len(query_ends) - 1):
        buckets[(query_ends[i + 1] - query_ends[i]).bit_length()].append(i)
    batches, order, done = [], torch.empty(query_ends[-1], dtype=torch.long), 0
    for members in map(torch.tensor, buckets.values()):
        (q_first, q_end), (k_first, k_end) = (
            (torch.tensor(ends)[members, None], torch.tensor(ends)[members + 1, None])
            for ends in (query_ends, key_ends)
        )
        queries, keys = (
            first + torch.arange((end - first).max()) for first, end in ((q_first, q_end), (k_first, k_end))
        )
        real = queries < q_end
        order[queries[real]] = done + real.flatten().nonzero()[:, 0]
        done += real.numel()
        queries = queries.minimum(q_end - 1)
        visible = keys[:, None, None, :] <= (queries - q_end + k_end)[:, None, :, None]
        batches.append((queries, keys.minimum(k_end - 1), torch.where(visible, 0.0, -torch.inf)))
    return batches, order


def padded_attention(query: Any, key: Any, value: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, **options: Any) -> Any:
    batches, order = _padding(tuple(cu_seqlens_q.tolist()), tuple(cu_seqlens_k.tolist()))
    outputs = []
    for queries, keys, mask in batches:
        q, k, v = (
            x.index_select(0, index.flatten()).unflatten(0, index.shape).transpose(1, 2)
            for x, index in ((query, queries), (key, keys), (value, keys))
        )
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs.append(
            attend(q, k, v, mask, scale=options["softmax_scale"], enable_gqa=True).transpose(1, 2).flatten(0, 1)
        )
    return torch.cat(outputs).index_select(0, order)


def stand_in_for_the_gpu() -> None:
    async_grpo_trainer._flash_attn = lambda: types.SimpleNamespace(flash_attn_varlen_func=padded_attention)
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
