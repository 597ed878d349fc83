"""The mixture-of-experts feed-forward, forward and backward. A backend may bring its own kind of `Rows`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hmc_kernels._low_rank import LowRank, Updates
from hmc_kernels._options import Activation
from hmc_kernels._packed import Packed
from hmc_kernels._reference.common import widened
from hmc_kernels._reference.quantize import values
from hmc_kernels._reference.rows import Rows

Sorter = Callable[[Tensor, int, bool], Rows]


def _project(
    rows: Rows, x: Tensor, stack: Tensor | Packed, bias: Tensor | None, update: LowRank | None
) -> Tensor:
    """Fills the update's narrow rows, if backward will need them."""
    out = rows.multiply(x, stack.mT)
    if bias is not None:
        out.add_(rows.of_expert(bias))
    if update is None:
        return out
    narrow = rows.exact().multiply(x, update.inward.mT).mul_(update.scale)
    if update.narrow is not None:
        rows.keep(narrow, update.narrow)
    return out.add_(rows.exact().multiply(narrow, update.outward))


def _update_backward(
    rows: Rows, update: Any, grad: Tensor, x: Tensor, weight: Tensor | int, grads: list[Tensor | None]
) -> Tensor:
    """Fills the factors' `grads`, to which each row counts `weight` times. Returns its gradient for x."""
    rows = rows.exact()
    narrow = rows.multiply(grad, update.outward.mT).mul_(update.scale)
    sides = ((narrow, x), (update.narrow[: rows.count], grad))
    for (left, right), target in zip(sides, grads, strict=True):
        if target is not None:
            rows.outer((left * weight).to(x.dtype), right, dense := target.new_empty(target.shape))
            target.copy_(dense)
    return rows.multiply(narrow, update.inward)


def moe_ffn(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor | Packed,
    down: Tensor | Packed,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    updates: Updates,
    mxfp8: bool,
    kept: Tensor | Packed | None,
    activation: Activation,
    sort: Sorter = Rows,
) -> Tensor:
    """Fills `kept` with the projected rows, if backward will need them."""
    rows = sort(indices, gate_up.shape[0], mxfp8)
    projected = _project(rows, rows.spread(x), gate_up, gate_up_bias, updates[0])
    if kept is not None:
        rows.keep(projected, kept)
    outputs = _project(rows, rows.activate(projected, activation), down, down_bias, updates[1])
    return rows.combine(outputs, weights)


def moe_ffn_backward(
    grad: Tensor,
    kept: Tensor | Packed,
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor | Packed,
    down: Tensor | Packed,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    updates: Updates,
    mxfp8: bool,
    activation: Activation,
    grads: list[Tensor | None],
    sort: Sorter = Rows,
) -> None:
    """Fills `grads`, which has a tensor or None for each operand from `x` on, and each factor."""
    grad_x, _, grad_weights, grad_gate_up, grad_down, grad_gate_up_bias, grad_down_bias = grads[:7]
    rows = sort(indices, gate_up.shape[0], mxfp8)
    grad, weight = rows.spread(grad), rows.of_slot(weights)
    projected = (values(kept, x.dtype) if isinstance(kept, Packed) else kept)[: rows.count]
    activated = rows.activate(projected, activation)
    unweighted = rows.multiply(grad, down)
    if updates[1] is not None:
        unweighted += _update_backward(rows, updates[1], grad, activated, weight, grads[9:])
    if grad_weights is not None:
        dots = (widened(unweighted) * activated).sum(1, keepdim=True)
        if down_bias is not None:
            dots += (widened(grad) * rows.of_expert(down_bias)).sum(1, keepdim=True)
        grad_weights.copy_(rows.by_slot(dots)[..., 0])
    if grad_down is not None:
        rows.outer(grad, activated.mul_(weight), grad_down)
    if grad_down_bias is not None:
        rows.sum_by_expert(widened(grad) * weight, grad_down_bias)
    del grad, activated
    grad_projected = rows.activate_backward(unweighted.mul_(weight), projected, activation)
    if grad_gate_up is not None:
        rows.outer(grad_projected, rows.spread(x), grad_gate_up)
    if grad_gate_up_bias is not None:
        rows.sum_by_expert(grad_projected, grad_gate_up_bias)
    extra = None
    if updates[0] is not None:
        extra = _update_backward(rows, updates[0], grad_projected, rows.spread(x), 1, grads[7:9])
    if grad_x is not None:
        inputs = rows.multiply(grad_projected, gate_up)
        rows.sum_by_token(inputs if extra is None else inputs.add_(extra), grad_x)
