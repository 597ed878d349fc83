"""Dense attention."""

from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends import matmul_size, select
from hmc_kernels._cpu.repeats import repeatable
from hmc_kernels._layout import empty_heads
from hmc_kernels._ops.checks import check, check_rank
from hmc_kernels._ops.operator import Operator
from hmc_kernels._options import require


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, causal: bool, scale: float, backend: str = "auto"
) -> Tensor:
    """softmax(scale * q kᵀ) v, as torch's `scaled_dot_product_attention` has it with grouped queries.

    q [B, N, Q, D], k [B, M, S, D], v [B, M, S, V] -> [B, N, Q, V], where M divides N. The bool `mask` is
    [B, Q, S], and `causal` lets query i see keys 0 to i. A query that sees nothing gives zeros.
    """
    return _attend(q, k, v, mask, causal, scale, backend)[0]


@repeatable
def _attend(*args: Any) -> tuple[Tensor, Tensor]:
    return _forward(*args)


def _run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *settings: Any) -> tuple[Tensor, Tensor]:
    check_rank("q", q, "B, N, Q, D")
    check_rank("v", v, "B, M, S, V")
    (batch, heads, queries, width), (_, key_heads, keys, value_width) = q.shape, v.shape
    check("k", k, "B, M, S, D", (batch, key_heads, keys, width), q, (q.dtype,))
    check("v", v, "B, M, S, V", (batch, key_heads, keys, value_width), q, (q.dtype,))
    require(q.numel() and v.numel(), "attention needs at least one query and one key")
    require(heads % key_heads == 0, f"{heads} query heads do not split among {key_heads} key heads")
    if mask is not None:
        check("mask", mask, "B, Q, S", (batch, queries, keys), q, (torch.bool,))
    outputs = _empty_outputs(q, k, v)
    select(settings[-1], q, matmul_size(queries)).attention(q, k, v, mask, *settings[:-1], *outputs)
    return outputs


def _empty_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The result, and the log of each query's softmax sum."""
    log_sums = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
    return empty_heads(q, v.shape[3]), log_sums


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return empty_heads(q), empty_heads(k), empty_heads(v)


def _run_backward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    grads = _empty_gradients(*args)
    select(args[-1], args[0], matmul_size(args[0].shape[2])).attention_backward(*args[:-1], *grads)
    return grads


def _save(ctx: Any, outputs: tuple[Tensor, Tensor], *args: Any) -> None:
    ctx.mark_non_differentiable(outputs[1])
    ctx.save_for_backward(*args[:4], *outputs)
    ctx.settings = args[4:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    *operands, out, log_sums = ctx.saved_tensors
    causal, scale, backend = ctx.settings
    return tuple(_backward(*operands, causal, scale, out, log_sums, grad, backend))


_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float scale"
_forward = Operator("attention", f"{_INPUTS}, str backend", None, "(Tensor, Tensor)", _run, _empty_outputs)
_backward = Operator(
    "attention_backward",
    f"{_INPUTS}, Tensor out, Tensor log_sums, Tensor grad, str backend",
    None,
    "(Tensor, Tensor, Tensor)",
    _run_backward,
    _empty_gradients,
)
_forward.register_autograd(_save, _differentiate)
