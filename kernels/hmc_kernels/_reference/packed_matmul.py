"""Products with packed operands. One matrix is dequantized at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._packed import Packed
from hmc_kernels._reference.common import without_autocast
from hmc_kernels._reference.quantize import quantize, quantized, spans, split_groups, values


@without_autocast
def packed_linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    return functional.linear(x, values(weight, x.dtype), bias if bias is None else bias.to(x.dtype))


@without_autocast
def _multiply(out: Tensor, left: Packed, right: Packed, bias: Tensor | None = None) -> None:
    # bfloat16 holds the operands exactly, and torch sums it in float32. Only the one rounding must be out's.
    dtype = torch.bfloat16 if out.dtype == torch.bfloat16 and bias is None else torch.float32
    product = values(left, dtype) @ values(right, dtype)
    out.copy_(product if bias is None else product.add_(bias))


def mxfp8_matmul(left: Packed, right: Packed, ends: Tensor | None, bias: Tensor | None, out: Tensor) -> None:
    """out [M, N] = left [M, K] times right [K, N], or each group of rows times its own of right [G, K, N]."""
    if ends is None:
        _multiply(out, left, right, bias)
        return
    for group, span in enumerate(spans(ends)):
        if span.start < span.stop:
            rows = Packed(left.codes[span], left.scales[span], left.block)
            _multiply(out[span], rows, right[group], bias if bias is None else bias[group])


def mxfp8_outer(left: Packed, right: Packed, ends: Tensor | None, out: Tensor) -> None:
    """out [M, N] = left [K, M] transposed times right [K, N], or out [G, M, N] over each group's rows."""
    if ends is None:
        _multiply(out, left.mT, right)
        return
    for target, one, other in zip(out, split_groups(left, ends), split_groups(right, ends), strict=True):
        _multiply(target, one.mT, other)


def mxfp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, kept: Packed | None, y: Tensor) -> None:
    """Fills y [T, N], and `kept` with x column-wise."""
    quantize(x, None, True, None, kept)
    _multiply(y, quantized(x), quantized(weight).mT, bias)


def mxfp8_linear_backward(
    grad: Tensor, kept: Packed | None, weight: Tensor, grad_x: Tensor | None, grad_weight: Tensor | None
) -> None:
    if grad_x is not None:
        _multiply(grad_x, quantized(grad), quantized(weight.mT).mT)
    if grad_weight is not None and kept is not None:
        _multiply(grad_weight, quantized(grad.mT), kept)
