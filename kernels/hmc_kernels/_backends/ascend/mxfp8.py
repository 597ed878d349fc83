"""MXFP8 quantization, products and linear layers."""

import torch

from hmc_kernels._backends.ascend import products
from hmc_kernels._backends.ascend.common import NpuKernel, is_half, not_empty, unless
from hmc_kernels._backends.ascend.products import GROUPED, LINEAR, MOST_GROUPS, fits, unquantizable
from hmc_kernels._backends.ascend.runtime import Npu
from hmc_kernels._backends.ascend.scales import operand, store
from hmc_kernels._ops.linear import LinearGradients
from hmc_kernels._ops.mxfp8_linear import Mxfp8Linear, Mxfp8LinearBackward, Mxfp8Projected
from hmc_kernels._ops.mxfp8_matmul import Mxfp8Matmul, Mxfp8Outer, Product, Sums
from hmc_kernels._ops.quantize import Quantize, Quantized


def _unsupported_quantize(npu: Npu, call: Quantize, out: Quantized) -> str | None:
    axes = [axis for axis, wanted in ((-1, out.by_row), (-2, out.by_column)) if wanted]
    grouped = call.ends is not None and out.by_column and (npu.lacks(GROUPED[0]) or unless(is_half(call.x)))
    return grouped or unless(not_empty(call.x)) or unquantizable(call.x, *axes)


def _quantize(npu: Npu, call: Quantize, out: Quantized) -> None:
    x, ends, ceil, by_row, by_column = call.x, call.ends, call.ceil, out.by_row, out.by_column
    if by_row and by_column and ends is None:
        rows, columns = products.quantize_both(npu, x, by_row.qdata.dtype, ceil)
        store(rows, -1, by_row)
        store(columns, -2, by_column)
        return
    if by_row:
        store(products.quantize(npu, x, -1, by_row.qdata.dtype, ceil), -1, by_row)
    if by_column and ends is None:
        store(products.quantize(npu, x, -2, by_column.qdata.dtype, ceil), -2, by_column)
    elif by_column and ends is not None:
        store(products.quantize_groups(npu, x, ends, by_column.qdata.dtype, ceil), -2, by_column, ends)


def _unsupported_product(npu: Npu, call: Mxfp8Matmul | Mxfp8Outer, out: Product | Sums) -> str | None:
    sizes = not_empty(call.left.qdata, out.out), fits(call.left.shape[-1], out.out.shape[-1])
    if call.ends is None:
        return unless(*sizes, is_half(out.out))
    return npu.lacks(GROUPED[1]) or unless(*sizes, (len(call.ends) <= MOST_GROUPS, "it has over 1024 groups"))


def _matmul(npu: Npu, call: Mxfp8Matmul, out: Product) -> None:
    operands = operand(call.left, -1), operand(call.right, -2, keep_strides=True)
    ends, y = call.ends, out.out
    if ends is None:
        y.copy_(products.multiply(npu, *operands, y.dtype, call.bias))
    elif call.bias is None:
        y.copy_(products.multiply_groups(npu, *operands, ends, y.dtype))
    else:
        group = torch.searchsorted(ends, torch.arange(len(y), device=y.device), right=True)
        y.copy_(products.multiply_groups(npu, *operands, ends, torch.float32).add_(call.bias[group]))


def _outer(npu: Npu, call: Mxfp8Outer, out: Sums) -> None:
    left, right = operand(call.left, -2, call.ends), operand(call.right, -2, call.ends)
    if call.ends is None:
        out.out.copy_(products.multiply(npu, left.mT, right, out.out.dtype))
    else:
        out.out.copy_(products.outer_groups(npu, left, right, call.ends, out.out.dtype))


def _unsupported_linear(npu: Npu, call: Mxfp8Linear, out: Mxfp8Projected) -> str | None:
    reason = unless(is_half(out.y), not_empty(call.x), fits(*call.weight.shape))
    axes = (-1, -2) if out.x_by_column else (-1,)
    return reason or unquantizable(call.x, *axes) or unquantizable(call.weight, -1)


def _linear(npu: Npu, call: Mxfp8Linear, out: Mxfp8Projected) -> None:
    if out.x_by_column is None:
        rows = products.quantize(npu, call.x, -1)
    else:
        rows, columns = products.quantize_both(npu, call.x)
        store(columns, -2, out.x_by_column)
    weight = products.quantize_weight(npu, call.weight.mT)
    out.y.copy_(products.multiply(npu, rows, weight, out.y.dtype, call.bias))


def _unsupported_backward(npu: Npu, call: Mxfp8LinearBackward, out: LinearGradients) -> str | None:
    reason = unless(is_half(call.grad_y), not_empty(call.grad_y), fits(*call.weight.shape))
    return reason or unquantizable(call.weight, -2)


def _linear_backward(npu: Npu, call: Mxfp8LinearBackward, out: LinearGradients) -> None:
    """A float32 gradient passes through the dtype of `grad_y`, as it does under autocast."""
    grad = call.grad_y
    if call.x_by_column is not None and out.grad_weight is not None:
        rows, columns = products.quantize_both(npu, grad)
        out.grad_weight.copy_(products.multiply(npu, columns.mT, operand(call.x_by_column, -2), grad.dtype))
    else:
        rows = products.quantize(npu, grad, -1)
    if out.grad_x is not None:
        out.grad_x.copy_(products.multiply(npu, rows, products.quantize_weight(npu, call.weight), grad.dtype))


KERNELS = (
    NpuKernel(Quantize, products.QUANTIZERS, _quantize, _unsupported_quantize),
    NpuKernel(Mxfp8Matmul, LINEAR, _matmul, _unsupported_product),
    NpuKernel(Mxfp8Outer, LINEAR, _outer, _unsupported_product),
    NpuKernel(Mxfp8Linear, LINEAR, _linear, _unsupported_linear),
    NpuKernel(Mxfp8LinearBackward, LINEAR, _linear_backward, _unsupported_backward),
)
