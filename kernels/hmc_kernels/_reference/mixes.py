"""The mixes of hyper-connections, and products with streams."""

import torch
from torch import Tensor

from hmc_kernels._options import Mixing


def inverse_rms(x: Tensor, mixing: Mixing) -> Tensor:
    return (
        torch.linalg.vector_norm(x, dim=1, keepdim=True).square() / x.shape[1] + mixing.norm_epsilon
    ).rsqrt()


def weigh(weights: Tensor, streams: Tensor) -> Tensor:
    """[T, n], [T, n, D] -> [T, D]"""
    return torch.bmm(weights[:, None], streams)[:, 0]


def dots(streams: Tensor, vector: Tensor) -> Tensor:
    """[T, n, D], [T, D] -> [T, n]"""
    return torch.bmm(vector[:, None], streams.mT)[:, 0]


class Mixes:
    """pre, post and comb from the cache, and the way back to their logits."""

    def __init__(self, cache: Tensor, alpha: Tensor, bias: Tensor, n: int, mixing: Mixing) -> None:
        self.n, self.mixing = n, mixing
        self.normed = cache[:, :-1] * cache[:, -1:]
        self.parts = (torch.arange(len(bias), device=cache.device) // n).clamp(max=2)
        self.alphas = alpha[self.parts]
        self.logits = self.normed * self.alphas + bias
        self.gates = self.logits[:, : 2 * n].sigmoid()
        self.pre = self.gates[:, :n] + mixing.epsilon
        self.post = self.gates[:, n:] * mixing.post_scale + mixing.post_epsilon
        self.steps: list[tuple[int, Tensor, Tensor]] = []  # axis, divisor, output
        if len(alpha) == 3:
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
