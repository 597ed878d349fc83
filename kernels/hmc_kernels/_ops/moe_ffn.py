"""The mixture-of-experts feed-forward operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends import check_backend, matmul_size, select
from hmc_kernels._layout import empty_gradient
from hmc_kernels._ops.checks import FLOATS, INTEGERS, check, check_rank, check_type
from hmc_kernels._ops.operator import Operator, compute_dtype, needs_gradient
from hmc_kernels._options import Activation

SWIGLU = Activation()


def moe_ffn(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = SWIGLU,
    backend: str = "auto",
) -> Tensor:
    """Run each token through its experts, and sum the weighted results.

    x [T, H], indices and weights [T, K], gate_up [E, 2I, H], down [E, H, I] -> [T, H] in x's dtype.
    The optional biases are [E, 2I] and [E, H]. An activation without a gate has I in place of 2I.

    The stacks have x's dtype or float32, and may be transposed views: they are read where they lie. Under
    autocast, float32 stacks are multiplied in the autocast dtype. A token may name an expert twice. An index
    of E marks an unused slot, which adds nothing and gets a zero gradient, as does an expert with no tokens.
    T may be 0. Backward keeps the inputs and the projected rows [T * K, 2I].
    """
    check_backend(backend)
    check_type("activation", activation, Activation)
    check_rank("x", x, "T, H")
    check_rank("gate_up", gate_up, "E, 2I, H")
    dtype = compute_dtype(x, gate_up)
    operands = (
        x if dtype == x.dtype else x.to(dtype),
        indices,
        weights,
        gate_up,
        down,
        gate_up_bias,
        down_bias,
    )
    _check(*operands, activation)
    y, _ = _forward(*operands, needs_gradient(*operands), backend, activation)
    return y if dtype == x.dtype else y.to(x.dtype)


def _check(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
) -> None:
    stored = (x.dtype, torch.float32)
    check_rank("indices", indices, "T, K", INTEGERS)
    check_rank("down", down, "E, H, I", stored)
    (tokens, hidden), top_k, (experts, _, width) = x.shape, indices.shape[1], down.shape
    if 0 in (hidden, top_k, experts, width):
        raise ValueError(f"only T may be 0, but H, K, E, I are {hidden}, {top_k}, {experts}, {width}")
    projected, letters = activation._inputs * width, "2I" if activation._inputs == 2 else "I"
    check("indices", indices, "T, K", (tokens, top_k), x, INTEGERS)
    check("weights", weights, "T, K", (tokens, top_k), x, FLOATS if x.dtype == torch.float64 else FLOATS[:3])
    check("down", down, "E, H, I", (experts, hidden, width), x, stored)
    check("gate_up", gate_up, f"E, {letters}, H", (experts, projected, hidden), x, stored)
    if gate_up_bias is not None:
        check("gate_up_bias", gate_up_bias, f"E, {letters}", (experts, projected), x, stored)
    if down_bias is not None:
        check("down_bias", down_bias, "E, H", (experts, hidden), x, stored)


def _run(x: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *operands, backend, activation = args
    chosen = select(backend, x, matmul_size(indices.numel(), gate_up.shape[0]))
    return chosen.moe_ffn(x, indices, weights, gate_up, *operands, activation)


def _fake(x: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    keep = args[-3]
    return x.new_empty(x.shape), x.new_empty(indices.numel() if keep else 0, gate_up.shape[1])


def _run_backward(grad: Tensor, projected: Tensor, *args: Any) -> list[Tensor]:
    *operands, wanted, backend, activation = args
    _check(*operands, activation)  # type: ignore[call-arg]  # parameters can be replaced between the two passes
    x, indices, _, gate_up = operands[:4]
    check("the kept rows", projected, "T * K, 2I", (indices.numel(), gate_up.shape[1]), x, (x.dtype,))
    chosen = select(backend, x, matmul_size(indices.numel(), gate_up.shape[0]))
    grads = _empty_gradients(operands, wanted, chosen.new_empty)
    chosen.moe_ffn_backward(grad, projected, *operands, activation, grads)
    return [tensor for tensor in grads if tensor is not None]


def _fake_backward(grad: Tensor, projected: Tensor, *args: Any) -> list[Tensor]:
    *operands, wanted, _, _ = args
    return [tensor for tensor in _empty_gradients(operands, wanted, Tensor.new_empty) if tensor is not None]


def _empty_gradients(
    operands: list[Tensor], wanted: list[bool], new_empty: Callable[..., Tensor]
) -> list[Tensor | None]:
    return [
        None
        if not needed
        else empty_gradient(tensor, new_empty)
        if tensor.ndim == 3
        else tensor.new_empty(tensor.shape)
        for tensor, needed in zip(operands, wanted, strict=True)
    ]


def _save(ctx: Any, outputs: tuple[Tensor, Tensor], *args: Any) -> None:
    *operands, _, backend, activation = args
    ctx.mark_non_differentiable(outputs[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(outputs[1], *operands)
    ctx.settings = (backend, activation)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return ()
    projected, *operands = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[: len(operands)])
    grads = iter(_backward(grad, projected, *operands, wanted, *ctx.settings))
    return tuple(next(grads) if needed else None for needed in wanted)


_OPERANDS = (
    "Tensor x, Tensor indices, Tensor weights, Tensor gate_up, Tensor down, "
    "Tensor? gate_up_bias, Tensor? down_bias"
)
_forward = Operator(
    "moe_ffn", f"{_OPERANDS}, bool keep, str backend", Activation, "(Tensor, Tensor)", _run, _fake
)
_backward = Operator(
    "moe_ffn_backward",
    f"Tensor grad, Tensor projected, {_OPERANDS}, bool[] wanted, str backend",
    Activation,
    "Tensor[]",
    _run_backward,
    _fake_backward,
)
_forward.register_autograd(_save, _differentiate)
