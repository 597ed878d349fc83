"""MXFP8 quantization, products and linear layers."""

import torch
from torch import Tensor

from hmc_kernels._ascend import products
from hmc_kernels._ascend.products import GROUPED, LINEAR, MOST_GROUPS, QUANTIZERS, fits, unquantizable
from hmc_kernels._ascend.recipes import Recipe, is_half, not_empty, unless
from hmc_kernels._ascend.runtime import Npu
from hmc_kernels._ascend.scales import operand, store, unfit
from hmc_kernels._packed import Packed


def _quantize_limit(
    npu: Npu, x: Tensor, ends: Tensor | None, ceil: bool, by_row: Packed | None, by_column: Packed | None
) -> str | None:
    axes = [axis for axis, wanted in ((-1, by_row), (-2, by_column)) if wanted]
    grouped = ends is not None and by_column and (npu.lacks(GROUPED[0]) or unless(is_half(x)))
    return grouped or unless(not_empty(x)) or unquantizable(x, *axes)


def _quantize(
    npu: Npu, x: Tensor, ends: Tensor | None, ceil: bool, by_row: Packed | None, by_column: Packed | None
) -> None:
    if by_row and by_column and ends is None:
        rows, columns = products.quantize_both(npu, x, by_row.codes.dtype, ceil)
        store(rows, -1, by_row)
        store(columns, -2, by_column)
        return
    if by_row:
        store(products.quantize(npu, x, -1, by_row.codes.dtype, ceil), -1, by_row)
    if by_column and ends is None:
        store(products.quantize(npu, x, -2, by_column.codes.dtype, ceil), -2, by_column)
    elif by_column and ends is not None:
        store(products.quantize_groups(npu, x, ends, by_column.codes.dtype, ceil), -2, by_column, ends)


def _product_limit(npu: Npu, left: Packed, right: Packed, ends: Tensor | None, out: Tensor) -> str | None:
    sizes = not_empty(left.codes, out), fits(left.shape[-1], *out.shape[-1:])
    if ends is None:
        return unless(*sizes, is_half(out))
    return npu.lacks(GROUPED[1]) or unless(*sizes, (len(ends) <= MOST_GROUPS, "it has over 1024 groups"))


def _matmul(
    npu: Npu, left: Packed, right: Packed, ends: Tensor | None, bias: Tensor | None, out: Tensor
) -> None:
    operands = operand(left, -1), operand(right, -2, as_it_lies=True)
    if ends is None:
        out.copy_(products.multiply(npu, *operands, out.dtype, bias))
    elif bias is None:
        out.copy_(products.multiply_groups(npu, *operands, ends, out.dtype))
    else:
        group = torch.searchsorted(ends, torch.arange(len(out), device=out.device), right=True)
        out.copy_(products.multiply_groups(npu, *operands, ends, torch.float32).add_(bias[group]))


def _outer(npu: Npu, left: Packed, right: Packed, ends: Tensor | None, out: Tensor) -> None:
    one, other = operand(left, -2, ends), operand(right, -2, ends)
    if ends is None:
        out.copy_(products.multiply(npu, one.mT, other, out.dtype))
    else:
        out.copy_(products.outer_groups(npu, one, other, ends, out.dtype))


def _linear_limit(
    npu: Npu, x: Tensor, weight: Tensor, bias: Tensor | None, kept: Packed | None, y: Tensor
) -> str | None:
    reason = unless(is_half(y), not_empty(x), fits(*weight.shape))
    return reason or unquantizable(x, *((-1, -2) if kept else (-1,))) or unquantizable(weight, -1)


def _linear(npu: Npu, x: Tensor, weight: Tensor, bias: Tensor | None, kept: Packed | None, y: Tensor) -> None:
    if kept is None:
        rows = products.quantize(npu, x, -1)
    else:
        rows, columns = products.quantize_both(npu, x)
        store(columns, -2, kept)
    y.copy_(products.multiply(npu, rows, products.quantize_weight(npu, weight.mT), y.dtype, bias))


def _linear_backward_limit(
    npu: Npu, grad: Tensor, kept: Packed | None, weight: Tensor, *_: Tensor
) -> str | None:
    return unless(is_half(grad), not_empty(grad), fits(*weight.shape)) or unquantizable(weight, -2)


def _linear_backward(
    npu: Npu,
    grad: Tensor,
    kept: Packed | None,
    weight: Tensor,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    """A float32 gradient passes through the dtype of `grad`, as it does under autocast."""
    if kept is not None and grad_weight is not None:
        rows, columns = products.quantize_both(npu, grad)
        grad_weight.copy_(products.multiply(npu, columns.mT, operand(kept, -2), grad.dtype))
    else:
        rows = products.quantize(npu, grad, -1)
    if grad_x is not None:
        grad_x.copy_(products.multiply(npu, rows, products.quantize_weight(npu, weight), grad.dtype))


def _packed_limit(npu: Npu, x: Tensor, weight: Packed, bias: Tensor | None) -> str | None:
    return unfit(weight, -1) or unless(products.is_bfloat16(x), not_empty(x), fits(*weight.shape))


def _packed_linear(npu: Npu, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    right = operand(weight.mT, -2, as_it_lies=True)
    y = products.in_two_terms(
        npu, x.reshape(-1, x.shape[-1]), lambda rows: products.multiply(npu, rows, right, x.dtype)
    )
    return (y if bias is None else y.add_(bias)).view(*x.shape[:-1], -1)


RECIPES = {
    "quantize": Recipe(QUANTIZERS, _quantize, _quantize_limit),
    "mxfp8_matmul": Recipe(
        LINEAR, _matmul, lambda npu, left, right, ends, _, out: _product_limit(npu, left, right, ends, out)
    ),
    "mxfp8_outer": Recipe(LINEAR, _outer, _product_limit),
    "mxfp8_linear": Recipe(LINEAR, _linear, _linear_limit),
    "mxfp8_linear_backward": Recipe(LINEAR, _linear_backward, _linear_backward_limit),
    "packed_linear": Recipe(LINEAR, _packed_linear, _packed_limit),
}
