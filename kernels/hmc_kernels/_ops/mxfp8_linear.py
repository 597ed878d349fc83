"""A linear layer that trains in MXFP8."""

import math
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends import check_backend, select
from hmc_kernels._ops.checks import QUANTIZABLE, check, check_rank, check_tensor
from hmc_kernels._ops.operator import Operator, compute_dtype, needs_gradient, require_kept
from hmc_kernels._packed import COLUMNWISE, Packed, empty_mxfp8


def mxfp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str = "auto") -> Tensor:
    """x [..., K] times weight [N, K], plus bias [N], with each product's operands in E4M3 under ceil scales.

    Rounding is straight-through, and the bias and its gradient are not quantized. Backward keeps x in 8 bits,
    and only if the weight needs a gradient. It quantizes the weight again, since a kept copy would add half
    its size.
    """
    check_backend(backend)
    check_rank("weight", weight, "N, K", QUANTIZABLE)
    check_tensor("x", x, QUANTIZABLE)
    if x.ndim == 0:
        raise ValueError("x has shape [], but must be [..., K]")
    check("weight", weight, "N, K", (weight.shape[0], x.shape[-1]), x)
    if bias is not None:
        check("bias", bias, "N", weight.shape[:1], x)
    if not weight.numel():
        raise ValueError(f"weight has shape {list(weight.shape)}, but must not be empty")
    return _forward(x, weight, bias, compute_dtype(x, weight), needs_gradient(weight), backend)[0]


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, keep: bool, backend: str
) -> list[Tensor]:
    """The result, and then the codes and scales of x, column-wise."""
    y = x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)
    return [y, *empty_mxfp8(x, (math.prod(x.shape[:-1]), x.shape[-1]), COLUMNWISE)] if keep else [y]


def _whole(kept: list[Tensor]) -> Packed | None:
    return Packed(kept[0], kept[1], COLUMNWISE) if kept else None


def _run(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, keep: bool, backend: str
) -> list[Tensor]:
    y, *kept = _allocate(x, weight, bias, dtype, keep, backend)
    select(backend, x).mxfp8_linear(_as_matrix(x), weight, bias, _whole(kept), _as_matrix(y))
    return [y, *kept]


def _empty_gradients(
    grad: Tensor, kept: list[Tensor], weight: Tensor, x_dtype: torch.dtype | None, new_empty: Any
) -> list[Tensor | None]:
    grad_x = None if x_dtype is None else grad.new_empty((grad.shape[0], weight.shape[1]), dtype=x_dtype)
    return [grad_x, new_empty(weight, weight.shape) if kept else None]


def _run_backward(
    grad: Tensor, kept: list[Tensor], weight: Tensor, x_dtype: torch.dtype | None, backend: str
) -> list[Tensor]:
    """It makes the gradient of x if that has a dtype, and the weight's if x was kept."""
    check(
        "weight", weight, "N, K", (grad.shape[1], (kept[0] if kept else weight).shape[1]), grad, QUANTIZABLE
    )
    chosen = select(backend, grad)
    grads = _empty_gradients(grad, kept, weight, x_dtype, chosen.new_empty)
    chosen.mxfp8_linear_backward(grad, _whole(kept), weight, *grads)
    return [tensor for tensor in grads if tensor is not None]


def _fake_backward(
    grad: Tensor, kept: list[Tensor], weight: Tensor, x_dtype: torch.dtype | None, _: str
) -> list[Tensor]:
    return [t for t in _empty_gradients(grad, kept, weight, x_dtype, Tensor.new_empty) if t is not None]


def _save(ctx: Any, outputs: list[Tensor], x: Tensor, weight: Tensor, *args: Any) -> None:
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(weight, *outputs[1:])
    ctx.x_shape, ctx.x_dtype, ctx.backend = x.shape, x.dtype, args[-1]


def _differentiate(ctx: Any, output_grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    if output_grads[0] is None:
        return ()
    (weight, *kept), grad = ctx.saved_tensors, _as_matrix(output_grads[0])
    x_wanted, weight_wanted, bias_wanted = ctx.needs_input_grad[:3]
    if weight_wanted:
        require_kept(kept, "mxfp8_linear")
    grads = []
    if x_wanted or weight_wanted:
        grads = _backward(
            grad, kept if weight_wanted else [], weight, ctx.x_dtype if x_wanted else None, ctx.backend
        )
    return (
        grads[0].view(ctx.x_shape) if x_wanted else None,
        grads[-1] if weight_wanted else None,
        grad.sum(0, dtype=torch.float32) if bias_wanted else None,
    )


_forward = Operator(
    "mxfp8_linear",
    "Tensor x, Tensor weight, Tensor? bias, ScalarType dtype, bool keep, str backend",
    None,
    "Tensor[]",
    _run,
    _allocate,
)
_backward = Operator(
    "mxfp8_linear_backward",
    "Tensor grad, Tensor[] kept, Tensor weight, ScalarType? x_dtype, str backend",
    None,
    "Tensor[]",
    _run_backward,
    _fake_backward,
)
_forward.register_autograd(_save, _differentiate)
