"""Products with quantized operands. They are decoded for the tensor cores, unless those take the codes."""

import torch
from torch import Tensor

from hmc_kernels._backends.device.toolkit import DeviceKernel
from hmc_kernels._backends.triton import block_scaled
from hmc_kernels._backends.triton.outer import outer
from hmc_kernels._backends.triton.product import EXACT, Product, multiply, multiply_dense
from hmc_kernels._backends.triton.quantize import (
    MOST_ROWS,
    dequantize,
    dequantized,
    empty_mxfp8,
    int8_input,
    quantize,
    quantized,
)
from hmc_kernels._core.kernel import operands
from hmc_kernels._core.quantized import COLUMNWISE, ROWWISE, QuantizedWeight
from hmc_kernels._core.size_classes import MANY_ROWS
from hmc_kernels._core.strides import as_rows
from hmc_kernels._ops.linear import BatchedLinear, Linear, LinearGradients, Projected, QuantizedLinear
from hmc_kernels._ops.mxfp8_linear import Mxfp8Linear, Mxfp8LinearBackward, Mxfp8Projected
from hmc_kernels._ops.mxfp8_matmul import Mxfp8Matmul, Mxfp8Outer
from hmc_kernels._ops.quantize import Dequantize, Quantize


def _matmul(
    out: Tensor,
    left: QuantizedWeight,
    right: QuantizedWeight,
    ends: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    if ends is None and block_scaled.takes(out, left, right, bias):
        block_scaled.multiply(out, left, right, bias)
    elif ends is None and len(out) >= MANY_ROWS and not block_scaled.is_offered(out.device):
        multiply(out, Product(dequantized(left, EXACT), dequantized(right, EXACT), bias=bias), EXACT)
    else:
        multiply(out, Product(left, right, bias=bias), EXACT, ends if ends is None else ends.contiguous())


def _outer(out: Tensor, left: QuantizedWeight, right: QuantizedWeight, ends: Tensor | None = None) -> None:
    if ends is None and block_scaled.takes(out, left.mT, right, None):
        block_scaled.multiply(out, left.mT, right, None)
    else:
        outer(out, left, right, EXACT, ends if ends is None else ends.contiguous())


def quantized_linear(call: QuantizedLinear, out: Projected) -> None:
    x = int8_input(as_rows(call.x), call.weight) if call.int8_activations else as_rows(call.x)
    if len(x) >= MANY_ROWS:
        Linear(x=x, weight=dequantized(call.weight, x.dtype), bias=call.bias).reference(out)
    else:
        multiply_dense(as_rows(out.y), x, call.weight.mT, call.bias)


def batched_linear(call: BatchedLinear, out: Projected) -> None:
    x, (groups, rows, _) = call.x.flatten(0, 1), call.x.shape
    if rows:
        ends = torch.arange(rows, rows * groups + 1, rows, dtype=torch.int32, device=x.device)
        multiply(out.y.view(len(x), -1), Product(x, call.weight.mT), x.dtype, ends)


def mxfp8_linear(call: Mxfp8Linear, out: Mxfp8Projected) -> None:
    quantize(call.x, by_row := empty_mxfp8(call.x, ROWWISE), out.x_by_column)
    _matmul(out.y, by_row, quantized(call.weight).mT, bias=call.bias)


def mxfp8_linear_backward(call: Mxfp8LinearBackward, out: LinearGradients) -> None:
    grad, saved = call.grad_y, None if out.grad_weight is None else call.x_by_column
    transposed = block_scaled.is_offered(grad.device)  # it wants codes to lie along the contracted axis
    by_row = None if out.grad_x is None else empty_mxfp8(grad, ROWWISE)
    by_column = None if saved is None else empty_mxfp8(grad, COLUMNWISE, transposed=transposed)
    quantize(grad, by_row, by_column)
    if out.grad_x is not None and by_row is not None:
        weight = empty_mxfp8(call.weight, COLUMNWISE, transposed=transposed)
        quantize(call.weight, None, weight)
        _matmul(out.grad_x, by_row, weight)
    if out.grad_weight is not None and saved is not None and by_column is not None:
        _outer(out.grad_weight, by_column, saved)


def _unsupported_reason(call: object, out: object) -> str | None:
    _, first = next(operands(call))
    too_long = max(first.shape) > MOST_ROWS
    return f"its kernel takes at most {MOST_ROWS} values along an axis" if too_long else None


def _unsupported_product(call: Mxfp8Matmul | Mxfp8Outer, out: object) -> str | None:
    bytewise = call.left.spec.scale == call.right.spec.scale == "e8m0"
    return _unsupported_reason(call, out) if bytewise else "its kernel takes E8M0 scales, not float32 ones"


KERNELS = {
    Quantize.name: DeviceKernel(
        lambda call, out: quantize(call.x, out.by_row, out.by_column, call.ends, call.ceil),
        _unsupported_reason,
    ),
    Dequantize.name: DeviceKernel(
        lambda call, out: dequantize(call.weight, call.ends, out.out), _unsupported_reason
    ),
    Mxfp8Matmul.name: DeviceKernel(
        lambda call, out: _matmul(out.out, call.left, call.right, call.ends, call.bias), _unsupported_product
    ),
    Mxfp8Outer.name: DeviceKernel(
        lambda call, out: _outer(out.out, call.left, call.right, call.ends), _unsupported_product
    ),
    QuantizedLinear.name: DeviceKernel(quantized_linear, _unsupported_reason),
    BatchedLinear.name: DeviceKernel(batched_linear, _unsupported_reason),
    Mxfp8Linear.name: DeviceKernel(mxfp8_linear, _unsupported_reason),
    Mxfp8LinearBackward.name: DeviceKernel(mxfp8_linear_backward, _unsupported_reason),
}
