"""A linear layer that trains in MXFP8. Its three products are made of the quantize and matmul operators."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hmc_kernels._backends import check_backend
from hmc_kernels._ops.checks import QUANTIZABLE, check, check_dtype, check_rank
from hmc_kernels._ops.mxfp8_matmul import multiply
from hmc_kernels._ops.operator import compute_dtype, needs_gradient
from hmc_kernels._ops.quantize import quantize
from hmc_kernels._packed import COLUMNWISE, Packed


def mxfp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str = "auto") -> Tensor:
    """x [..., K] times weight [N, K], plus bias [N], with both operands of each product in E4M3 under ceil scales.

    Rounding is straight-through, and the bias and its gradient are not quantized. Backward keeps x in 8 bits, and
    only if the weight needs a gradient. It quantizes the weight again, since a kept copy would add half its size.
    """
    check_backend(backend)
    check_rank("weight", weight, "N, K", QUANTIZABLE)
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not {type(x).__name__}")
    check_dtype("x", x.dtype, QUANTIZABLE)
    if x.ndim == 0:
        raise ValueError("x has shape [], but must be [..., K]")
    check("weight", weight, "N, K", (weight.shape[0], x.shape[-1]), x)
    if bias is not None:
        check("bias", bias, "N", weight.shape[:1], x)
    inputs = x[None] if x.ndim == 1 else x
    y = _Linear.apply(inputs, weight, bias, compute_dtype(x, weight), needs_gradient(weight), backend)
    return y[0] if x.ndim == 1 else y


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, keep: bool, backend: str
    ) -> Tensor:
        by_row, by_column = quantize(_as_matrix(x), columnwise=keep, backend=backend)
        ctx.save_for_backward(weight, *((by_column.codes, by_column.scales) if keep else ()))
        ctx.x_shape, ctx.x_dtype, ctx.backend = x.shape, x.dtype, backend
        # The result takes x's axes from its operand. A view of it could not be changed in place.
        left = Packed(
            by_row.codes.view(x.shape),
            by_row.scales.view(*x.shape[:-1], by_row.scales.shape[-1]),
            by_row.block,
        )
        return multiply(left, quantize(weight, backend=backend)[0], "NT", dtype, bias=bias, backend=backend)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *kept), backend = ctx.saved_tensors, ctx.backend
        x_wanted, weight_wanted, bias_wanted = ctx.needs_input_grad[:3]
        grad = _as_matrix(grad)
        grad_x = grad_weight = None
        if x_wanted or weight_wanted:
            by_row, by_column = quantize(grad, rowwise=x_wanted, columnwise=weight_wanted, backend=backend)
        if x_wanted:
            _, turned = quantize(weight, rowwise=False, columnwise=True, backend=backend)
            grad_x = multiply(by_row, turned, "NN", ctx.x_dtype, backend=backend).view(ctx.x_shape)
        if weight_wanted:
            grad_weight = multiply(
                by_column, Packed(kept[0], kept[1], COLUMNWISE), "TN", weight.dtype, backend=backend
            )
        return (
            grad_x,
            grad_weight,
            grad.sum(0, dtype=torch.float32) if bias_wanted else None,
            None,
            None,
            None,
        )
