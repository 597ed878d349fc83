"""MXFP8 as Ascend lays it out: the scales of two neighbouring blocks lie together, on a last axis of 2.

Blocks along | Ours             | Ascend's
the last axis| [.., M, blocks]  | [.., M, pairs, 2]
the one above| [.., blocks, N]  | [.., pairs, N, 2]
groups' rows | from start//32+g | from pair start//64+g
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._backends.ascend.common import padded, unless
from hmc_kernels._core.quantized import BLOCK, QuantizedWeight, count_blocks
from hmc_kernels._core.strides import is_transposed


class Operand(NamedTuple):
    qdata: Tensor
    scale: Tensor

    @property
    def mT(self) -> "Operand":
        """Views, from whose strides the device reads the transposition."""
        return Operand(self.qdata.mT, self.scale.transpose(-3, -2))


def _dense(qdata: Tensor) -> Tensor:
    return qdata.view(torch.uint8).contiguous().view(qdata.dtype)


def _pair(scales: Tensor, axis: int) -> Tensor:
    shape = list(scales.shape[-2:])
    shape[axis] += shape[axis] % 2
    paired = padded(scales, *shape).unflatten(axis, (-1, 2))
    return paired if axis == -1 else paired.mT.contiguous()


def _unpair(scales: Tensor, axis: int) -> Tensor:
    return scales.flatten(-2) if axis == -1 else scales.mT.flatten(-3, -2)


def _regroup(scales: Tensor, ends: Tensor, rows: int, paired: bool) -> Tensor:
    """Moves each group's scales to where the other layout has them, with zeros between, on the device."""
    starts, groups = functional.pad(ends[:-1], (1, 0)), torch.arange(len(ends), device=ends.device)
    ours, theirs = starts // BLOCK + groups, 2 * (starts // (2 * BLOCK) + groups)
    source, target = (ours, theirs) if paired else (theirs, ours)
    places = torch.arange(rows, device=ends.device)
    group = torch.searchsorted(target, places, right=True) - 1
    block = places - target[group]
    unused = block * BLOCK >= (ends - starts)[group]
    moved = scales.index_select(0, (source[group] + block).masked_fill(unused, 0))
    return moved.masked_fill_(unused[:, None], 0)


def unsupported_operand(weight: QuantizedWeight, axis: int) -> str | None:
    """Why the matrix units cannot contract this axis of it."""
    spec, block = weight.spec, weight.block[-3 - axis if weight.transposed else axis]
    return unless(
        (spec.element in ("e4m3", "e5m2"), f"torch_npu's MXFP8 product takes no {spec.element} codes"),
        (spec.scale == "e8m0", "torch_npu's MXFP8 product takes only scales that are powers of two"),
        (block % BLOCK == 0, "torch_npu's MXFP8 product needs blocks that run along the contracted axis"),
    )


def operand(
    weight: QuantizedWeight, axis: int, ends: Tensor | None = None, *, keep_strides: bool = False
) -> Operand:
    """`weight`, to be contracted along `axis`. Larger blocks repeat their scale.

    With `keep_strides`, codes that are stored column by column are not copied.
    """
    if weight.transposed:
        return operand(weight.mT, -3 - axis, keep_strides=keep_strides).mT
    if keep_strides and is_transposed(weight.qdata):
        return operand(weight.flipped(), axis)
    qdata, scales, block = weight.qdata, weight.scale.view(torch.uint8), weight.block
    if ends is not None:
        scales = _regroup(scales, ends, 2 * (len(qdata) // (2 * BLOCK) + len(ends)), paired=True)
        return Operand(_dense(qdata), _pair(scales, axis))
    for side in (-2, -1):
        unit = BLOCK if side == axis else 1
        if block[side] != unit:
            scales = scales.repeat_interleave(block[side] // unit, side)
            scales = scales.narrow(side, 0, count_blocks(qdata.shape[side], unit))
    return Operand(_dense(qdata), _pair(scales, axis))


def store(given: Operand, axis: int, target: QuantizedWeight, ends: Tensor | None = None) -> None:
    target.qdata.view(torch.uint8).copy_(given.qdata.view(torch.uint8))
    scales, count = _unpair(given.scale.view(torch.uint8), axis), target.scale.shape[axis]
    scales = scales.narrow(axis, 0, count) if ends is None else _regroup(scales, ends, count, paired=False)
    target.scale.view(torch.uint8).copy_(scales)
