"""DeepSeek-V4's rotary embedding, with the norm of each head that may come before it."""

from typing import Any

from torch import Tensor

from hmc_kernels._backends import select
from hmc_kernels._cpu.repeats import repeatable
from hmc_kernels._ops.checks import check, check_rank
from hmc_kernels._ops.operator import Operator, needs_gradient
from hmc_kernels._options import require


def pair_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    inverse: bool = False,
    epsilon: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """Turns neighbouring pairs in the last R values of each head, after an RMSNorm if there is an `epsilon`.

    x [B, S, N, D], cos and sin [B or 1, S, R]. Gradients reach x only, which is kept only for the norm.
    """
    if needs_gradient(cos, sin):
        raise NotImplementedError(
            "the fused rotary tables get no gradient: detach them, or patch with attention=False"
        )
    return _turn(x, cos, sin, inverse, epsilon, backend)


@repeatable
def _turn(*args: Any) -> Tensor:
    return _forward(*args)


def _run(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool, epsilon: float | None, backend: str) -> Tensor:
    check_rank("x", x, "B, S, N, D")
    check_rank("cos", cos, "B, S, R")
    shape = (1 if len(cos) == 1 else len(x), x.shape[1], cos.shape[2])
    check("cos", cos, "B, S, R", shape, x)
    check("sin", sin, "B, S, R", shape, x)
    require(
        shape[2] % 2 == 0 and shape[2] <= x.shape[3],
        f"cannot turn {shape[2]} of {x.shape[3]} values in pairs",
    )
    out = x.new_empty(x.shape)
    select(backend, x).pair_rotary(x, None, cos, sin, inverse, epsilon, out)
    return out


def _run_backward(grad: Tensor, x: Tensor | None, *args: Any) -> Tensor:
    out = grad.new_empty(grad.shape)
    select(args[-1], grad).pair_rotary(x, grad, *args[:-1], out)
    return out


def _save(ctx: Any, output: Tensor, x: Tensor, cos: Tensor, sin: Tensor, *settings: Any) -> None:
    ctx.save_for_backward(None if settings[1] is None else x, cos, sin)
    ctx.settings = settings


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


_TABLES = "Tensor cos, Tensor sin, bool inverse, float? epsilon, str backend"
_forward = Operator("pair_rotary", f"Tensor x, {_TABLES}", None, "Tensor", _run, _fake)
_backward = Operator(
    "pair_rotary_backward", f"Tensor grad, Tensor? x, {_TABLES}", None, "Tensor", _run_backward, _fake
)
_forward.register_autograd(_save, lambda ctx, grad: (_backward(grad, *ctx.saved_tensors, *ctx.settings),))
