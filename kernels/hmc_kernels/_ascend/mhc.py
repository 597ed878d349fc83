"""Hyper-connections: torch_npu's post, pre and Sinkhorn, with the clamp and the norm in torch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmc_kernels._ascend.recipes import Recipe, is_half, not_empty, padded, unless
from hmc_kernels._ascend.runtime import Npu
from hmc_kernels._options import Mixing
from hmc_kernels._reference.mhc import normalise, normalise_backward, weigh
from hmc_kernels._streams import Inputs, Outputs

_FORWARD = ("npu_mhc_post", "npu_mhc_pre", "npu_mhc_sinkhorn")
_MOST_SINKHORN_TOKENS = 65536


class _Pre(NamedTuple):
    """The results of `npu_mhc_pre`. Its post is 2 * sigmoid."""

    h: Tensor
    post: Tensor
    logits: Tensor
    inverse_rms: Tensor
    projected: Tensor
    pre: Tensor


def _parameters(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """The operator always makes all three mixes, so those that phi has no rows for get zeros."""
    n = inputs.x.shape[1]
    rows = n * (n + 2)
    return padded(inputs.phi, rows, inputs.phi.shape[1]), padded(inputs.alpha, 3), padded(inputs.bias, rows)


def _pre(npu: Npu, x: Tensor, inputs: Inputs, mixing: Mixing) -> _Pre:
    epsilons = {"norm_eps": mixing.norm_epsilon, "hc_eps": mixing.epsilon}
    return _Pre(*npu.npu_mhc_pre(x, *_parameters(inputs), **epsilons, out_flag=1))


def _sinkhorn(npu: Npu, logits: Tensor, mixing: Mixing, for_backward: bool) -> list[tuple[Tensor, ...]]:
    """Its results for each run of tokens."""
    if mixing.clamp_min is not None or mixing.clamp_max is not None:
        logits = logits.clamp(mixing.clamp_min, mixing.clamp_max)
    options = {"eps": mixing.epsilon, "num_iters": mixing.iterations, "out_flag": int(for_backward)}
    return [npu.npu_mhc_sinkhorn(run, **options) for run in logits.split(_MOST_SINKHORN_TOKENS)]


def _post_operands(inputs: Inputs) -> list[Tensor]:
    x, comb = inputs.x, inputs.last_comb
    if comb is None:
        comb = torch.eye(x.shape[1], dtype=torch.float32, device=x.device).expand(len(x), -1, -1)
    return [tensor.contiguous() for tensor in (x, comb, inputs.y, inputs.last_post)]


def _mhc(npu: Npu, x: Tensor, inputs: Inputs, mixing: Mixing, outputs: Outputs) -> None:
    if inputs.y is not None:
        x = outputs.x_out.copy_(npu.npu_mhc_post(*_post_operands(inputs)))
    if inputs.phi is None:
        return
    made = _pre(npu, x.contiguous(), inputs, mixing)
    outputs.cache[:, :-1], outputs.cache[:, -1] = made.projected[:, : len(inputs.phi)], made.inverse_rms
    outputs.pre.copy_(made.pre)
    if outputs.post is not None:
        outputs.post.copy_(made.post * (mixing.post_scale / 2) + mixing.post_epsilon)
    if outputs.comb is not None:
        outputs.comb.copy_(torch.cat([run[0] for run in _sinkhorn(npu, made.logits, mixing, False)]))
    h = made.h if inputs.last_pre is None else weigh(inputs.last_pre, x.float())
    outputs.out.copy_(h if inputs.gain is None else normalise(h.float(), inputs, mixing))


def _logits_backward(npu: Npu, grad: Tensor | None, logits: Tensor, mixing: Mixing) -> Tensor:
    if grad is None:
        return torch.zeros_like(logits)
    runs = zip(
        grad.contiguous().split(_MOST_SINKHORN_TOKENS), _sinkhorn(npu, logits, mixing, True), strict=True
    )
    grad = torch.cat([npu.npu_mhc_sinkhorn_backward(part, *run[1:]) for part, run in runs])
    low, high = mixing._bounds
    return grad.masked_fill_((logits < low) | (logits > high), 0)


def _pre_backward(
    npu: Npu, x: Tensor, cache: Tensor, inputs: Inputs, mixing: Mixing, given: Outputs, grads: Inputs
) -> Any:
    """Returns the streams' gradient. All that the operator wants of the forward pass follows from `cache`."""
    (phi, alpha, bias), n = _parameters(inputs), x.shape[1]
    projected, inverse_rms = padded(cache[:, :-1], len(phi)), cache[:, -1].contiguous()
    normed = (projected * inverse_rms[:, None]).split((n, n, n * n), 1)
    terms = zip(normed, alpha, bias.split((n, n, n * n)), strict=True)
    pre, post, logits = (part * scale + offset for part, scale, offset in terms)
    pre, post = pre.sigmoid() + mixing.epsilon, 2 * post.sigmoid()
    grad_h = torch.zeros_like(x[:, 0]) if given.out is None else given.out
    if inputs.gain is not None:
        h = weigh(pre, x.float()).to(x.dtype)
        grad_h = normalise_backward(grad_h.float(), h.float(), inputs, mixing, grads)
    grad_post = torch.zeros_like(post) if given.post is None else given.post * (mixing.post_scale / 2)
    grad, *of_parameters, _ = npu.npu_mhc_pre_backward(
        x,
        phi,
        alpha,
        grad_h.to(x.dtype).contiguous(),
        grad_post.contiguous(),
        _logits_backward(npu, given.comb, logits.unflatten(1, (n, n)), mixing),
        inverse_rms,
        projected,
        pre,
        post,
        hc_eps=mixing.epsilon,
    )
    for target, whole in zip((grads.phi, grads.alpha, grads.bias), of_parameters, strict=True):
        if target is not None:
            target.copy_(whole[: len(target)])
    return grad if given.x_out is None else grad.add_(given.x_out)


