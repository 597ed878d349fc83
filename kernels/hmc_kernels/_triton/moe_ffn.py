"""The experts. No shape depends on the routing and the host reads no value, so a CUDA graph can hold a layer.

Forward is four launches: sort, project and activate, project down, combine. A row is a (token, slot) pair.
"""

from typing import Any

import torch
from torch import Tensor

from hmc_kernels._device.kernels import Kernel
from hmc_kernels._low_rank import LowRank, Updates
from hmc_kernels._options import Activation
from hmc_kernels._packed import COLUMNWISE, Packed
from hmc_kernels._triton.dispatch import Rows, combine, sort, weights_gradient
from hmc_kernels._triton.outer import outer
from hmc_kernels._triton.product import Product, multiply
from hmc_kernels._triton.projection import project, project_backward
from hmc_kernels._triton.quantize import MOST_ROWS, dequantized, quantize, quantized


def _dense(factor: Tensor, dtype: torch.dtype) -> Tensor:
    """PEFT stores a factor with the experts innermost, where no two of a tile's values are neighbours."""
    return (
        factor
        if factor.dtype == dtype and factor.is_contiguous()
        else factor.new_empty(factor.shape, dtype=dtype).copy_(factor)
    )


def _terms(
    rows: Rows,
    x: Tensor,
    sources: Tensor | None,
    stack: Tensor | Packed,
    bias: Tensor | None,
    update: LowRank | None,
    mxfp8: bool,
) -> Product:
    """x[sources] through stack [E, outputs, inputs] and its update, whose narrow rows this fills."""
    narrow = factor = None
    if update is not None:
        narrow, factor = update.narrow, _dense(update.outward, x.dtype)
        if narrow is None:
            narrow = x.new_empty(len(rows.slots), factor.shape[1])
        inward = _dense(update.inward, x.dtype).mT
        multiply(narrow, Product(x, inward, sources), x.dtype, rows.ends, scale=float(update.scale))
    if mxfp8 and isinstance(stack, Tensor):
        stack = quantized(stack)
    return Product(quantized(x) if mxfp8 else x, stack.mT, sources, bias, narrow, factor)


def _transposed(update: LowRank | None) -> LowRank | None:
    return update and LowRank(update.outward, update.inward, update.scale)


def _stack_gradient(
    out: Tensor, rows: Rows, sides: tuple[Tensor, Tensor], sources: tuple[Any, Any], mxfp8: bool
) -> None:
    if not mxfp8:
        outer(out, *sides, sides[0].dtype, rows.ends, sources)
        return
    left, right = (
        quantized(side if own is None else side.index_select(0, own), COLUMNWISE, rows.ends)
        for side, own in zip(sides, sources, strict=True)
    )
    outer(out, left, right, sides[0].dtype, rows.ends)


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
    indices, weights = indices.contiguous(), weights.contiguous()
    count, (experts, hidden, width) = indices.numel(), down.shape
    rows, activated = sort(indices, weights, experts), x.new_empty(count, width)
    projected = x.new_empty(kept.shape) if isinstance(kept, Packed) else kept
    terms = _terms(rows, x, rows.tokens, gate_up, gate_up_bias, updates[0], mxfp8)
    project(activated, projected, terms, rows, activation)
    if isinstance(kept, Packed) and projected is not None:
        quantize(projected, None, True, kept, None)
    del projected, terms
    terms = _terms(rows, activated, None, down, down_bias, updates[1], mxfp8)
    by_slot = multiply(x.new_empty(count, hidden), terms, x.dtype, rows.ends, rows.slots)
    combine(y := x.new_empty(x.shape), by_slot, indices, weights, experts)
    return y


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
    updates: Any,
    mxfp8: bool,
    activation: Activation,
    grads: list[Tensor | None],
) -> None:
    grad_x, _, grad_weights, grad_gate_up, grad_down, grad_gate_up_bias, grad_down_bias = grads[:7]
    grad_first_inward, grad_first_outward, grad_second_inward, grad_second_outward = grads[7:]
    # The gradient of a sum is one expanded value, which tiles could only read one by one.
    grad, indices, dtype = grad.contiguous(), indices.contiguous(), x.dtype
    count, (experts, hidden, width) = indices.numel(), down.shape
    rows = sort(indices, weights.contiguous(), experts)
    from_tokens = (None, rows.tokens)

    projected = dequantized(kept, dtype) if isinstance(kept, Packed) else kept
    weighted = None if grad_down is None and grad_second_inward is None else x.new_empty(count, width)
    terms = _terms(rows, grad, rows.tokens, down.mT, None, _transposed(updates[1]), mxfp8)
    grad_projected, dots = project_backward(
        projected, weighted, grad_weights is not None, terms, rows, activation
    )
    if grad_weights is not None and dots is not None:
        weights_gradient(grad_weights, dots, indices, grad, down_bias, experts)
    if grad_down is not None and weighted is not None:
        _stack_gradient(grad_down, rows, (grad, weighted), from_tokens[::-1], mxfp8)
    if grad_down_bias is not None:
        outer(grad_down_bias[:, None], rows.weights[:, None], grad, dtype, rows.ends, from_tokens)
    if grad_second_inward is not None and terms.narrow is not None and weighted is not None:
        outer(grad_second_inward, terms.narrow, weighted, dtype, rows.ends)
    if grad_second_outward is not None:
        narrow = torch.mul(updates[1].narrow, rows.weights[:, None], out=x.new_empty(updates[1].narrow.shape))
        outer(grad_second_outward, narrow, grad, dtype, rows.ends, from_tokens)
    del projected, weighted, terms

    if grad_gate_up is not None:
        _stack_gradient(grad_gate_up, rows, (grad_projected, x), from_tokens, mxfp8)
    if grad_gate_up_bias is not None:
        outer(grad_gate_up_bias[:, None], x.new_ones(count, 1), grad_projected, dtype, rows.ends)
    if grad_first_outward is not None:
        outer(grad_first_outward, updates[0].narrow, grad_projected, dtype, rows.ends)
    if grad_x is None and grad_first_inward is None:
        return
    rounds = mxfp8 and grad_x is not None
    terms = _terms(rows, grad_projected, None, gate_up.mT, None, _transposed(updates[0]), rounds)
    if grad_first_inward is not None and terms.narrow is not None:
        outer(grad_first_inward, terms.narrow, x, dtype, rows.ends, from_tokens)
    if grad_x is not None:
        by_slot = multiply(x.new_empty(count, hidden), terms, dtype, rows.ends, rows.slots)
        combine(grad_x, by_slot, indices, None, experts)


def _limit(indices: Tensor) -> str | None:
    return f"its kernels take at most {MOST_ROWS} slots" if indices.numel() > MOST_ROWS else None


KERNELS = {
    "moe_ffn": Kernel(moe_ffn, lambda x, indices, *_: _limit(indices)),
    "moe_ffn_backward": Kernel(moe_ffn_backward, lambda grad, kept, x, indices, *_: _limit(indices)),
}
