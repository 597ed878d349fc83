"""Hyper-connections, forward and backward. Both fill the tensors that they are given last."""

import torch
from torch import Tensor

from hmc_kernels._options import Mixing
from hmc_kernels._reference.common import widened, without_autocast
from hmc_kernels._streams import Inputs, Outputs


def _inverse_rms(x: Tensor, mixing: Mixing) -> Tensor:
    return (
        torch.linalg.vector_norm(x, dim=1, keepdim=True).square() / x.shape[1] + mixing.norm_epsilon
    ).rsqrt()


def normalise(h: Tensor, inputs: Inputs, mixing: Mixing) -> Tensor:
    """The norm after the collapse, if there is one."""
    if inputs.gain is None:
        return h
    h = h * _inverse_rms(h, mixing)
    return inputs.gain * (h.to(inputs.x.dtype) if mixing.round_before_gain else h)


def normalise_backward(grad: Tensor, h: Tensor, inputs: Inputs, mixing: Mixing, grads: Inputs) -> Tensor:
    """Fills the gain's gradient, and returns h's."""
    if inputs.gain is None:
        return grad
    scale = _inverse_rms(h, mixing)
    normed, gained = h * scale, grad * inputs.gain
    torch.sum(grad * normed, 0, out=grads.gain)
    return scale * (gained - normed * (gained * normed).mean(1, keepdim=True))


def weigh(weights: Tensor, streams: Tensor) -> Tensor:
    """[T, n], [T, n, D] -> [T, D]"""
    return torch.bmm(weights[:, None], streams)[:, 0]


def _dots(streams: Tensor, vector: Tensor) -> Tensor:
    """[T, n, D], [T, D] -> [T, n]"""
    return torch.bmm(vector[:, None], streams.mT)[:, 0]


