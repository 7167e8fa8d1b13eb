"""A model whose loaders fuse, shard, transpose and pack a checkpoint, as an inference engine's do."""

import torch

EXPERTS, ROWS, WIDTH = 4, 12, 8
SHAPES = {
    "embedding": (11, WIDTH),
    "norm": (WIDTH,),
    "scale": (),
    "query": (ROWS, WIDTH),
    "key": (4, WIDTH),
    "output": (WIDTH, ROWS),
    "transposed": (WIDTH, ROWS),
    "stacked": (EXPERTS, 2 * ROWS, WIDTH),
    **{f"expert.{index}": (ROWS, WIDTH) for index in range(EXPERTS)},
}


def checkpoint(dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in SHAPES.items()}


def nudge(weights, step):
    """A fifth of each tensor, and both its ends."""
    generator = torch.Generator().manual_seed(step)
    for weight in weights.values():
        chosen = torch.rand(weight.numel(), generator=generator) < 0.2
        chosen[[0, -1]] = True
        weight.view(-1)[chosen] += 1


def packed(expert):
    return expert.view(-1, 3, WIDTH).transpose(1, 2).reshape(expert.shape)


class Engine(torch.nn.Module):
    """One of two workers."""

    def __init__(self, rank, weights, packs=False):
        super().__init__()
        self.rank = rank
        shapes = {"embedding": (8, WIDTH), "norm": (WIDTH,), "scale": (1,), "fused": (ROWS // 2 + 4, WIDTH)}
        shapes |= {"output": (WIDTH, ROWS // 2), "transposed": (ROWS // 2, WIDTH)}
        shapes |= {"sliced_experts": (EXPERTS, ROWS, WIDTH), "whole_experts": (EXPERTS // 2, ROWS, WIDTH)}
        for name, shape in shapes.items():
            self.register_parameter(name, torch.nn.Parameter(torch.ones(shape, dtype=torch.bfloat16), False))
        self.load_weights(weights.items())
        for expert in [*self.sliced_experts, *self.whole_experts] if packs else []:
            expert.copy_(packed(expert))

    def load_weights(self, weights):
        for name, weight in weights:
            match name.split("."):
                case ["embedding"]:
                    own = weight[8 * self.rank : 8 * self.rank + 8]
                    self.embedding[: len(own)] = own
                    self.embedding[len(own) :].fill_(0)
                case ["query"]:
                    self.fused[:-4].copy_(weight.chunk(2)[self.rank])
                case ["key"]:
                    self.fused.data.narrow(0, ROWS // 2, 4).copy_(weight)
                case ["output"]:
                    self.output.copy_(weight.chunk(2, 1)[self.rank])
                case ["transposed"]:
                    self.transposed.copy_(weight.T.chunk(2)[self.rank])
                case ["stacked"]:
                    for expert, both in zip(self.sliced_experts, weight, strict=True):
                        for place, half in zip(expert.chunk(2), both.chunk(2), strict=True):
                            place.copy_(half.chunk(2)[self.rank])
                case ["expert", index]:
                    if int(index) // 2 == self.rank:
                        self.whole_experts[int(index) % 2].copy_(weight)
                case _:
                    self.get_parameter(name).copy_(weight.view(self.get_parameter(name).shape))
