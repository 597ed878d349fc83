"""Hyper-connections. Each backward works from the caches that it is given."""

import math

import torch

from .common import HALF, check, garbage, one_of, require
from .dispatch import emulates

_FP32 = torch.float32
_PADDED = 8  # the Sinkhorn buffers leave room for eight streams


def _streams(name, x, dtypes=HALF):
    """The leading shape, the number of streams and the last size."""
    check(name, x, dtypes)
    require(x.dim() in (3, 4), f"{name} must have 3 or 4 dimensions")
    one_of("the number of streams", x.shape[-2], 4, 6, 8)
    return tuple(x.shape[:-2]), *x.shape[-2:]


def _pre_operands(x, phi, alpha, gamma, inner_precise):
    """In float64: the flat streams, gamma, and alpha repeated over its three parts."""
    _, n, hidden = _streams("x", x)
    require(hidden % 16 == 0 and hidden <= 16384, "D must be a multiple of 16, at most 16384")
    check("phi", phi, _FP32, (n * n + 2 * n, n * hidden))
    check("alpha", alpha, _FP32, (3,))
    one_of("inner_precise", inner_precise, 0)
    if gamma is not None:
        check("gamma", gamma, _FP32, (n, hidden))
    gains = alpha.double().repeat_interleave(torch.tensor([n, n, n * n]))
    return x.double().flatten(-2), 1.0 if gamma is None else gamma.double().flatten(), gains


@emulates("A5")
def npu_mhc_pre(x, phi, alpha, bias, gamma, norm_eps, hc_eps, out_flag, inner_precise):
    flat, gamma, gains = _pre_operands(x, phi, alpha, gamma, inner_precise)
    check("bias", bias, _FP32, gains.shape)
    one_of("out_flag", out_flag, 0, 1)
    n = x.shape[-2]
    inv_rms = (flat.square().mean(-1) + norm_eps).rsqrt()
    mix = (flat * gamma) @ phi.double().T
    pre, post, res = (gains * inv_rms[..., None] * mix + bias).split([n, n, n * n], -1)
    pre = pre.sigmoid() + hc_eps
    h_in = (pre[..., None] * x).sum(-2).to(x.dtype)
    caches = [cache.float() if out_flag else garbage(cache.shape) for cache in (inv_rms, mix, pre)]
    return h_in, (2 * post.sigmoid()).float(), res.unflatten(-1, (n, n)).float(), *caches


def _pre_backward_meta(x, phi, alpha, *_, **__):
    shapes = phi.shape, alpha.shape, phi.shape[:1], x.shape[-2:]
    return x.new_empty(x.shape), *(phi.new_empty(shape) for shape in shapes)


@emulates("A5", meta=_pre_backward_meta)
def npu_mhc_pre_backward(
    x,
    phi,
    alpha,
    grad_h_in,
    grad_h_post,
    grad_h_res,
    inv_rms,
    h_mix,
    h_pre,
    h_post,
    gamma,
    hc_eps,
    grad_x_post,
    inner_precise,
):
    flat, weight, gains = _pre_operands(x, phi, alpha, gamma, inner_precise)
    lead, n, hidden = _streams("x", x)
    check("grad_h_in", grad_h_in, x.dtype, (*lead, hidden))
    check("grad_h_res", grad_h_res, _FP32, (*lead, n, n))
    check("inv_rms", inv_rms, _FP32, lead)
    check("h_mix", h_mix, _FP32, (*lead, len(phi)))
    for name, tensor in {"grad_h_post": grad_h_post, "h_pre": h_pre, "h_post": h_post}.items():
        check(name, tensor, _FP32, (*lead, n))

    grad_in, inv_rms = grad_h_in.double()[..., None, :], inv_rms.double()[..., None]
    pre, post = h_pre.double() - hc_eps, h_post.double() / 2
    grad_pre = (grad_in * x).sum(-1) * pre * (1 - pre)
    grad_logits = torch.cat([grad_pre, 2 * post * (1 - post) * grad_h_post, grad_h_res.flatten(-2)], -1)
    grad_mix = gains * inv_rms * grad_logits
    grad_scaled = grad_mix @ phi.double()
    through_rms = flat * inv_rms**2 * (grad_mix * h_mix).sum(-1, keepdim=True) / (n * hidden)
    grad_x = (grad_scaled * weight - through_rms).unflatten(-1, (n, hidden)) + h_pre[..., None] * grad_in
    if grad_x_post is not None:
        check("grad_x_post", grad_x_post, x.dtype, x.shape)
        grad_x = grad_x + grad_x_post

    def over_tokens(values):
        return values.flatten(0, -2).sum(0)

    grad_phi = grad_mix.flatten(0, -2).T @ (flat * weight).flatten(0, -2)
    parts = over_tokens(grad_logits * inv_rms * h_mix).split([n, n, n * n])
    grad_gamma = garbage((n, hidden)) if gamma is None else over_tokens(grad_scaled * flat).view(n, hidden)
    grads = grad_phi, torch.stack([part.sum() for part in parts]), over_tokens(grad_logits), grad_gamma
    return grad_x.to(x.dtype), *(grad.float() for grad in grads)


