"""The norm, the sigmoid gate, rotary embeddings, dense attention and the loss."""

import torch
from torch import Tensor

from hmc_kernels._backends.cpu.launch import Launch, describe, heads, sizes, view
from hmc_kernels._core.kernel import Out
from hmc_kernels._core.strides import as_rows
from hmc_kernels._ops.attention import (
    Attended,
    Attention,
    AttentionBackward,
    AttentionCall,
    AttentionGradients,
)
from hmc_kernels._ops.head_loss import CrossEntropy, Scored
from hmc_kernels._ops.rms_norm import NormCall, Normed, NormGradients, RmsNorm, RmsNormBackward
from hmc_kernels._ops.rotary import PairRotary, PairRotated, Rotary, Rotated
from hmc_kernels._ops.sigmoid_gate import Gated, GateGradients, SigmoidGate, SigmoidGateBackward


@describe.register
def _cross_entropy(call: CrossEntropy, out: Scored) -> Launch:
    """The kernel writes the gradient over the logits."""
    rows, weights, log_sums = (
        len(call.logits),
        call.weights,
        out.log_sums if call.log_sums is None else call.log_sums,
    )
    if weights is None and out.grad_logits is not None:
        weights = call.logits.new_ones(rows, dtype=torch.float32)
    return Launch(
        "hmc_cross_entropy",
        call,
        call.scoring,
        logits=call.logits if out.grad_logits is None else out.grad_logits.copy_(call.logits),
        log_sums=call.logits.new_empty(rows, dtype=torch.float32) if log_sums is None else log_sums,
        weights=weights,
        losses=out.losses,
        scoring=None,
        ignore_index=None,
        **sizes("rows columns", *call.logits.shape),
    )


def _norm(entry: str, call: NormCall[Out], y: Tensor, **fields: Tensor) -> Launch:
    x = as_rows(call.x)
    return Launch(
        entry, call.norm, x=x, weight=call.weight, y=as_rows(y), **sizes("rows width", *x.shape), **fields
    )


@describe.register
def _rms_norm(call: RmsNorm, out: Normed) -> Launch:
    return _norm("hmc_rms_norm_forward", call, out.y)


@describe.register
def _rms_norm_backward(call: RmsNormBackward, out: NormGradients) -> Launch:
    return _norm(
        "hmc_rms_norm_backward", call, call.grad_y, grad_x=as_rows(out.grad_x), grad_weight=out.grad_weight
    )


def _gate(call: SigmoidGate | SigmoidGateBackward, **tensors: Tensor) -> Launch:
    rows = {name: as_rows(x) for name, x in ({"x": call.x, "gate": call.gate} | tensors).items()}
    shape = sizes("rows width gate_width", *rows["x"].shape, call.gate.shape[-1])
    return Launch("hmc_sigmoid_gate", **rows, **shape)


@describe.register
def _sigmoid_gate(call: SigmoidGate, out: Gated) -> Launch:
    return _gate(call, y=out.y)


@describe.register
def _sigmoid_gate_backward(call: SigmoidGateBackward, out: GateGradients) -> Launch:
    return _gate(call, y=call.grad_y, **vars(out))


def _tables(call: Rotary | PairRotary) -> dict[str, object]:
    """One pair of tables may serve the whole batch."""
    shared = {"batch_stride": 0} if len(call.cos) == 1 else {}
    return {"cos": view(call.cos) | shared, "sin": view(call.sin) | shared, "rotated": call.cos.shape[2]}


@describe.register
def _rotary(call: Rotary, out: Rotated) -> Launch:
    shape = sizes("batch heads positions width key_heads", *call.q.shape, call.k.shape[1])
    by_head = {name: heads(x) for name, x in ({"q": call.q, "k": call.k} | vars(out)).items()}
    return Launch("hmc_rotary", transposed=call.transposed, **shape, **_tables(call), **by_head)


@describe.register
def _pair_rotary(call: PairRotary, out: PairRotated) -> Launch:
    tensors = {"x": call.x} | ({"y": out.out} if call.grad is None else {"y": call.grad, "grad_x": out.out})
    return Launch(
        "hmc_pair_rotary",
        inverse=call.inverse,
        normalize=call.epsilon is not None,
        epsilon=call.epsilon,
        **sizes("batch positions heads width", *out.out.shape),
        **_tables(call),
        **{name: x.flatten(0, 1) for name, x in tensors.items() if x is not None},
    )


def _attend(entry: str, call: AttentionCall[Out], forward: Attended, **grads: Tensor) -> Launch:
    tensors = {"q": call.q, "k": call.k, "v": call.v, "out": forward.out} | grads
    fields: dict[str, object] = {name: heads(x) for name, x in tensors.items()}
    fields |= sizes("batch heads queries width key_heads keys value_width", *call.q.shape, *call.v.shape[1:])
    if call.mask is not None:
        mask = call.mask if call.mask.stride(2) == 1 else call.mask.contiguous()
        fields |= {"mask": mask, "mask_batch_stride": mask.stride(0), "mask_row_stride": mask.stride(1)}
    return Launch(
        entry, causal=call.causal, scale=call.scale, sinks=call.sinks, log_sums=forward.log_sums, **fields
    )


@describe.register
def _attention(call: Attention, out: Attended) -> Launch:
    return _attend("hmc_attention_forward", call, out)


@describe.register
def _attention_backward(call: AttentionBackward, out: AttentionGradients) -> Launch:
    return _attend("hmc_attention_backward", call, call.forward, grad_out=call.grad_out, **vars(out))
