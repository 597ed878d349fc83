"""The experts. No shape depends on the routing and the host reads no value, so a CUDA graph can hold a layer.

Forward sorts, projects and activates, projects down, and combines. A row is a (token, slot) pair.
"""

import torch
from torch import Tensor

from hmc_kernels._backends.device.toolkit import DeviceKernel
from hmc_kernels._backends.triton.dispatch import combine, sort, weights_gradient
from hmc_kernels._backends.triton.grouped_mm import multiply_groups, outer_groups
from hmc_kernels._backends.triton.outer import outer
from hmc_kernels._backends.triton.product import Product, multiply
from hmc_kernels._backends.triton.projection import project, project_backward
from hmc_kernels._backends.triton.quantize import MOST_ROWS, dequantized, int8_input, quantize, quantized
from hmc_kernels._core.lora import LoRAWeights
from hmc_kernels._core.operator import require_saved
from hmc_kernels._core.quantized import COLUMNWISE, QuantizedWeight, Weight
from hmc_kernels._ops.moe_ffn import MoeFfn, MoeFfnBackward, MoeGradients, MoeOutputs, Order


def _dense(factor: Tensor, dtype: torch.dtype) -> Tensor:
    """PEFT stores a factor with the experts innermost, where no two of a tile's values are neighbours."""
    if factor.dtype == dtype and factor.is_contiguous():
        return factor
    return factor.new_empty(factor.shape, dtype=dtype).copy_(factor)


def _terms(
    rows: Order,
    x: Tensor,
    sources: Tensor | None,
    stack: Weight,
    adapter: LoRAWeights | None,
    mxfp8: bool,
    lora_hidden: Tensor | None = None,
    int8_activations: bool = False,
) -> Product:
    """x[sources] through stack [E, outputs, inputs] and its adapter. It fills `lora_hidden`."""
    lora_b = None
    if adapter is not None:
        lora_a, lora_b = _dense(adapter.lora_a, x.dtype), _dense(adapter.lora_b, x.dtype)
        if lora_hidden is None:
            lora_hidden = x.new_empty(len(rows.slots), adapter.rank)
        multiply(lora_hidden, Product(x, lora_a.mT, sources), x.dtype, rows.ends, scale=float(adapter.scale))
    if mxfp8 and isinstance(stack, Tensor):
        stack = quantized(stack)
    left = quantized(x) if mxfp8 else int8_input(x, stack) if int8_activations else x
    return Product(left, stack.mT, sources, lora_hidden=lora_hidden, lora_b=lora_b)


def _transposed(adapter: LoRAWeights | None) -> LoRAWeights | None:
    return adapter and LoRAWeights(lora_a=adapter.lora_b, lora_b=adapter.lora_a, scale=adapter.scale)


def _stack_gradient(
    out: Tensor,
    rows: Order,
    left: Tensor,
    right: Tensor,
    sources: tuple[Tensor | None, Tensor | None],
    mxfp8: bool,
) -> None:
    if not mxfp8:
        outer_groups(out, left, right, rows.ends, sources)
        return
    one, other = (
        quantized(side if own is None else side.index_select(0, own), COLUMNWISE, rows.ends)
        for side, own in zip((left, right), sources, strict=True)
    )
    outer(out, one, other, left.dtype, rows.ends)


def moe_ffn(call: MoeFfn, out: MoeOutputs) -> None:
    x, indices, weights, saved = call.x, call.indices.contiguous(), call.weights.contiguous(), out.saved
    count, (experts, _, width) = indices.numel(), call.down.shape
    rows, int8 = sort(indices, weights, experts, saved.order), call.int8_activations
    activated, projected = x.new_empty(count, width), saved.projected
    if isinstance(projected, QuantizedWeight):
        projected = x.new_empty(projected.shape)
    terms = _terms(
        rows, x, rows.tokens, call.gate_up, call.gate_up_adapter, call.mxfp8, saved.gate_up_lora_hidden, int8
    )
    project(activated, projected, terms._replace(bias=call.gate_up_bias), rows, call.activation)
    if isinstance(saved.projected, QuantizedWeight) and projected is not None:
        quantize(projected, saved.projected, None)
    del projected, terms
    terms = _terms(
        rows, activated, None, call.down, call.down_adapter, call.mxfp8, saved.down_lora_hidden, int8
    )
    terms = terms._replace(bias=call.down_bias)
    combine(out.y, multiply_groups(terms, x, count, rows.ends), rows, indices, weights)


