"""A linear layer for decoding, where a few rows meet a whole weight and reading it takes all the time."""

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._backends import select
from hmc_kernels._ops.checks import check, check_rank
from hmc_kernels._ops.operator import Operator, needs_gradient

#: Above this many rows torch's own matmul is as fast.
MOST_ROWS = 32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, backend: str = "auto") -> Tensor:
    """`functional.linear`, which it calls wherever that is as fast, or a gradient or a cast is needed."""
    if (
        x.dtype != weight.dtype
        or not 0 < x.numel() <= MOST_ROWS * weight.shape[-1]
        or needs_gradient(x, weight, bias)
        or torch.is_autocast_enabled("cpu")
    ):
        return functional.linear(x, weight, bias)
    return _forward(x, weight, bias, backend)


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    check_rank("weight", weight, "outputs, inputs")
    check("weight", weight, "outputs, inputs", (weight.shape[0], *x.shape[-1:]), x)
    if bias is not None:
        check("bias", bias, "outputs", weight.shape[:1], x, (x.dtype,))
    return select(backend, x, "few").linear(x, weight, bias)


_forward = Operator(
    "linear",
    "Tensor x, Tensor weight, Tensor? bias, str backend",
    None,
    "Tensor",
    _run,
    lambda x, weight, *_: x.new_empty((*x.shape[:-1], weight.shape[0])),
)
