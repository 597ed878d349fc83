"""The rows of a call of the experts, and their products. A row is one (token, slot) pair."""

import copy
import itertools
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._compat import grouped_mm
from hmc_kernels._core.decode import values
from hmc_kernels._core.lora import LoRAGradients, LoRAWeights
from hmc_kernels._core.quantized import QuantizedWeight, Weight
from hmc_kernels._core.strides import is_transposed
from hmc_kernels._options import Activation
from hmc_kernels._reference.activation import activate, activate_backward
from hmc_kernels._reference.common import argsort_ids, check_ids, widened
from hmc_kernels._reference.quantize import int8_input, quantize_into, rounded


def _has_grouped_kernel(rows: Tensor) -> bool:
    """Elsewhere torch's grouped matmul is a loop like ours, which does not skip idle experts."""
    return (
        rows.is_cuda
        and rows.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)
    )


class Rows:
    """The used slots, stably sorted by expert. Building it waits for the device once.

    With `mxfp8`, its products round both operands along the contracted axis, one expert at a time.
    """

    def __init__(self, indices: Tensor, experts: int, mxfp8: bool) -> None:
        self.indices, self.experts, self.mxfp8 = indices, experts, mxfp8
        order = argsort_ids(indices.flatten())
        ids = indices.flatten()[order]
        edges = torch.searchsorted(ids, torch.arange(experts + 2, device=ids.device, dtype=ids.dtype))
        starts = edges.tolist()
        if starts[0] > 0 or starts[-1] < len(ids):
            check_ids("expert id", indices.cpu(), experts, unused=True)
        self.count = starts[experts]
        self.spans = [slice(*span) for span in itertools.pairwise(starts[:-1])]
        self.ends = edges[1:-1].int()
        self.expert, self.slot = ids[: self.count], order[: self.count]
        self.token = self.slot // indices.shape[1]

    def exact(self) -> Self:
        """The same rows, for products that are not rounded to MXFP8."""
        rows = copy.copy(self)
        rows.mxfp8 = False
        return rows

    def spread(self, x: Tensor) -> Tensor:
        """[T, N] -> [R, N]"""
        return x.index_select(0, self.token)

    def of_slot(self, weights: Tensor) -> Tensor:
        """[T, K] -> [R, 1]"""
        return weights.flatten()[self.slot, None]

    def of_expert(self, bias: Tensor) -> Tensor:
        """[E, N] -> [R, N]"""
        return bias[self.expert]

    def by_slot(self, rows: Tensor) -> Tensor:
        """[R, N] -> [T, K, N], with zeros in the unused slots."""
        slots = self.indices.numel()
        allocate = rows.new_empty if self.count == slots else rows.new_zeros
        return allocate(slots, rows.shape[1]).index_copy_(0, self.slot, rows).unflatten(0, self.indices.shape)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """The sum of each token's rows under its weights, rounded once."""
        outputs = self.by_slot(rows)
        if self.count < self.indices.numel():
            weights = weights.masked_fill(self.indices == self.experts, 0)
        y = widened(rows.new_zeros(len(outputs), rows.shape[1]))
        for output, weight in zip(outputs.unbind(1), weights.to(y.dtype)[..., None].unbind(1), strict=True):
            y.addcmul_(output, weight)
        return y.to(rows.dtype)

    def sum_by_token(self, rows: Tensor, out: Tensor) -> None:
        torch.sum(self.by_slot(rows), 1, out=out)

    def sum_by_expert(self, rows: Tensor, out: Tensor) -> None:
        rows = widened(rows)
        out.copy_(rows.new_zeros(out.shape).index_add_(0, self.expert, rows))

    def activate(self, projected: Tensor, activation: Activation) -> Tensor:
        return activate(projected, activation)

    def activate_backward(self, grad: Tensor, projected: Tensor, activation: Activation) -> Tensor:
        return activate_backward(grad, projected, activation)

    def save(self, rows: Tensor, saved: Weight) -> None:
        """`saved` has a row for every slot, and those of the unused ones are zero."""
        if isinstance(saved, QuantizedWeight):
            quantize_into(saved, functional.pad(rows, (0, 0, 0, self.indices.numel() - self.count)))
        else:
            saved[: self.count], saved[self.count :] = rows, 0

    def project(
        self,
        x: Tensor,
        stack: Weight,
        bias: Tensor | None,
        adapter: LoRAWeights | None,
        lora_hidden: Tensor | None,
        int8_activations: bool = False,
    ) -> Tensor:
        """Fills `lora_hidden`, if backward will need it."""
        out = self.multiply_int8(x, stack) if int8_activations else self.multiply(x, stack.mT)
        if bias is not None:
            out.add_(self.of_expert(bias))
        if adapter is None:
            return out
        hidden = self.exact().multiply(x, adapter.lora_a.mT).mul_(adapter.scale)
        if lora_hidden is not None:
            self.save(hidden, lora_hidden)
        return out.add_(self.exact().multiply(hidden, adapter.lora_b))

    def adapter_backward(
        self,
        adapter: LoRAWeights,
        lora_hidden: Tensor | None,
        grad: Tensor,
        x: Tensor,
        weight: Tensor | int,
        out: LoRAGradients,
    ) -> Tensor:
        """Fills `out`, to which each row counts `weight` times. Returns the adapter's gradient for x."""
        assert lora_hidden is not None
        rows = self.exact()
        grad_hidden = rows.multiply(grad, adapter.lora_b.mT).mul_(adapter.scale)
        for left, right, target in (
            (grad_hidden, x, out.lora_a),
            (lora_hidden[: rows.count], grad, out.lora_b),
        ):
            if target is not None:
                rows.outer((left * weight).to(x.dtype), right, dense := target.new_empty(target.shape))
                target.copy_(dense)
        return rows.multiply(grad_hidden, adapter.lora_a)

    def _is_grouped(self, rows: Tensor, stack: Tensor) -> bool:
        dense = stack.is_contiguous() or stack.mT.is_contiguous()
        aligned = stack.shape[1] % 8 == 0 and stack.shape[2] % 8 == 0 and stack.storage_offset() % 8 == 0
        return self.count > 0 and dense and aligned and not self.mxfp8 and _has_grouped_kernel(rows)

    def _matrix(self, matrix: Weight, dtype: torch.dtype) -> Tensor:
        if isinstance(matrix, QuantizedWeight):
            return values(matrix, dtype)
        return (rounded(matrix, columnwise=True) if self.mxfp8 else matrix).to(dtype)

    def multiply(self, rows: Tensor, stack: Weight) -> Tensor:
        """rows [R, M] times each one's matrix of stack [E, M, N]."""
        if self.mxfp8:
            rows = rounded(rows)
        if isinstance(stack, Tensor) and self._is_grouped(rows, stack):
            return grouped_mm(rows, stack.to(rows.dtype), self.ends)
        out = rows.new_empty(self.count, stack.shape[2])
        for expert, span in enumerate(self.spans):
            if span.start < span.stop:
                torch.mm(rows[span], self._matrix(stack[expert], rows.dtype), out=out[span])
        return out

    def multiply_int8(self, rows: Tensor, stack: Weight) -> Tensor:
        """rows [R, N] in 8 bits, times the transpose of each one's matrix of stack [E, M, N]."""
        return self.multiply(int8_input(rows, stack), stack.mT)

    def outer(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        """out[e] = the sum over expert e's rows of the outer product of left [R, M] and right [R, N]."""
        if is_transposed(out):
            left, right, out = right, left, out.mT
        if self._is_grouped(left, out):
            out.copy_(grouped_mm(left.T, right, self.ends))
            return
        for target, span in zip(out, self.spans, strict=True):
            same = out.dtype == left.dtype
            one, other = (self._matrix(side[span], side.dtype) for side in (left, right))
            product = torch.mm(one.T, other, out=target if same else left.new_empty(target.shape))
            if not same:
                target.copy_(product)
