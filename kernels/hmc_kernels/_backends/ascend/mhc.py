"""Hyper-connections: torch_npu's post, pre and Sinkhorn, with the clamp and the norm in torch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmc_kernels._backends.ascend.common import NpuKernel, is_half, not_empty, padded, unless
from hmc_kernels._backends.ascend.runtime import Npu
from hmc_kernels._core.kernel import Out
from hmc_kernels._ops.mhc import Mhc, MhcBackward, MhcCall, MhcGradients, MhcOutputs
from hmc_kernels._options import Mixing
from hmc_kernels._reference.mixes import weigh

_FORWARD = ("npu_mhc_post", "npu_mhc_pre", "npu_mhc_sinkhorn")
_BACKWARD = (*_FORWARD, *(f"{name}_backward" for name in _FORWARD))
_MOST_SINKHORN_TOKENS = 65536


class Pre(NamedTuple):
    """The results of `npu_mhc_pre`. Its post is 2 * sigmoid."""

    h: Tensor
    post: Tensor
    logits: Tensor
    inverse_rms: Tensor
    projected: Tensor
    pre: Tensor


def parameters(call: MhcCall[Out]) -> tuple[Tensor, Tensor, Tensor]:
    """The operator always makes all three mixes, so those that phi has no rows for get zeros."""
    assert call.phi is not None and call.alpha is not None and call.bias is not None
    rows = (n := call.x.shape[1]) * (n + 2)
    return padded(call.phi, rows, call.phi.shape[1]), padded(call.alpha, 3), padded(call.bias, rows)


def _sinkhorn(npu: Npu, logits: Tensor, mixing: Mixing, for_backward: bool) -> list[tuple[Tensor, ...]]:
    """Its results for each run of tokens."""
    if mixing.clamp_min is not None or mixing.clamp_max is not None:
        logits = logits.clamp(mixing.clamp_min, mixing.clamp_max)
    options = {"eps": mixing.epsilon, "num_iters": mixing.iterations, "out_flag": int(for_backward)}
    return [npu.npu_mhc_sinkhorn(run, **options) for run in logits.split(_MOST_SINKHORN_TOKENS)]


def post_operands(call: MhcCall[Out]) -> list[Tensor]:
    assert call.y is not None and call.last_post is not None
    x, comb = call.x, call.last_comb
    if comb is None:
        comb = torch.eye(x.shape[1], dtype=torch.float32, device=x.device).expand(len(x), -1, -1)
    return [tensor.contiguous() for tensor in (x, comb, call.y, call.last_post)]


def _mhc(npu: Npu, call: Mhc, out: MhcOutputs) -> None:
    x, mixing = call.x, call.mixing
    if out.x_out is not None:
        x = out.x_out.copy_(npu.npu_mhc_post(*post_operands(call)))
    if call.phi is None:
        return
    options = {"norm_eps": mixing.norm_epsilon, "hc_eps": mixing.epsilon, "out_flag": 1}
    made = Pre(*npu.npu_mhc_pre(x.contiguous(), *parameters(call), **options))
    if out.comb is not None:
        out.comb.copy_(torch.cat([run[0] for run in _sinkhorn(npu, made.logits, mixing, False)]))
    fill(call, x, made, out)


def fill(call: Mhc, x: Tensor, made: Pre, out: MhcOutputs) -> None:
    """All that follows from the streams x, but for comb."""
    assert call.phi is not None and out.cache is not None and out.pre is not None and out.out is not None
    out.cache[:, :-1], out.cache[:, -1] = made.projected[:, : len(call.phi)], made.inverse_rms
    out.pre.copy_(made.pre)
    if out.post is not None:
        out.post.copy_(made.post * (call.mixing.post_scale / 2) + call.mixing.post_epsilon)
    h = made.h if call.last_pre is None else weigh(call.last_pre, x.float())
    out.out.copy_(h if call.gain is None else call.normalise(h.float()))


def _logits_backward(npu: Npu, grad: Tensor | None, logits: Tensor, mixing: Mixing) -> Tensor:
    if grad is None:
        return torch.zeros_like(logits)
    runs = zip(
        grad.contiguous().split(_MOST_SINKHORN_TOKENS), _sinkhorn(npu, logits, mixing, True), strict=True
    )
    grad = torch.cat([npu.npu_mhc_sinkhorn_backward(part, *run[1:]) for part, run in runs])
    low, high = mixing._bounds
    return grad.masked_fill_((logits < low) | (logits > high), 0)


def _pre_backward(npu: Npu, call: MhcBackward, cache: Tensor, out: MhcGradients) -> Tensor:
    """Returns the streams' gradient. All that the operator wants of the forward pass follows from `cache`."""
    x, n, mixing = call.mixed.contiguous(), call.x.shape[1], call.mixing
    phi, alpha, bias = parameters(call)
    projected, inverse_rms = padded(cache[:, :-1], len(phi)), cache[:, -1].contiguous()
    normed = (projected * inverse_rms[:, None]).split((n, n, n * n), 1)
    terms = zip(normed, alpha, bias.split((n, n, n * n)), strict=True)
    pre, post, logits = (part * scale + offset for part, scale, offset in terms)
    pre, post = pre.sigmoid() + mixing.epsilon, 2 * post.sigmoid()
    grad_h = torch.zeros_like(x[:, 0]) if call.grad_out is None else call.grad_out
    if call.gain is not None:
        h = weigh(pre, x.float()).to(x.dtype)
        grad_h = call.normalise_backward(grad_h.float(), h.float(), out)
    grad_post = torch.zeros_like(post) if call.grad_post is None else call.grad_post * (mixing.post_scale / 2)
    grad, *of_parameters, _ = npu.npu_mhc_pre_backward(
        x,
        phi,
        alpha,
        grad_h.to(x.dtype).contiguous(),
        grad_post.contiguous(),
        _logits_backward(npu, call.grad_comb, logits.unflatten(1, (n, n)), mixing),
        inverse_rms,
        projected,
        pre,
        post,
        hc_eps=mixing.epsilon,
    )
    return add_up(call, grad, of_parameters, out)


