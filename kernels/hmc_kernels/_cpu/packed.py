"""Launches the kernels that write and read packed matrices."""

import math

import torch
from torch import Tensor

from hmc_kernels._cpu.abi import CODINGS, ROUNDED, LinearArgs, Operands, QuantizeArgs
from hmc_kernels._cpu.library import launch
from hmc_kernels._packed import Packed


def _as_batch(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim <= 3 else tensor.flatten(0, -3)


def quantize(
    x: Tensor, ends: Tensor | None, ceil: bool, by_row: Packed | None, by_column: Packed | None
) -> None:
    operands, sizes = Operands(), (math.prod(x.shape[:-2]), *x.shape[-2:])
    args = QuantizeArgs(*sizes, operands.view(_as_batch(x)), operands.groups(ends), ceil_scales=ceil)
    if by_row is not None:
        args.coding = CODINGS[by_row.codes.dtype]
        args.row_codes, args.row_scales = operands.address(by_row.codes), operands.address(by_row.scales)
    if by_column is not None:
        args.coding, args.column_scale_rows = CODINGS[by_column.codes.dtype], by_column.scales.shape[-2]
        args.column_codes = operands.address(by_column.codes)
        args.column_scales = operands.address(by_column.scales)
    launch("hmc_quantize", args)


def dequantize(packed: Packed, ends: Tensor | None, out: Tensor) -> None:
    operands, sizes = Operands(), (math.prod(out.shape[:-2]), *out.shape[-2:])
    args = QuantizeArgs(*sizes, operands.view(_as_batch(out)), operands.groups(ends))
    stack = Packed(_as_batch(packed.codes), _as_batch(packed.scales), packed.block)
    args.codes, args.packing = operands.packed(stack, either_axis=False)
    launch("hmc_dequantize", args)


def _values(packed: Packed, ends: Tensor | None = None) -> Tensor:
    """bfloat16 holds every MXFP8 value."""
    out = packed.codes.new_empty(packed.codes.shape, dtype=torch.bfloat16)
    dequantize(packed, ends, out)
    return out


def _multiply(x: Tensor, weight: Packed, ends: Tensor | None, bias: Tensor | None, y: Tensor) -> None:
    operands = Operands()
    codes, packing = operands.packed(weight)
    views = (operands.rows(x), codes, operands.view(bias), operands.rows(y))
    sizes = (math.prod(x.shape[:-1]), y.shape[-1], x.shape[-1])
    launch("hmc_linear_forward", LinearArgs(*sizes, *views, packing=packing, groups=operands.groups(ends)))


def packed_linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    y = x.new_empty((*x.shape[:-1], weight.shape[0]))
    _multiply(x, weight, None, bias, y)
    return y


def mxfp8_matmul(left: Packed, right: Packed, ends: Tensor | None, bias: Tensor | None, out: Tensor) -> None:
    _multiply(_values(left), right.mT, ends, bias, out)


def mxfp8_outer(left: Packed, right: Packed, ends: Tensor | None, out: Tensor) -> None:
    operands = Operands()
    args = LinearArgs(len(left.codes), *out.shape[-2:], groups=operands.groups(ends))
    args.y, args.x = operands.view(_values(left, ends)), operands.view(_values(right, ends))
    args.grad_weight = operands.view(out)
    launch("hmc_linear_backward", args)


def mxfp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, kept: Packed | None, y: Tensor) -> None:
    """The operands are rounded as they are read, so that nothing but `kept` is allocated."""
    if kept is not None:
        quantize(x, None, True, None, kept)
    operands = Operands()
    views = (operands.view(x), operands.view(weight, either_axis=True), operands.view(bias), operands.view(y))
    launch("hmc_linear_forward", LinearArgs(len(x), *weight.shape, *views, packing=ROUNDED))


def mxfp8_linear_backward(
    grad: Tensor, kept: Packed | None, weight: Tensor, grad_x: Tensor | None, grad_weight: Tensor | None
) -> None:
    operands = Operands()
    args = LinearArgs(len(grad), *weight.shape, y=operands.view(grad), packing=ROUNDED)
    args.weight, args.grad_x = operands.view(weight, either_axis=True), operands.view(grad_x)
    if kept is not None:  # rounding these values again leaves them as they are
        args.x, args.grad_weight = operands.view(_values(kept)), operands.view(grad_weight)
    launch("hmc_linear_backward", args)
