"""The mixture-of-experts feed-forward, forward and backward. A row is one (token, slot) pair."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._layout import is_transposed
from hmc_kernels._low_rank import LowRank, Updates
from hmc_kernels._options import Activation
from hmc_kernels._packed import Packed
from hmc_kernels._reference.activation import activate, activate_backward
from hmc_kernels._reference.common import check_ids, widened
from hmc_kernels._reference.quantize import quantize, rounded, values


def _has_grouped_kernel(rows: Tensor) -> bool:
    """Elsewhere torch's grouped matmul is a loop like ours, which does not skip idle experts."""
    return (
        rows.is_cuda
        and rows.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)
    )


class _Rows:
    """The used slots, stably sorted by expert. Building it waits for the device once.

    With `mxfp8`, its products round both operands along the contracted axis, one expert at a time.
    """

    def __init__(self, indices: Tensor, experts: int, mxfp8: bool) -> None:
        self.shape, self.mxfp8 = indices.shape, mxfp8
        ids, order = indices.flatten().sort(stable=True)
        edges = torch.searchsorted(ids, torch.arange(experts + 2, device=ids.device, dtype=ids.dtype))
        starts = edges.tolist()
        if starts[0] > 0 or starts[-1] < len(ids):
            check_ids("expert id", indices, experts, unused=True)
        self.count = starts[experts]
        self.spans = [slice(*span) for span in itertools.pairwise(starts[:-1])]
        self.ends = edges[1:-1].int()
        self.expert, self.slot = ids[: self.count], order[: self.count]
        self.token = self.slot // indices.shape[1]

    def _is_grouped(self, rows: Tensor, stack: Tensor) -> bool:
        dense = stack.is_contiguous() or stack.mT.is_contiguous()
        aligned = stack.shape[1] % 8 == 0 and stack.shape[2] % 8 == 0 and stack.storage_offset() % 8 == 0
        return self.count > 0 and dense and aligned and not self.mxfp8 and _has_grouped_kernel(rows)

    def _matrix(self, matrix: Tensor | Packed, dtype: torch.dtype) -> Tensor:
        if isinstance(matrix, Packed):
            return values(matrix, dtype)
        return (rounded(matrix, columnwise=True) if self.mxfp8 else matrix).to(dtype)

    def multiply(self, rows: Tensor, stack: Tensor | Packed, bias: Tensor | None = None) -> Tensor:
        """rows [R, M] times each one's matrix of stack [E, M, N], plus its row of bias [E, N]."""
        if self.mxfp8:
            rows = rounded(rows)
        if isinstance(stack, Tensor) and self._is_grouped(rows, stack):
            out = functional.grouped_mm(rows, stack.to(rows.dtype), offs=self.ends)
        else:
            out = rows.new_empty(self.count, stack.shape[2])
            for expert, span in enumerate(self.spans):
                if span.start < span.stop:
                    torch.mm(rows[span], self._matrix(stack[expert], rows.dtype), out=out[span])
        return out if bias is None else out.add_(bias[self.expert])

    def outer(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        """out[e] = the sum over expert e's rows of the outer product of left [R, M] and right [R, N]."""
        if is_transposed(out):
            left, right, out = right, left, out.mT
        if self._is_grouped(left, out):
            out.copy_(functional.grouped_mm(left.T, right, offs=self.ends))
            return
        for target, span in zip(out, self.spans, strict=True):
            same = out.dtype == left.dtype
            one, other = (self._matrix(side[span], side.dtype) for side in (left, right))
            product = torch.mm(one.T, other, out=target if same else left.new_empty(target.shape))
            if not same:
                target.copy_(product)

    def exact(self) -> "_Rows":
        """The same rows, for products that are not rounded to MXFP8."""
        rows = copy.copy(self)
        rows.mxfp8 = False
        return rows

    def sum_by_expert(self, rows: Tensor, out: Tensor) -> None:
        rows = widened(rows)
        out.copy_(rows.new_zeros(out.shape).index_add_(0, self.expert, rows))

    def by_slot(self, rows: Tensor) -> Tensor:
        """[R, N] -> [T, K, N], with zeros in the unused slots."""
        allocate = rows.new_empty if self.count == self.shape.numel() else rows.new_zeros
        out = allocate(self.shape.numel(), rows.shape[1]).index_copy_(0, self.slot, rows)
        return out.unflatten(0, self.shape)


def _project(
    rows: _Rows, x: Tensor, stack: Tensor | Packed, bias: Tensor | None, update: LowRank | None
) -> Tensor:
    """Fills the update's narrow rows, if backward will need them."""
    out = rows.multiply(x, stack.mT, bias)
    if update is None:
        return out
    narrow = rows.exact().multiply(x, update.inward.mT).mul_(update.scale)
    if update.narrow is not None:
        update.narrow[: rows.count], update.narrow[rows.count :] = narrow, 0
    return out.add_(rows.exact().multiply(narrow, update.outward))


def _update_backward(
    rows: _Rows, update: Any, grad: Tensor, x: Tensor, weight: Tensor | int, grads: list[Tensor | None]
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
) -> Tensor:
    """Fills `kept` with the projected rows, if backward will need them."""
    rows = _Rows(indices, gate_up.shape[0], mxfp8)
    projected = _project(rows, x.index_select(0, rows.token), gate_up, gate_up_bias, updates[0])
    outputs = rows.by_slot(_project(rows, activate(projected, activation), down, down_bias, updates[1]))
    if unused := indices.numel() - rows.count:
        weights = weights.masked_fill(indices == gate_up.shape[0], 0)
    y = widened(x.new_zeros(x.shape))
    for output, weight in zip(outputs.unbind(1), weights.to(y.dtype)[..., None].unbind(1), strict=True):
        y.addcmul_(output, weight)
    if isinstance(kept, Packed):
        quantize(functional.pad(projected, (0, 0, 0, unused)), None, True, kept, None)
    elif kept is not None:
        kept[: rows.count], kept[rows.count :] = projected, 0
    return y.to(x.dtype)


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
) -> None:
    """Fills `grads`, which has a tensor or None for each operand from `x` on, and each factor."""
    grad_x, _, grad_weights, grad_gate_up, grad_down, grad_gate_up_bias, grad_down_bias = grads[:7]
    rows = _Rows(indices, gate_up.shape[0], mxfp8)
    projected = values(kept, x.dtype) if isinstance(kept, Packed) else kept
    projected, weight = projected[: rows.count], weights.flatten()[rows.slot, None]
    activated = activate(projected, activation)
    grad = grad.index_select(0, rows.token)
    unweighted = rows.multiply(grad, down)
    if updates[1] is not None:
        unweighted += _update_backward(rows, updates[1], grad, activated, weight, grads[9:])
    if grad_weights is not None:
        dots = (widened(unweighted) * activated).sum(1, keepdim=True)
        if down_bias is not None:
            dots += (widened(grad) * down_bias[rows.expert]).sum(1, keepdim=True)
        grad_weights.copy_(rows.by_slot(dots)[..., 0])
    if grad_down is not None:
        rows.outer(grad, activated.mul_(weight), grad_down)
    if grad_down_bias is not None:
        rows.sum_by_expert(widened(grad) * weight, grad_down_bias)
    del grad, activated
    grad_projected = activate_backward(unweighted.mul_(weight), projected, activation)
    if grad_gate_up is not None:
        rows.outer(grad_projected, x.index_select(0, rows.token), grad_gate_up)
    if grad_gate_up_bias is not None:
        rows.sum_by_expert(grad_projected, grad_gate_up_bias)
    extra = None
    if updates[0] is not None:
        extra = _update_backward(
            rows, updates[0], grad_projected, x.index_select(0, rows.token), 1, grads[7:9]
        )
    if grad_x is not None:
        inputs = rows.multiply(grad_projected, gate_up)
        torch.sum(rows.by_slot(inputs if extra is None else inputs.add_(extra)), 1, out=grad_x)