def add_up(call: MhcBackward, grad: Tensor, of_parameters: list[Tensor], out: MhcGradients) -> Tensor:
    """Fills the parameters' gradients, and returns the streams' whole one."""
    for target, whole in zip((out.grad_phi, out.grad_alpha, out.grad_bias), of_parameters, strict=True):
        if target is not None:
            target.copy_(whole[: len(target)])
    return grad if call.grad_x_out is None else grad.add_(call.grad_x_out)


def backward(call: MhcBackward, grad: Tensor | None, post_backward: Any, out: MhcGradients) -> None:
    """From the gradient of the mixed streams, which is None where the call has no phi."""
    if grad is None:
        grad = torch.zeros_like(call.mixed) if call.grad_x_out is None else call.grad_x_out
    if call.y is None:
        out.grad_x.copy_(grad)
        return
    results = post_backward(grad.contiguous(), *post_operands(call))
    targets = out.grad_x, out.grad_last_comb, out.grad_y, out.grad_last_post
    for target, result in zip(targets, results, strict=True):
        if target is not None:
            target.copy_(result)


def _backward(npu: Npu, call: MhcBackward, out: MhcGradients) -> None:
    grad = None if call.cache is None else _pre_backward(npu, call, call.cache, out)
    backward(call, grad, npu.npu_mhc_post_backward, out)


def is_unshifted(call: MhcCall[Out]) -> tuple[bool, str]:
    shifted = isinstance(call, MhcBackward) and (call.last_pre is not None or call.grad_pre is not None)
    return not shifted, "its backward takes no gradient for the pre mix, which the shifted form has"


def _unsupported_reason(npu: Npu, call: MhcCall[Out], out: Out) -> str | None:
    _, n, hidden = call.x.shape
    return unless(
        is_half(call.x),
        not_empty(call.x),
        (n in (4, 6, 8), f"torch_npu's hyper-connections take 4, 6 or 8 streams, not {n}"),
        (hidden % 16 == 0 and hidden <= 16384, "torch_npu's streams are a multiple of 16 wide, up to 16384"),
        (call.mixing.iterations <= 100, "torch_npu's Sinkhorn runs at most 100 iterations"),
        is_unshifted(call),
    )


KERNELS = (
    NpuKernel(Mhc, _FORWARD, _mhc, _unsupported_reason),
    NpuKernel(MhcBackward, _BACKWARD, _backward, _unsupported_reason),
)
