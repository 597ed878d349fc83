"""A linear layer on a frozen, packed weight. Its activations are not quantized."""

from typing import Any

from torch import Tensor

from hmc_kernels._backends import select
from hmc_kernels._ops.checks import FLOATS, check, check_dtype, check_packed
from hmc_kernels._ops.operator import Operator, compute_dtype
from hmc_kernels._packed import Packed, from_layout


def packed_linear(x: Tensor, weight: Packed, bias: Tensor | None, *, backend: str = "auto") -> Tensor:
    """x [..., inputs] times weight [outputs, inputs], plus bias. Gradients reach x and the bias."""
    dtype = compute_dtype(x, weight.codes)
    return _forward(
        x if dtype == x.dtype else x.to(dtype), weight.codes, weight.scales, weight.layout, bias, backend
    )


def _run(
    x: Tensor, codes: Tensor, scales: Tensor, layout: list[int], bias: Tensor | None, backend: str
) -> Tensor:
    weight = from_layout(codes, scales, layout)
    check_packed("weight", weight, x)
    shape = weight.shape
    if len(shape) != 2 or x.shape[-1:] != shape[1:] or 0 in shape:
        raise ValueError(f"an input of shape {list(x.shape)} does not fit a weight of shape {list(shape)}")
    check_dtype("the input", x.dtype, FLOATS)
    if bias is not None:
        check("bias", bias, "outputs", shape[:1], x)
    return select(backend, x).packed_linear(x, weight, bias)


def _fake(x: Tensor, codes: Tensor, scales: Tensor, layout: list[int], *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], from_layout(codes, scales, layout).shape[0]))


def _save(
    ctx: Any,
    output: Tensor,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    layout: list[int],
    _: Any,
    backend: str,
) -> None:
    ctx.save_for_backward(codes, scales)
    ctx.layout, ctx.backend = layout, backend


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x_wanted, _, _, _, bias_wanted = (*ctx.needs_input_grad, False)[:5]
    codes, scales = (tensor.detach() for tensor in ctx.saved_tensors)
    turned = from_layout(codes, scales, ctx.layout).mT.layout
    grad_x = _forward(grad, codes, scales, turned, None, ctx.backend) if x_wanted else None
    return grad_x, None, None, None, grad.sum_to_size(grad.shape[-1]) if bias_wanted else None


_forward = Operator(
    "packed_linear",
    "Tensor x, Tensor codes, Tensor scales, int[] layout, Tensor? bias, str backend",
    None,
    "Tensor",
    _run,
    _fake,
)
_forward.register_autograd(_save, _differentiate)
