"""The RMSNorm operator."""

from typing import Any

from torch import Tensor

from hmc_kernels._backends import select
from hmc_kernels._ops.checks import check
from hmc_kernels._ops.operator import Operator
from hmc_kernels._options import Norm


def rms_norm(x: Tensor, weight: Tensor, norm: Norm, *, backend: str = "auto") -> Tensor:
    """x [..., H], weight [H] -> [..., H]. Backward keeps only the inputs."""
    return _forward(x, weight, backend, norm)


def _run(x: Tensor, weight: Tensor, backend: str, norm: Norm) -> Tensor:
    check("weight", weight, "H", x.shape[-1:], x)
    return select(backend, x).rms_norm(x, weight, norm)


def _run_backward(grad: Tensor, x: Tensor, weight: Tensor, backend: str, norm: Norm) -> tuple[Tensor, Tensor]:
    check("weight", weight, "H", x.shape[-1:], x)
    return select(backend, x).rms_norm_backward(grad, x, weight, norm)


def _save(ctx: Any, output: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> None:
    ctx.save_for_backward(x, weight)
    ctx.settings = settings


_forward = Operator(
    "rms_norm",
    "Tensor x, Tensor weight, str backend",
    Norm,
    "Tensor",
    _run,
    lambda x, weight, _, norm: x.new_empty(x.shape, dtype=norm._output_dtype(x, weight)),
)
_backward = Operator(
    "rms_norm_backward",
    "Tensor grad, Tensor x, Tensor weight, str backend",
    Norm,
    "(Tensor, Tensor)",
    _run_backward,
    lambda grad, x, weight, *_: (x.new_empty(x.shape), weight.new_empty(weight.shape)),
)
_forward.register_autograd(_save, lambda ctx, grad: tuple(_backward(grad, *ctx.saved_tensors, *ctx.settings)))
