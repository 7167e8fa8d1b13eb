"""Block FP8 whose deltas stay sparse. docs/fp8.md has the rules.

A scale that moves changes every code in its block, so it is held at the least power of two that fits the block, or at
twice that. Values are always rounded as for the larger of the two, and the smaller one only doubles their codes. What
a code times its scale comes to thus depends on today's weights alone, and not on when the publisher started.
"""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from noria._core import BadInput
from noria.sync.fp8_model import BLOCK, is_converted, modules_left, scale_name, write_base
from noria.sync.shards import Shard

if TYPE_CHECKING:
    import torch

    from noria.sync.peers import Peers

_LARGEST_CODE = 448.0
# Gives a block of zeros a scale whose products with other scales are still normal numbers.
_LEAST_MAXIMUM = 2.0**-40


class Fp8Quantizer:
    """Turns each version of a model's tensors into those of an FP8 checkpoint."""

    def __init__(self) -> None:
        self._modules_left: list[str] = []
        # Of the blocks that this rank's boxes touch.
        self._scales: dict[str, torch.Tensor] = {}
        # The whole grid's shape, for each tensor of any rank in which a block lies with several ranks.
        self._straddled: dict[str, tuple[int, ...]] = {}
        self._own_straddled: set[str] = set()

    def convert(
        self, shards: Iterable[tuple[str, Shard]], peers: Callable[[], Peers], *, is_first: bool
    ) -> Iterator[tuple[str, Shard]]:
        """One version, lazily. Every rank must run it to its end; `peers` is called once `shards` is used up."""
        shapes, waiting = {}, {}
        for name, shard in shards:
            shapes[name] = tuple(shard.shape)
            if shard.local.is_floating_point() and shard.local.element_size() == 1:
                raise BadInput(f"tensor {name} is {shard.local.dtype} already; publish it without quantization")
            if not is_converted(name, shard.shape):
                yield name, shard
            elif not shard.local.is_floating_point():
                raise BadInput(f"tensor {name} is {shard.local.dtype}, and FP8 needs floating-point weights")
            elif any(_margins(shard)):
                # The caller may fill the same buffer again.
                waiting[name] = Shard(shard.local.clone(), shard.shape, shard.offset)
            else:
                yield from self._encode(name, shard, _maxima(shard))
        if is_first:
            self._meet(shapes, set(waiting), peers())
        for name in waiting.keys() - self._own_straddled:
            raise BadInput(f"tensor {name} was absent or cut differently when first published")
        if self._straddled:
            for name, maxima in self._shared_maxima(waiting, peers()).items():
                yield from self._encode(name, waiting.pop(name), maxima)

    @contextlib.contextmanager
    def base_like(self, base_folder: str | os.PathLike[str]) -> Iterator[str]:
        """After the first version: a stand-in for the folder, with a config that fits."""
        with tempfile.TemporaryDirectory(prefix="noria-") as folder:
            write_base(Path(base_folder), self._modules_left, Path(folder))
            yield folder

    def _meet(self, shapes: dict[str, tuple[int, ...]], straddled: set[str], peers: Peers) -> None:
        ranks = peers.gather(lambda: (shapes, straddled))
        shapes = {name: shape for theirs, _ in ranks for name, shape in theirs.items()}
        self._modules_left = modules_left(shapes)
        self._own_straddled = straddled
        self._straddled = {name: _grid(shapes[name]) for name in sorted(set().union(*(names for _, names in ranks)))}

    def _shared_maxima(self, waiting: dict[str, Shard], peers: Peers) -> dict[str, torch.Tensor]:
        """One reduction for all tensors. Two marks follow each grid: that a rank gave it, and that one left it out."""
        import torch

        sizes = [math.prod(grid) + 2 for grid in self._straddled.values()]
        message = torch.zeros(sum(sizes), dtype=torch.float32, device=peers.device)
        parts = dict(zip(self._straddled, message.split(sizes), strict=True))
        maxima = {}
        for name, shard in waiting.items():
            maxima[name] = parts[name][:-2].view(self._straddled[name])[_touched(shard)]
            maxima[name].copy_(_maxima(shard))
        for name in self._own_straddled:
            parts[name][-2 if name in waiting else -1] = 1
        peers.take_maximum(message)
        for name, part in zip(parts, message.cpu().split(sizes), strict=True):
            if part[-2:].all():
                raise BadInput(f"ranks share FP8 blocks of tensor {name}, so all of them must give it, or none")
            _check_finite(name, part)
        return {name: grid.to(waiting[name].local.device) for name, grid in maxima.items()}

    def _encode(self, name: str, shard: Shard, maxima: torch.Tensor) -> Iterator[tuple[str, Shard]]:
        import torch

        _check_finite(name, maxima)
        least = _least_scales(maxima)
        held = self._scales.get(name, least).to(least.device)
        scales = torch.where(held == 2 * least, held, least) if held.shape == least.shape else least
        self._scales[name] = scales

        blocks = _blocks(shard)
        # A power of two scales bf16 exactly, but could take fp16 out of its range.
        dtype = torch.bfloat16 if blocks.dtype == torch.bfloat16 else torch.float32
        codes = (blocks * _spread(0.5 / least).to(dtype)).to(torch.float8_e4m3fn).view(torch.uint8)
        # Twice a subnormal code is its sum with itself, and twice any other is 8 codes further on.
        codes += torch.minimum(codes & 0x7F, _spread(8 * (scales == least)).to(torch.uint8))
        left, _, top, _ = _margins(shard)
        codes = codes.flatten(-4, -3).flatten(-2).view(torch.float8_e4m3fn)
        codes = codes.narrow(-2, top, shard.local.shape[-2]).narrow(-1, left, shard.local.shape[-1])
        yield name, Shard(codes, shard.shape, shard.offset)

        # A block's scale goes with its first element.
        own = scales[..., int(top > 0) :, int(left > 0) :]
        if own.numel() > 0:
            yield scale_name(name), Shard(own, _grid(shard.shape), _grid(shard.offset))


