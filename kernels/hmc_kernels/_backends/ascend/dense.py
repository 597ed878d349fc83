"""RMSNorm, rotary embeddings and cross-entropy."""

from typing import Any

import torch
from torch import Tensor

from hmc_kernels._backends.ascend.common import NpuKernel, not_empty, unless
from hmc_kernels._backends.ascend.runtime import Npu
from hmc_kernels._core.strides import as_rows
from hmc_kernels._ops.head_loss import CrossEntropy, Scored
from hmc_kernels._ops.rms_norm import NormCall, Normed, NormGradients, RmsNorm, RmsNormBackward
from hmc_kernels._ops.rotary import PairRotary, PairRotated, Rotary, Rotated

_NORM, _ROTARY, _LOSS = "npu_rms_norm", "npu_rotary_mul", "npu_cross_entropy_loss"


def _norm_operands(call: NormCall[Any]) -> tuple[Tensor, Tensor]:
    gain = call._gain()
    return as_rows(call.x).contiguous(), (gain if gain.dtype == call.x.dtype else gain.float()).contiguous()


def _rms_norm(npu: Npu, call: RmsNorm, out: Normed) -> None:
    y, inverse_rms = npu.npu_rms_norm(*_norm_operands(call), call.norm.epsilon)
    as_rows(out.y).copy_(y)
    if out.inverse_rms is not None:
        as_rows(out.inverse_rms).copy_(inverse_rms)


def _normalize_backward(
    npu: Npu, grad: Tensor, x: Tensor, gain: Tensor, epsilon: float, inverse_rms: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    kept = npu.npu_rms_norm(x, gain, epsilon)[1] if inverse_rms is None else as_rows(inverse_rms).contiguous()
    return npu.npu_rms_norm_backward(as_rows(grad).to(x.dtype).contiguous(), x, gain, kept)


def _rms_norm_backward(npu: Npu, call: RmsNormBackward, out: NormGradients) -> None:
    grads = _normalize_backward(npu, call.grad_y, *_norm_operands(call), call.norm.epsilon, call.inverse_rms)
    as_rows(out.grad_x).copy_(grads[0])
    out.grad_weight.copy_(grads[1])


def _rotate(npu: Npu, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    """x [B, S, N, R] and tables [B or 1, S, R]. The batch goes as one sequence, which both modes take."""
    dtype, (batch, positions, heads, width) = torch.promote_types(x.dtype, cos.dtype), x.shape
    tables = (
        table.to(dtype).expand(batch, -1, -1).reshape(1, -1, 1, width).contiguous() for table in (cos, sin)
    )
    joined = x.to(dtype).reshape(1, batch * positions, heads, width).contiguous()
    return npu.npu_rotary_mul(joined, *tables, mode).view(x.shape)


def _rotary(npu: Npu, call: Rotary, out: Rotated) -> None:
    rotated = call.cos.shape[2]
    sin = -call.sin.roll(rotated // 2, 2) if call.transposed else call.sin
    for x, y in ((call.q, out.q_out), (call.k, out.k_out)):
        y[..., :rotated] = _rotate(npu, x[..., :rotated].transpose(1, 2), call.cos, sin, "half").transpose(
            1, 2
        )
        y[..., rotated:] = x[..., rotated:]


def _pair_rotary(npu: Npu, call: PairRotary, out: PairRotated) -> None:
    source, y, sin = call.like(), out.out, -call.sin if call.inverse else call.sin
    plain, norm = y.shape[3] - sin.shape[2], None
    if call.x is not None and call.epsilon is not None:
        norm = as_rows(call.x).contiguous(), source.new_ones(y.shape[3]), call.epsilon
    if call.grad is not None:
        sin = -sin.unflatten(2, (-1, 2)).flip(3).flatten(2)
    elif norm is not None:
        source = npu.npu_rms_norm(*norm)[0].view(y.shape)
    y[..., :plain], y[..., plain:] = (
        source[..., :plain],
        _rotate(npu, source[..., plain:], call.cos, sin, "interleave"),
    )
    if call.grad is not None and norm is not None:
        as_rows(y).copy_(_normalize_backward(npu, y, *norm)[0])


def _unsupported_rotation(x: Tensor, heads: int, cos: Tensor) -> str | None:
    fits = heads < 1000 and 0 < cos.shape[2] < 896
    return unless(not_empty(x), (fits, "torch_npu turns 2 to 894 values, in fewer than 1000 heads"))


def _cross_entropy(npu: Npu, call: CrossEntropy, out: Scored) -> None:
    """In float32, since the operator rounds the loss and the log-probabilities to its input's dtype."""
    assert out.losses is not None
    scale, labels = call.scoring.scale, call.labels.long().contiguous()
    scores = call.logits.to(torch.float32, copy=scale != 1).contiguous()
    scores = scores if scale == 1 else scores.mul_(scale)
    losses, log_shares, *_ = npu.npu_cross_entropy_loss(scores, labels, reduction="none")
    out.losses.copy_(losses)
    if out.log_sums is not None:
        torch.add(losses, scores.gather(1, labels[:, None])[:, 0], out=out.log_sums)
    del scores
    if out.grad_logits is not None:
        weights = torch.full_like(losses, scale) if call.weights is None else call.weights.float() * scale
        out.grad_logits.copy_(
            npu.npu_cross_entropy_loss_backward(weights, log_shares, labels, reduction="none")
        )


def _unsupported_loss(npu: Npu, call: CrossEntropy, out: Scored) -> str | None:
    return unless(
        not_empty(call.logits),
        (len(call.logits) <= 200000, "torch_npu's loss takes at most 200000 tokens"),
        (not (call.scoring.cap or call.scoring.label_smoothing), "torch_npu's loss has no cap or smoothing"),
        (call.log_sums is None, "torch_npu's loss takes no block of the vocabulary"),
    )


def _unsupported_norm(npu: Npu, call: NormCall[Any], out: object) -> str | None:
    return unless(not_empty(call.x))


KERNELS = (
    NpuKernel(RmsNorm, (_NORM,), _rms_norm, _unsupported_norm),
    NpuKernel(RmsNormBackward, (_NORM, f"{_NORM}_backward"), _rms_norm_backward, _unsupported_norm),
    NpuKernel(
        Rotary,
        (_ROTARY,),
        _rotary,
        lambda _, call, out: _unsupported_rotation(call.q, call.q.shape[1], call.cos),
    ),
    NpuKernel(
        PairRotary,
        (_ROTARY, _NORM, f"{_NORM}_backward"),
        _pair_rotary,
        lambda _, call, out: _unsupported_rotation(out.out, out.out.shape[2], call.cos),
    ),
    NpuKernel(CrossEntropy, (_LOSS, f"{_LOSS}_backward"), _cross_entropy, _unsupported_loss),
)