def _matrices(name, x):
    lead, n, columns = _streams(name, x, _FP32)
    require(columns == n, f"{name} must hold square matrices")
    require(math.prod(lead) <= 65536, "more than 65536 tokens are unconfirmed")
    return x.double().reshape(-1, n, n)


def _axis(step):
    """Step 0 is the softmax. Odd steps normalise columns, and even steps rows."""
    return -2 if step % 2 else -1


@emulates("A5")
def npu_mhc_sinkhorn(x, eps, num_iters, out_flag):
    softmax = _matrices("x", x).softmax(-1)
    require(1 <= num_iters <= 100, "num_iters must be from 1 to 100")
    one_of("out_flag", out_flag, 0, 1)
    tokens, n, _ = softmax.shape
    matrix, outputs, divisors = softmax + eps, [softmax], []
    for step in range(1, 2 * num_iters):
        divisors.append(matrix.sum(_axis(step)) + eps)
        matrix = matrix / divisors[-1].unsqueeze(_axis(step))
        outputs.append(matrix)
    result = matrix.float().view(x.shape)
    if not out_flag:
        return result, None, None
    norms, sums = garbage((2 * num_iters, tokens, n, _PADDED)), garbage((2 * num_iters, tokens, _PADDED))
    norms[..., :n], sums[1:, :, :n] = torch.stack(outputs), torch.stack(divisors)
    return result, norms.flatten(), sums.flatten()


@emulates("A5", meta=lambda grad_y, *_: grad_y.new_empty(grad_y.shape))
def npu_mhc_sinkhorn_backward(grad_y, norm, sum):
    grad = _matrices("grad_y", grad_y)
    tokens, n, _ = grad.shape
    check("sum", sum, _FP32, (None,))
    check("norm", norm, _FP32, (n * len(sum),))
    require(len(sum) % (2 * tokens * _PADDED) == 0, "the buffers come from a call with other tokens")
    outputs = norm.reshape(-1, tokens, n, _PADDED)[..., :n].double()
    divisors = sum.reshape(-1, tokens, _PADDED)[..., :n].double()
    for step in range(len(outputs) - 1, 0, -1):
        axis = _axis(step)
        grad = (grad - (grad * outputs[step]).sum(axis, keepdim=True)) / divisors[step].unsqueeze(axis)
    grad = outputs[0] * (grad - (grad * outputs[0]).sum(-1, keepdim=True))
    return grad.float().reshape(grad_y.shape)


def _post_operands(x, h_res, h_out, h_post):
    lead, n, hidden = _streams("x", x)
    check("h_res", h_res, _FP32, (*lead, n, n))
    check("h_out", h_out, x.dtype, (*lead, hidden))
    check("h_post", h_post, _FP32, (*lead, n))
    return x.double(), h_res.double(), h_out.double()[..., None, :], h_post.double()[..., None]


@emulates("A5")
def npu_mhc_post(x, h_res, h_out, h_post):
    streams, res, out, post = _post_operands(x, h_res, h_out, h_post)
    return (res.mT @ streams + post * out).to(x.dtype)


def _post_backward_meta(grad_y, x, h_res, h_out, h_post):
    grad_res = h_post.new_empty(*h_post.shape, h_post.shape[-1])
    return x.new_empty(x.shape), grad_res, h_out.new_empty(h_out.shape), h_post.new_empty(h_post.shape)


@emulates("A5", meta=_post_backward_meta)
def npu_mhc_post_backward(grad_y, x, h_res, h_out, h_post):
    streams, res, out, post = _post_operands(x, h_res, h_out, h_post)
    check("grad_y", grad_y, x.dtype, x.shape)
    grad = grad_y.double()
    grad_out, grad_post = (post * grad).sum(-2), (out * grad).sum(-1)
    return (res @ grad).to(x.dtype), (streams @ grad.mT).float(), grad_out.to(x.dtype), grad_post.float()
