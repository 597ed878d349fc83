"""The dense operators around the experts."""

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._options import Norm, Scoring
from hmc_kernels._reference.common import widened


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, widened(weight) if x.dtype == torch.float32 else weight, bias)


def linear_backward(
    grad: Tensor, x: Tensor, weight: Tensor, grad_x: Tensor | None, grad_weight: Tensor | None
) -> None:
    if grad_x is not None:
        grad_x.copy_(grad @ weight.to(grad.dtype))
    if grad_weight is not None:
        grad_weight.copy_(grad.reshape(-1, grad.shape[-1]).T @ x.reshape(-1, x.shape[-1]))


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    log_sums: Tensor,
    losses: Tensor | None,
    weights: Tensor | None,
    scoring: Scoring,
) -> None:
    """With `losses`, fills them and `log_sums`. With `weights`, turns the logits into their gradient.

    Without `losses`, the logits may be a block of columns, and a label may lie outside it.
    """
    scores, cap, smoothing = widened(logits) * scoring.scale, scoring.cap, scoring.label_smoothing
    if cap:
        scores.div_(cap).tanh_().mul_(cap)
    places = labels.clamp(0, logits.shape[1] - 1)[:, None]
    if losses is not None:
        torch.logsumexp(scores, 1, out=log_sums)
        torch.sub(log_sums, scores.gather(1, places)[:, 0], out=losses)
        if smoothing:
            losses.lerp_(log_sums - scores.mean(1), smoothing)
    if weights is not None:
        grad = (scores - log_sums[:, None]).exp_()
        grad.scatter_add_(1, places, (places == labels[:, None]).to(grad.dtype) * (smoothing - 1))
        if smoothing:
            grad -= smoothing / scoring.vocabulary
        if cap:
            grad *= scores.div_(cap).square_().neg_().add_(1)
        logits.copy_(grad.mul_(weights[:, None] * scoring.scale))


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def _gain(weight: Tensor, norm: Norm) -> Tensor:
    return widened(weight) + norm.weight_offset if norm.weight_offset else weight


def rms_norm(x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    wide = widened(x)
    normed = wide * _inverse_rms(wide, norm.epsilon)
    if norm.round_before_weight:
        normed = normed.to(x.dtype)
    return (_gain(weight, norm) * normed).to(norm._output_dtype(x, weight)).contiguous()


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    wide, grad = widened(x), widened(grad)
    scale = _inverse_rms(wide, norm.epsilon)
    normed, gained = wide * scale, grad * _gain(weight, norm)
    grad_x = scale * (gained - normed * (gained * normed).mean(-1, keepdim=True))
    return grad_x.to(x.dtype).contiguous(), (grad * normed).sum_to_size(weight.shape).to(weight.dtype)


def rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, transposed: bool, q_out: Tensor, k_out: Tensor
) -> None:
    half = cos.shape[-1] // 2
    low, high = sin[:, None, :, :half], sin[:, None, :, half:]
    signed = torch.cat((high, -low) if transposed else (-low, high), dim=-1)
    for x, out in ((q, q_out), (k, k_out)):
        turned = widened(x[..., : 2 * half])
        out[..., : 2 * half] = turned * cos[:, None] + turned.roll(half, -1) * signed
        out[..., 2 * half :] = x[..., 2 * half :]


def pair_rotary(
    x: Tensor | None,
    grad: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    inverse: bool,
    epsilon: float | None,
    out: Tensor,
) -> None:
    """Fills `out` with the result, or with the gradient of x if there is a `grad`."""
    kept, source = out.shape[3] - cos.shape[2], x if grad is None else grad
    assert source is not None
    sign = -1 if inverse else 1
    signed = (sin.unflatten(2, (-1, 2)) * sin.new_tensor([-sign, sign])).flatten(2)[:, :, None]
    tail = widened(source[..., kept:])

    def swapped(pairs: Tensor) -> Tensor:
        return pairs.unflatten(3, (-1, 2)).flip(4).flatten(3)

    turned = tail * cos[:, :, None] + (swapped(tail) * signed if grad is None else swapped(tail * signed))
    if x is None or epsilon is None:
        out[..., :kept], out[..., kept:] = source[..., :kept], turned
        return
    wide = widened(x)
    scale = _inverse_rms(wide, epsilon)
    whole = torch.cat((source[..., :kept], turned), dim=-1)
    if grad is not None:
        whole -= wide * (scale.square() * (whole * wide).mean(-1, keepdim=True))
    torch.mul(whole, scale, out=out)
