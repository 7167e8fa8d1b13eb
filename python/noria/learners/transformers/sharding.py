"""A model's weights spread over ranks by FSDP2, which gives each a run of every tensor's rows."""

from collections import Counter

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from noria.learners.transformers.network import Network
from noria.models.structure import layers


def shard(network: Network, group: dist.ProcessGroup, whole: set[nn.Parameter]) -> None:
    """Every rank keeps all of `whole`. What was on the meta device gets memory, and no values.

    A sharded parameter is a new object, whose gradient is the sum over the ranks. The others' gradients stay apart.
    """
    device, blocks = network.device, layers(network.model)
    for weight in whole:
        moved = torch.empty_like(weight, device=device) if weight.is_meta else weight.detach().to(device)
        torch.utils.swap_tensors(weight, nn.Parameter(moved, weight.requires_grad))
    empty = any(weight.is_meta for weight in network.parameters())
    mesh, precision = DeviceMesh.from_group(group, device.type), MixedPrecisionPolicy(reduce_dtype=torch.float32)
    users = Counter(weight for block in blocks for weight in block.parameters())
    # What several layers use belongs to the root.
    outside = whole | {weight for weight, count in users.items() if count > 1}
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=precision, ignored_params=outside)
    fully_shard(network, mesh=mesh, mp_policy=precision, ignored_params=whole)
    for unit in (*blocks, network):
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    # One rank's tokens may reach an expert that another's do not.
    network.set_reduce_scatter_unused_params(True)
    if empty:
        buffers = dict(network.named_buffers(remove_duplicate=False))
        network.to_empty(device=device)
        for name, values in buffers.items():
            network.get_buffer(name).copy_(values)


def is_sharded(weight: Tensor) -> bool:
    return isinstance(weight, DTensor)


def local(weight: Tensor) -> Tensor:
    """This rank's memory of it."""
    return weight.detach().to_local() if is_sharded(weight) else weight.detach()


def own_part(weight: Tensor, values: Tensor) -> Tensor:
    """Of values for the whole of `weight`, those that go with `local(weight)`."""
    if not is_sharded(weight):
        return values
    rows = rows_of(len(weight), weight.device_mesh.get_local_rank(), weight.device_mesh.size())
    return values[rows.start : rows.stop]


def rows_of(count: int, rank: int, ranks: int) -> range:
    """Which of so many rows a rank holds. The last ranks may hold none."""
    each = -(-count // ranks)
    return range(min(rank * each, count), min((rank + 1) * each, count))


def gathered(weight: Tensor, part: Tensor) -> Tensor:
    """The reverse of `own_part`, on rank 0. The other ranks must call it too, and get their part back."""
    if not is_sharded(weight):
        return part
    group = weight.device_mesh.get_group()
    padded = part.new_zeros((_rows(weight), *part.shape[1:]))
    padded[: len(part)] = part
    if group.rank() > 0:
        dist.gather(padded, group=group, group_dst=0)
        return part
    parts = padded.new_empty((group.size(), *padded.shape))
    dist.gather(padded, list(parts), group=group, group_dst=0)
    return parts.flatten(0, 1)[: len(weight)]


def _rows(weight: Tensor) -> int:
    return len(rows_of(len(weight), 0, weight.device_mesh.size()))
