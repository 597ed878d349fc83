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

from hmc_kernels._ascend.recipes import padded, unless
from hmc_kernels._layout import is_transposed
from hmc_kernels._packed import BLOCK, E8M0, FP8, Packed, count_blocks


class Operand(NamedTuple):
    codes: Tensor
    scales: Tensor

    @property
    def mT(self) -> "Operand":
        """Views, from whose strides the device reads the transposition."""
        return Operand(self.codes.mT, self.scales.transpose(-3, -2))


def _dense(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8).contiguous().view(codes.dtype)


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
    return scales.index_select(0, (source[group] + block).masked_fill(unused, 0)).masked_fill_(
        unused[:, None], 0
    )


def _stored_axis(packed: Packed, axis: int) -> int:
    return -3 - axis if packed.transposed else axis


def unfit(packed: Packed, axis: int) -> str | None:
    """Why the matrix units cannot contract this axis of it."""
    return unless(
        (packed.codes.dtype in FP8, "torch_npu's MXFP8 product does not take 4-bit codes"),
        (packed.scales.dtype in E8M0, "torch_npu's MXFP8 product takes only scales that are powers of two"),
        (
            packed.block[_stored_axis(packed, axis)] % BLOCK == 0,
            "torch_npu's MXFP8 product needs blocks that run along the contracted axis",
        ),
    )


def operand(packed: Packed, axis: int, ends: Tensor | None = None, *, as_it_lies: bool = False) -> Operand:
    """`packed`, to be contracted along `axis`. Larger blocks repeat their scale.

    With `as_it_lies`, codes that are stored column by column are not copied.
    """
    if packed.transposed:
        return operand(packed.mT, -3 - axis, as_it_lies=as_it_lies).mT
    codes, scales, block = packed.codes, packed.scales.view(torch.uint8), packed.block
    if as_it_lies and is_transposed(codes):
        return operand(Packed(codes.mT, scales.mT, block[::-1]), -3 - axis).mT
    if ends is not None:
        scales = _regroup(scales, ends, 2 * (len(codes) // (2 * BLOCK) + len(ends)), paired=True)
        return Operand(_dense(codes), _pair(scales, axis))
    for side in (-2, -1):
        unit = BLOCK if side == axis else 1
        if block[side] != unit:
            scales = scales.repeat_interleave(block[side] // unit, side)
            scales = scales.narrow(side, 0, count_blocks(codes.shape[side], unit))
    return Operand(_dense(codes), _pair(scales, axis))


def store(given: Operand, axis: int, target: Packed, ends: Tensor | None = None) -> None:
    target.codes.view(torch.uint8).copy_(given.codes.view(torch.uint8))
    scales, count = _unpair(given.scales.view(torch.uint8), axis), target.scales.shape[axis]
    scales = scales.narrow(axis, 0, count) if ends is None else _regroup(scales, ends, count, paired=False)
    target.scales.view(torch.uint8).copy_(scales)
