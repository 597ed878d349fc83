"""The experts: the reference's steps on rows that torch_npu sorts and multiplies, with no wait."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._ascend import products
from hmc_kernels._ascend.recipes import Recipe, is_half, not_empty, unless
from hmc_kernels._ascend.runtime import Npu
from hmc_kernels._ascend.scales import operand, store, unfit
from hmc_kernels._layout import is_transposed
from hmc_kernels._options import Activation
from hmc_kernels._packed import Packed
from hmc_kernels._reference.common import check_ids
from hmc_kernels._reference.moe_ffn import moe_ffn, moe_ffn_backward
from hmc_kernels._reference.rows import Rows

_NEEDS = ("npu_moe_token_permute", "npu_grouped_matmul")
_SWIGLU = Activation()


class NpuRows(Rows):
    """Only the device knows how many slots are used. So every slot has a row: the unused ones come last, hold
    zeros, and count to the last expert, since the groups must cover all rows.

    The operator that sorts also spreads a tensor. That is `first`, whose rows wait until asked for.
    """

    def __init__(self, npu: Npu, first: Tensor, indices: Tensor, experts: int, mxfp8: bool) -> None:
        check_ids("expert id", indices, experts, unused=True)
        self._npu, self.experts, self.mxfp8, self.count = npu, experts, mxfp8, indices.numel()
        self.indices = indices.clamp(0, experts).int().contiguous()
        rows, self._places = npu.npu_moe_token_permute(first.contiguous(), self.indices)
        self._waiting = {id(first): rows}
        ids, numbers = self.indices.flatten().long(), torch.arange(self.count, device=first.device)
        self.slot = torch.empty_like(numbers).scatter_(0, self._places.long(), numbers)
        self.expert, self.token = ids[self.slot], self.slot // indices.shape[1]
        self._unused = (self.expert == experts)[:, None]
        counts = ids.new_zeros(experts).scatter_add_(0, ids.clamp(max=experts - 1), torch.ones_like(ids))
        self.ends = counts.cumsum(0)

    def spread(self, x: Tensor) -> Tensor:
        rows = self._waiting.pop(id(x), None)
        return (super().spread(x) if rows is None else rows).masked_fill_(self._unused, 0)

    def of_slot(self, weights: Tensor) -> Tensor:
        return super().of_slot(weights).masked_fill_(self._unused, 0)

    def of_expert(self, bias: Tensor) -> Tensor:
        return super().of_expert(functional.pad(bias, (0, 0, 0, 1)))

    def by_slot(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._places).unflatten(0, self.indices.shape)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        weights = weights.float().masked_fill(self.indices == self.experts, 0).contiguous()
        return self._npu.npu_moe_token_unpermute(rows, self._places, weights)

    def sum_by_token(self, rows: Tensor, out: Tensor) -> None:
        out.copy_(self._npu.npu_moe_token_permute_grad(out, rows, self.indices, self._places))

    def sum_by_expert(self, rows: Tensor, out: Tensor) -> None:
        totals = rows.new_zeros(self.experts + 1, rows.shape[1], dtype=torch.float32)
        out.copy_(totals.index_add_(0, self.expert, rows.float())[:-1])

    def activate(self, projected: Tensor, activation: Activation) -> Tensor:
        npu, projected = self._npu, projected.contiguous()
        if activation == _SWIGLU and not npu.lacks("npu_swiglu"):
            return npu.npu_swiglu(projected)
        capped = activation.gate_cap or activation.up_cap or activation.limit_after
        if activation.function != "silu" or not activation.limit or capped or npu.lacks("npu_clipped_swiglu"):
            return super().activate(projected, activation)
        return npu.npu_clipped_swiglu(
            projected,
            alpha=activation.alpha,
            limit=activation.limit,
            bias=activation.up_offset,
            interleaved=activation.interleaved,
        )

    def activate_backward(self, grad: Tensor, projected: Tensor, activation: Activation) -> Tensor:
        if activation == _SWIGLU and not self._npu.lacks("npu_swiglu_backward"):
            return self._npu.npu_swiglu_backward(grad, projected.contiguous())
        return super().activate_backward(grad, projected, activation)

    def keep(self, rows: Tensor, kept: Tensor | Packed) -> None:
        if isinstance(kept, Packed):
            store(products.quantize(self._npu, rows, -1), -1, kept)
        else:
            kept.copy_(rows)

    def multiply(self, rows: Tensor, stack: Tensor | Packed) -> Tensor:
        npu, dtype = self._npu, rows.dtype
        if isinstance(stack, Tensor) and not self.mxfp8:
            stack = stack if stack.mT.is_contiguous() else stack.contiguous()
            return products.multiply_groups(npu, rows.contiguous(), stack.to(dtype), self.ends, dtype)
        if isinstance(stack, Tensor):
            right = products.quantize_weight(npu, stack)
        else:
            right = operand(stack, -2, as_it_lies=True)
        if self.mxfp8:
            return products.multiply_groups(npu, products.quantize(npu, rows, -1), right, self.ends, dtype)
        return products.in_two_terms(
            npu, rows, lambda terms: products.multiply_groups(npu, terms, right, 2 * self.ends, dtype)
        )

    def outer(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        if is_transposed(out):
            left, right, out = right, left, out.mT
        one, other = (
            products.quantize_groups(self._npu, side, self.ends) if self.mxfp8 else side.contiguous()
            for side in (left, right)
        )
        out.copy_(products.outer_groups(self._npu, one, other, self.ends, left.dtype))


def _stack_limit(npu: Npu, x: Tensor, stack: Tensor | Packed, axis: int, mxfp8: bool) -> str | None:
    if isinstance(stack, Tensor):
        return products.unquantizable(stack, axis) if mxfp8 else None
    exact = None if mxfp8 else unless(products.is_bfloat16(x))
    return npu.lacks(*products.LINEAR) or unfit(stack, axis) or exact


def _limit(npu: Npu, axis: int, x: Tensor, indices: Tensor, _: Tensor, *args: Any) -> str | None:
    """`axis` is that of the stacks which this pass contracts."""
    gate_up, down, _, _, _, mxfp8 = args[:6]
    if mxfp8 and (reason := npu.lacks(*products.LINEAR, *products.GROUPED) or unless(is_half(x))):
        return reason
    return (
        unless(
            not_empty(x, indices),
            (gate_up.shape[0] <= products.MOST_GROUPS, "torch_npu's products take at most 1024 experts"),
            products.fits(*gate_up.shape[1:]),
            (indices.shape[1] <= 512, "torch_npu combines at most 512 experts for a token"),
            (indices.numel() < 16777215, "torch_npu sorts fewer than 16777215 slots"),
        )
        or _stack_limit(npu, x, gate_up, axis, mxfp8)
        or _stack_limit(npu, x, down, axis, mxfp8)
    )


def _moe_ffn(npu: Npu, x: Tensor, *args: Any) -> Tensor:
    return moe_ffn(x, *args, sort=functools.partial(NpuRows, npu, x))  # type: ignore[misc]


def _moe_ffn_backward(npu: Npu, grad: Tensor, *args: Any) -> None:
    moe_ffn_backward(grad, *args, sort=functools.partial(NpuRows, npu, grad))  # type: ignore[misc]


RECIPES = {
    "moe_ffn": Recipe(
        (*_NEEDS, "npu_moe_token_unpermute"), _moe_ffn, lambda npu, *args: _limit(npu, -1, *args)
    ),
    "moe_ffn_backward": Recipe(
        (*_NEEDS, "npu_moe_token_permute_grad"),
        _moe_ffn_backward,
        lambda npu, grad, kept, *args: _limit(npu, -2, *args),
    ),
}
