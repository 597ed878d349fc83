"""The rotary embedding of queries and keys."""

from typing import Any

from torch import Tensor

from hmc_kernels._backends import select
from hmc_kernels._layout import empty_heads
from hmc_kernels._ops.operator import Operator


def fits(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether these are q [B, N, S, D], k [B, M, S, D] and cos, sin [B or 1, S, R], with even R <= D."""
    if not (q.ndim == k.ndim == 4 and cos.ndim == 3 and q.dtype == k.dtype == cos.dtype == sin.dtype):
        return False
    (batch, _, positions, width), (tables, length, rotated) = q.shape, cos.shape
    return (
        k.shape[0] == batch
        and k.shape[2:] == (positions, width)
        and sin.shape == cos.shape
        and (tables == 1 or tables == batch)  # `in` would fix a symbolic size
        and length == positions
        and rotated % 2 == 0
        and rotated <= width
        and q.device == k.device == cos.device == sin.device
    )


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """x * cos + rotate_half(x) * sin on the first R values of each head. Gradients reach q and k only."""
    q, k = _forward(q, k, cos, sin, False, backend)
    return q, k


def _run(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, transposed: bool, backend: str
) -> tuple[Tensor, Tensor]:
    if not fits(q, k, cos, sin):
        found = ", ".join(f"{list(t.shape)} {t.dtype} on {t.device}" for t in (q, k, cos, sin))
        raise ValueError(f"q, k, cos and sin do not fit each other: {found}")
    outputs = empty_heads(q), empty_heads(k)
    select(backend, q).rotary(q, k, cos, sin, transposed, *outputs)
    return outputs


def _save(ctx: Any, outputs: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *settings: Any) -> None:
    ctx.save_for_backward(cos, sin)
    ctx.transposed, ctx.backend = settings


_forward = Operator(
    "rotary",
    "Tensor q, Tensor k, Tensor cos, Tensor sin, bool transposed, str backend",
    None,
    "(Tensor, Tensor)",
    _run,
    lambda q, k, *_: (empty_heads(q), empty_heads(k)),
)
# The map is linear, so its backward is its transpose.
_forward.register_autograd(
    _save, lambda ctx, *grads: tuple(_forward(*grads, *ctx.saved_tensors, not ctx.transposed, ctx.backend))
)
