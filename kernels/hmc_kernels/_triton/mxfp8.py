"""Products with packed operands. They are decoded for the tensor cores, unless those take the codes."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from hmc_kernels._device.kernels import Kernel
from hmc_kernels._device.size_classes import MANY_ROWS
from hmc_kernels._packed import COLUMNWISE, E8M0, ROWWISE, Packed
from hmc_kernels._triton import block_scaled
from hmc_kernels._triton.outer import outer
from hmc_kernels._triton.product import EXACT, Product, multiply
from hmc_kernels._triton.quantize import MOST_ROWS, dequantize, dequantized, empty_packed, quantize, quantized


def packed_linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if len(rows) >= MANY_ROWS:
        return functional.linear(x, dequantized(weight, x.dtype), bias if bias is None else bias.to(x.dtype))
    y = x.new_empty(*x.shape[:-1], weight.shape[0])
    multiply(y.view(-1, y.shape[-1]), Product(rows, weight.mT, bias=bias), x.dtype)
    return y


def mxfp8_matmul(left: Packed, right: Packed, ends: Tensor | None, bias: Tensor | None, out: Tensor) -> None:
    if ends is None and block_scaled.takes(out, left, right, bias):
        block_scaled.multiply(out, left, right, bias)
    elif ends is None and len(out) >= MANY_ROWS and not block_scaled.is_offered(out.device):
        multiply(out, Product(dequantized(left, EXACT), dequantized(right, EXACT), bias=bias), EXACT)
    else:
        multiply(out, Product(left, right, bias=bias), EXACT, ends if ends is None else ends.contiguous())


def mxfp8_outer(left: Packed, right: Packed, ends: Tensor | None, out: Tensor) -> None:
    if ends is None and block_scaled.takes(out, left.mT, right, None):
        block_scaled.multiply(out, left.mT, right, None)
    else:
        outer(out, left, right, EXACT, ends if ends is None else ends.contiguous())


def mxfp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, kept: Packed | None, y: Tensor) -> None:
    quantize(x, None, True, by_row := empty_packed(x, ROWWISE), kept)
    mxfp8_matmul(by_row, quantized(weight).mT, None, bias, y)


def mxfp8_linear_backward(
    grad: Tensor, kept: Packed | None, weight: Tensor, grad_x: Tensor | None, grad_weight: Tensor | None
) -> None:
    turned = block_scaled.is_offered(grad.device)  # it wants codes to lie along the contracted axis
    by_row = None if grad_x is None else empty_packed(grad, ROWWISE)
    by_column = None if grad_weight is None or kept is None else empty_packed(grad, COLUMNWISE, turned=turned)
    quantize(grad, None, True, by_row, by_column)
    if grad_x is not None and by_row is not None:
        quantize(weight, None, True, None, packed := empty_packed(weight, COLUMNWISE, turned=turned))
        mxfp8_matmul(by_row, packed, None, None, grad_x)
    if grad_weight is not None and kept is not None and by_column is not None:
        mxfp8_outer(by_column, kept, None, grad_weight)


def _limit(first: Tensor | Packed, *_: Any) -> str | None:
    too_long = max(first.shape) > MOST_ROWS
    return f"its kernel takes at most {MOST_ROWS} values along an axis" if too_long else None


def _product_limit(left: Packed, right: Packed, *_: Any) -> str | None:
    bytewise = left.scales.dtype in E8M0 and right.scales.dtype in E8M0
    return _limit(left) if bytewise else "its kernel takes E8M0 scales, not float32 ones"


KERNELS = {
    "quantize": Kernel(quantize, _limit),
    "dequantize": Kernel(dequantize, _limit),
    "packed_linear": Kernel(packed_linear, _limit),
    "mxfp8_matmul": Kernel(mxfp8_matmul, _product_limit),
    "mxfp8_outer": Kernel(mxfp8_outer, _product_limit),
    "mxfp8_linear": Kernel(mxfp8_linear, _limit),
    "mxfp8_linear_backward": Kernel(mxfp8_linear_backward, _limit),
}
