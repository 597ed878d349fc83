"""A linear layer, for the two cases in which torch's is slow.

One is decoding, where a few rows meet a whole weight and reading it takes all the time. The other is a 16-bit
dtype on a processor that has no instructions for it.
"""

from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends import Matmul, select
from hmc_kernels._ops.checks import check
from hmc_kernels._ops.operator import Operator

_MOST_STREAMED_ROWS = 32


def linear_size(x: Tensor) -> Matmul:
    return "few" if x.numel() <= _MOST_STREAMED_ROWS * x.shape[-1] else "dense"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, backend: str = "auto") -> Tensor:
    """x [..., inputs] times weight [outputs, inputs], plus bias. A float32 x widens a 16-bit weight."""
    return _forward(x, weight, bias, backend)


def _check(x: Tensor, weight: Tensor) -> None:
    dtypes = (x.dtype, torch.bfloat16, torch.float16) if x.dtype == torch.float32 else (x.dtype,)
    check("weight", weight, "outputs, inputs", (weight.shape[0], x.shape[-1]), x, dtypes)
    if not weight.numel():
        raise ValueError(f"weight has shape {list(weight.shape)}, but must not be empty")


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    _check(x, weight)
    if bias is not None:
        check("bias", bias, "outputs", weight.shape[:1], x, (x.dtype,))
    return select(backend, x, linear_size(x)).linear(x, weight, bias)


def _run_backward(grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool], backend: str) -> list[Tensor]:
    _check(x, weight)
    check("the gradient", grad, ", ".join("." * x.ndim), (*x.shape[:-1], weight.shape[0]), x, (x.dtype,))
    chosen = select(backend, x, linear_size(x))
    grads = [
        chosen.new_empty(t, t.shape) if needed else None
        for t, needed in zip((x, weight), wanted, strict=True)
    ]
    chosen.linear_backward(grad, x, weight, *grads)
    return [tensor for tensor in grads if tensor is not None]


def _fake_backward(grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool], backend: str) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, needed in zip((x, weight), wanted, strict=True) if needed]


def _save(ctx: Any, output: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> None:
    # Only the weight's gradient needs the values of x.
    ctx.save_for_backward(x if weight.requires_grad else x.new_empty(()).expand(x.shape), weight)
    ctx.backend = backend


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *wanted, bias_wanted = (*ctx.needs_input_grad, False)[:3]
    grads = iter(_backward(grad, *ctx.saved_tensors, wanted, ctx.backend) if any(wanted) else ())
    grad_bias = grad.sum_to_size(grad.shape[-1]) if bias_wanted else None
    return *(next(grads) if needed else None for needed in wanted), grad_bias


_forward = Operator(
    "linear",
    "Tensor x, Tensor weight, Tensor? bias, str backend",
    None,
    "Tensor",
    _run,
    lambda x, weight, *_: x.new_empty((*x.shape[:-1], weight.shape[0])),
)
_backward = Operator(
    "linear_backward",
    "Tensor grad, Tensor x, Tensor weight, bool[] wanted, str backend",
    None,
    "Tensor[]",
    _run_backward,
    _fake_backward,
)
_forward.register_autograd(_save, _differentiate)