class _Mixes:
    """pre, post and comb from the cache, and the way back to their logits."""

    def __init__(self, cache: Tensor, inputs: Inputs, mixing: Mixing) -> None:
        self.n, self.mixing = inputs.x.shape[1], mixing
        n, self.normed = self.n, cache[:, :-1] * cache[:, -1:]
        self.parts = (torch.arange(len(inputs.bias), device=cache.device) // n).clamp(max=2)
        self.logits = self.normed * inputs.alpha[self.parts] + inputs.bias
        self.gates = self.logits[:, : 2 * n].sigmoid()
        self.pre = self.gates[:, :n] + mixing.epsilon
        self.post = self.gates[:, n:] * mixing.post_scale + mixing.post_epsilon
        self.steps: list[tuple[int, Tensor, Tensor]] = []  # axis, divisor, output
        if len(inputs.alpha) == 3:
            self.shares = self.logits[:, 2 * n :].clamp(*mixing._bounds).unflatten(1, (n, n)).softmax(2)
            self.comb = self.shares + mixing.epsilon
            for axis in (1, *(2, 1) * (mixing.iterations - 1)):
                divisor = self.comb.sum(axis, keepdim=True) + mixing.epsilon
                self.comb = self.comb / divisor
                self.steps.append((axis, divisor, self.comb))

    def backward(self, pre: Tensor | None, post: Tensor | None, comb: Tensor | None) -> Tensor:
        n, grad = self.n, torch.zeros_like(self.logits)
        if pre is not None:
            grad[:, :n] = pre
        if post is not None:
            grad[:, n : 2 * n] = post * self.mixing.post_scale
        grad[:, : 2 * n] *= self.gates * (-self.logits[:, : 2 * n]).sigmoid()
        if comb is not None:
            for axis, divisor, output in reversed(self.steps):
                comb = (comb - (comb * output).sum(axis, keepdim=True)) / divisor
            comb = self.shares * (comb - (comb * self.shares).sum(2, keepdim=True))
            logits, (low, high) = self.logits[:, 2 * n :], self.mixing._bounds
            grad[:, 2 * n :] = comb.flatten(1).masked_fill((logits < low) | (logits > high), 0)
        return grad


def _collapse(streams: Tensor, inputs: Inputs, pre: Tensor) -> tuple[Tensor, Tensor]:
    """The weights, and h, which is rounded unless it is shifted."""
    if inputs.last_pre is not None:
        return inputs.last_pre, weigh(inputs.last_pre, streams)
    return pre, widened(weigh(pre, streams).to(inputs.x.dtype))


@without_autocast
def mhc(x: Tensor, inputs: Inputs, mixing: Mixing, outputs: Outputs) -> None:
    if inputs.y is not None:
        mixed = x if inputs.last_comb is None else torch.bmm(inputs.last_comb.mT, widened(x))
        x = torch.addcmul(mixed, inputs.last_post[..., None], inputs.y[:, None], out=outputs.x_out)
    if inputs.phi is None:
        return
    streams = widened(x)
    flat = streams.flatten(1)
    torch.cat((flat @ inputs.phi.T, _inverse_rms(flat, mixing)), dim=1, out=outputs.cache)
    mixes = _Mixes(outputs.cache, inputs, mixing)
    for name in ("pre", "post", "comb"):
        if (target := getattr(outputs, name)) is not None:
            target.copy_(getattr(mixes, name))
    _, h = _collapse(streams, inputs, mixes.pre)
    outputs.out.copy_(normalise(h, inputs, mixing))


def _pre_backward(
    streams: Tensor, cache: Tensor, inputs: Inputs, mixing: Mixing, given: Outputs, grads: Inputs
) -> Tensor:
    """Returns the gradient of the streams through the mixes and the collapse."""
    mixes = _Mixes(cache, inputs, mixing)
    weights, h = _collapse(streams, inputs, mixes.pre)
    grad_h = torch.zeros_like(h) if given.out is None else widened(given.out)
    grad_h = normalise_backward(grad_h, h, inputs, mixing, grads)
    grad_weights, grad_pre = _dots(streams, grad_h), given.pre
    if inputs.last_pre is not None:
        grads.last_pre.copy_(grad_weights)
    else:
        grad_pre = grad_weights if grad_pre is None else grad_pre + grad_weights
    grad_logits = mixes.backward(grad_pre, given.post, given.comb)
    torch.sum(grad_logits, 0, out=grads.bias)
    grads.alpha.zero_().index_add_(0, mixes.parts, (grad_logits * mixes.normed).sum(0))
    flat, inverse_rms = streams.flatten(1), cache[:, -1:]
    grad_projected = grad_logits * inputs.alpha[mixes.parts] * inverse_rms
    if grads.phi is not None:
        torch.mm(grad_projected.T, flat, out=grads.phi)
    shrink = inverse_rms.square() * (grad_projected * cache[:, :-1]).sum(1, keepdim=True) / flat.shape[1]
    grad = (grad_projected @ inputs.phi).addcmul_(flat, shrink, value=-1).view_as(streams)
    return grad.addcmul_(weights[..., None], grad_h[:, None])


@without_autocast
def mhc_backward(
    mixed: Tensor, cache: Tensor, inputs: Inputs, mixing: Mixing, given: Outputs, grads: Inputs
) -> None:
    """`mixed` is the streams after the post, and `given` holds the outputs' gradients."""
    if inputs.phi is None:
        grad = widened(torch.zeros_like(mixed) if given.x_out is None else given.x_out)
    else:
        grad = _pre_backward(widened(mixed), cache, inputs, mixing, given, grads)
        if given.x_out is not None:
            grad += given.x_out
    if inputs.y is not None:
        grads.y.copy_(weigh(inputs.last_post, grad))
        grads.last_post.copy_(_dots(grad, widened(inputs.y)))
    if inputs.last_comb is not None:
        torch.bmm(widened(inputs.x), grad.mT, out=grads.last_comb)
        grad = torch.bmm(inputs.last_comb, grad)
    grads.x.copy_(grad)