def _down_backward(call: MoeFfnBackward, out: MoeGradients, rows: Order, indices: Tensor) -> Tensor:
    """Returns the gradient of the projected rows."""
    # The gradient of a sum is one expanded value, which tiles could only read one by one.
    grad, dtype, grad_adapter = call.grad_y.contiguous(), call.x.dtype, out.grad_down_adapter
    (experts, _, width), projected = call.down.shape, require_saved(call.saved.projected, MoeFfn.name)
    projected = dequantized(projected, dtype) if isinstance(projected, QuantizedWeight) else projected
    reads_weighted = out.grad_down is not None or grad_adapter.lora_a is not None
    weighted = call.x.new_empty(indices.numel(), width) if reads_weighted else None
    terms = _terms(rows, grad, rows.tokens, call.down.mT, _transposed(call.down_adapter), call.mxfp8)
    grad_projected, dots = project_backward(
        projected, weighted, out.grad_weights is not None, terms, rows, call.activation
    )
    if out.grad_weights is not None and dots is not None:
        weights_gradient(out.grad_weights, dots, indices, grad, call.down_bias, experts)
    if out.grad_down is not None and weighted is not None:
        _stack_gradient(out.grad_down, rows, grad, weighted, (rows.tokens, None), call.mxfp8)
    if out.grad_down_bias is not None:
        outer(out.grad_down_bias[:, None], rows.weights[:, None], grad, dtype, rows.ends, (None, rows.tokens))
    if grad_adapter.lora_a is not None and terms.lora_hidden is not None and weighted is not None:
        outer(grad_adapter.lora_a, terms.lora_hidden, weighted, dtype, rows.ends)
    if grad_adapter.lora_b is not None:
        lora_hidden = require_saved(call.saved.down_lora_hidden, MoeFfn.name)
        lora_hidden = torch.mul(lora_hidden, rows.weights[:, None], out=call.x.new_empty(lora_hidden.shape))
        outer(grad_adapter.lora_b, lora_hidden, grad, dtype, rows.ends, (None, rows.tokens))
    return grad_projected


def moe_ffn_backward(call: MoeFfnBackward, out: MoeGradients) -> None:
    x, indices, grad_adapter = call.x, call.indices.contiguous(), out.grad_gate_up_adapter
    count, rows = (
        indices.numel(),
        call.saved.order or sort(indices, call.weights.contiguous(), call.down.shape[0]),
    )
    grad = _down_backward(call, out, rows, indices)
    if out.grad_gate_up is not None:
        _stack_gradient(out.grad_gate_up, rows, grad, x, (None, rows.tokens), call.mxfp8)
    if out.grad_gate_up_bias is not None:
        outer(out.grad_gate_up_bias[:, None], x.new_ones(count, 1), grad, x.dtype, rows.ends)
    if grad_adapter.lora_b is not None:
        lora_hidden = require_saved(call.saved.gate_up_lora_hidden, MoeFfn.name)
        outer(grad_adapter.lora_b, lora_hidden, grad, x.dtype, rows.ends)
    if out.grad_x is None and grad_adapter.lora_a is None:
        return
    rounds = call.mxfp8 and out.grad_x is not None
    terms = _terms(rows, grad, None, call.gate_up.mT, _transposed(call.gate_up_adapter), rounds)
    if grad_adapter.lora_a is not None and terms.lora_hidden is not None:
        outer(grad_adapter.lora_a, terms.lora_hidden, x, x.dtype, rows.ends, (None, rows.tokens))
    if out.grad_x is not None:
        combine(out.grad_x, multiply_groups(terms, x, count, rows.ends), rows, indices, None)


def unsupported_reason(call: MoeFfn | MoeFfnBackward, out: object) -> str | None:
    stack, activation = call.gate_up, call.activation
    if call.indices.numel() > MOST_ROWS:
        return f"its kernels take at most {MOST_ROWS} slots"
    shares_bytes = isinstance(stack, QuantizedWeight) and stack.transposed and stack.spec.per_byte == 2
    if shares_bytes and call.down.shape[2] % 2 and activation._inputs == 2 and not activation.interleaved:
        return "its kernels cannot part the gate from the up projection inside a byte"
    return None


KERNELS = {
    MoeFfn.name: DeviceKernel(moe_ffn, unsupported_reason),
    MoeFfnBackward.name: DeviceKernel(moe_ffn_backward, unsupported_reason),
}
