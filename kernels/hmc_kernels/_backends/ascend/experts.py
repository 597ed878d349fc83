"""The experts: the reference's steps on rows that torch_npu sorts and multiplies, with no wait."""

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._backends.ascend import integers, products
from hmc_kernels._backends.ascend.common import NpuKernel, is_half, not_empty, unless
from hmc_kernels._backends.ascend.runtime import Npu
from hmc_kernels._backends.ascend.scales import operand, store, unsupported_operand
from hmc_kernels._core.kernel import Out
from hmc_kernels._core.quantized import QuantizedWeight, Weight
from hmc_kernels._core.strides import is_transposed
from hmc_kernels._ops.moe_ffn import SWIGLU, MoeCall, MoeFfn, MoeFfnBackward, MoeOutputs
from hmc_kernels._options import Activation
from hmc_kernels._reference.common import check_ids
from hmc_kernels._reference.rows import Rows

_NEEDS = ("npu_moe_token_permute", "npu_grouped_matmul")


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
        if activation == SWIGLU and not npu.lacks("npu_swiglu"):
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
        if activation == SWIGLU and not self._npu.lacks("npu_swiglu_backward"):
            return self._npu.npu_swiglu_backward(grad, projected.contiguous())
        return super().activate_backward(grad, projected, activation)

    def save(self, rows: Tensor, saved: Weight) -> None:
        if isinstance(saved, QuantizedWeight):
            store(products.quantize(self._npu, rows, -1), -1, saved)
        else:
            saved.copy_(rows)

    def _needed(self, stack: QuantizedWeight) -> tuple[QuantizedWeight, Tensor]:
        """Matrices and the ends of their rows. With fewer rows than experts, only each row's is converted."""
        if self.count >= self.experts:
            return stack, self.ends
        ends = torch.arange(1, self.count + 1, device=self.ends.device)
        return stack[self.expert.clamp(max=self.experts - 1)], ends

    def multiply_int8(self, rows: Tensor, stack: Weight) -> Tensor:
        if integers.is_integer(stack):
            return integers.multiply_int8(self._npu, rows, *self._needed(stack))
        return super().multiply_int8(rows, stack)

    def multiply(self, rows: Tensor, stack: Weight) -> Tensor:
        npu, dtype = self._npu, rows.dtype
        if integers.is_integer(stack):
            return integers.multiply(npu, rows, *self._needed(stack))
        if isinstance(stack, Tensor) and not self.mxfp8:
            stack = stack if stack.mT.is_contiguous() else stack.contiguous()
            return products.multiply_groups(npu, rows.contiguous(), stack.to(dtype), self.ends, dtype)
        if isinstance(stack, Tensor):
            right = products.quantize_weight(npu, stack)
        else:
            right = operand(stack, -2, keep_strides=True)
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


def _unsupported_stack(npu: Npu, call: MoeCall[Out], stack: Weight, axis: int) -> str | None:
    if isinstance(stack, Tensor):
        return products.unquantizable(stack, axis) if call.mxfp8 else None
    if integers.is_integer(stack) and not call.mxfp8:
        return integers.unsupported_reason(npu, call.x, stack, axis, call.int8_activations)
    inexact = None if call.mxfp8 else unless(products.is_bfloat16(call.x))
    return npu.lacks(*products.LINEAR) or unsupported_operand(stack, axis) or inexact


def _unsupported_reason(npu: Npu, call: MoeCall[Out], out: Out) -> str | None:
    x, indices, (experts, *sizes) = call.x, call.indices, call.gate_up.shape
    if call.mxfp8 and (reason := npu.lacks(*products.LINEAR, *products.GROUPED) or unless(is_half(x))):
        return reason
    contracted = -2 if isinstance(call, MoeFfnBackward) else -1
    return (
        unless(
            not_empty(x, indices),
            (experts <= products.MOST_GROUPS, "torch_npu's products take at most 1024 experts"),
            products.fits(*sizes),
            (indices.shape[1] <= 512, "torch_npu combines at most 512 experts for a token"),
            (indices.numel() < 16777215, "torch_npu sorts fewer than 16777215 slots"),
        )
        or _unsupported_stack(npu, call, call.gate_up, contracted)
        or _unsupported_stack(npu, call, call.down, contracted)
    )


def _run(npu: Npu, call: MoeCall[Out], out: Out) -> None:
    first = call.grad_y if isinstance(call, MoeFfnBackward) else call.x
    call.compute(NpuRows(npu, first, call.indices, call.down.shape[0], call.mxfp8), out)


class _RoundedByToken(Rows):
    def multiply_int8(self, rows: Tensor, stack: Weight) -> Tensor:
        return self.multiply(integers.rounded(rows, stack), stack.mT)


def _reference(call: MoeFfn, out: MoeOutputs) -> None:
    call.compute(_RoundedByToken(call.indices, call.down.shape[0], call.mxfp8), out)


KERNELS = (
    NpuKernel(
        MoeFfn, (*_NEEDS, "npu_moe_token_unpermute"), _run, _unsupported_reason, {"reference": _reference}
    ),
    NpuKernel(MoeFfnBackward, (*_NEEDS, "npu_moe_token_permute_grad"), _run, _unsupported_reason),
)