def _mhc_backward(
    npu: Npu, mixed: Tensor, cache: Tensor, inputs: Inputs, mixing: Mixing, given: Outputs, grads: Inputs
) -> None:
    if inputs.phi is None:
        grad = torch.zeros_like(mixed) if given.x_out is None else given.x_out
    else:
        grad = _pre_backward(npu, mixed.contiguous(), cache, inputs, mixing, given, grads)
    if inputs.y is None:
        grads.x.copy_(grad)
        return
    results = npu.npu_mhc_post_backward(grad.contiguous(), *_post_operands(inputs))
    for target, result in zip((grads.x, grads.last_comb, grads.y, grads.last_post), results, strict=True):
        if target is not None:
            target.copy_(result)


def _limit(npu: Npu, x: Tensor, inputs: Inputs, mixing: Mixing, *_: Outputs) -> str | None:
    n, hidden = x.shape[1:]
    return unless(
        is_half(x),
        not_empty(x),
        (n in (4, 6, 8), f"torch_npu's hyper-connections take 4, 6 or 8 streams, not {n}"),
        (hidden % 16 == 0 and hidden <= 16384, "torch_npu's streams are a multiple of 16 wide, up to 16384"),
        (mixing.iterations <= 100, "torch_npu's Sinkhorn runs at most 100 iterations"),
    )


def _backward_limit(
    npu: Npu, mixed: Tensor, cache: Tensor, inputs: Inputs, mixing: Mixing, given: Outputs, grads: Inputs
) -> str | None:
    unshifted = inputs.last_pre is None and given.pre is None
    return _limit(npu, mixed, inputs, mixing) or unless(
        (unshifted, "torch_npu's backward takes no gradient for the pre mix, which the shifted form has")
    )


RECIPES = {
    "mhc": Recipe(_FORWARD, _mhc, _limit),
    "mhc_backward": Recipe(
        (*_FORWARD, *(f"{name}_backward" for name in _FORWARD)), _mhc_backward, _backward_limit
    ),
}