def _grid(place: Iterable[int]) -> tuple[int, ...]:
    """A shape or an offset, counted in blocks and rounded up."""
    *stack, rows, columns = place
    return *stack, -(-rows // BLOCK), -(-columns // BLOCK)


def _margins(shard: Shard) -> tuple[int, int, int, int]:
    """What the box lacks of whole blocks: on the left, the right, the top and the bottom."""
    (*_, top, left), (*_, rows, columns) = shard.offset, shard.local.shape
    return left % BLOCK, -(left + columns) % BLOCK, top % BLOCK, -(top + rows) % BLOCK


def _touched(shard: Shard) -> tuple[slice, ...]:
    *stack, top, left = shard.offset
    ends = _grid(start + size for start, size in zip(shard.offset, shard.local.shape, strict=True))
    return tuple(map(slice, (*stack, top // BLOCK, left // BLOCK), ends))


def _blocks(shard: Shard) -> torch.Tensor:
    """The box, filled up with zeros, as [..., block row, row, block column, column]."""
    import torch

    margins = _margins(shard)
    whole = torch.nn.functional.pad(shard.local, margins) if any(margins) else shard.local
    return whole.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))


def _spread(grid: torch.Tensor) -> torch.Tensor:
    return grid[..., :, None, :, None]


def _maxima(shard: Shard) -> torch.Tensor:
    """NaN counts as infinite, since a reduction over ranks could drop it."""
    return _blocks(shard).abs().amax(-1).amax(-2).float().nan_to_num(nan=math.inf, posinf=math.inf)


def _least_scales(maxima: torch.Tensor) -> torch.Tensor:
    """The least powers of two that divide these down to a code. It works on the bits, which no device rounds."""
    import torch

    top = torch.tensor(_LARGEST_CODE, dtype=torch.float32).view(torch.int32).item()
    exponents = (maxima.clamp(min=_LEAST_MAXIMUM).view(torch.int32) - top + (1 << 23) - 1) >> 23
    return ((exponents + 127) << 23).view(torch.float32)


def _check_finite(name: str, maxima: torch.Tensor) -> None:
    if not maxima.isfinite().all():
        raise BadInput(f"tensor {name} holds NaN or infinity, for which FP8 has no scale")
