"""Rotary embeddings."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from hmc_kernels._core.checks import check, check_rank
from hmc_kernels._core.draw import TOKENS, Draw
from hmc_kernels._core.first_derivative import refuse_second
from hmc_kernels._core.operator import KernelOperator, Needs, needs_gradient
from hmc_kernels._core.records import NoGrad, Record, Tokens, map_tensors
from hmc_kernels._core.strides import Allocator
from hmc_kernels._options import require
from hmc_kernels._reference.common import inverse_rms, widened


def fits(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether these are q [B, N, S, D], k [B, M, S, D] and cos, sin [B or 1, S, R], with even R <= D."""
    if not (q.ndim == k.ndim == 4 and cos.ndim == 3 and q.dtype == k.dtype == cos.dtype == sin.dtype):
        return False
    (batch, _, positions, width), (tables, length, rotated) = q.shape, cos.shape
    return (
        k.shape[0] == batch
        and k.shape[2:] == (positions, width)
        and sin.shape == cos.shape
        and (tables == 1 or tables == batch)  # `in` would fix a symbolic size
        and length == positions
        and rotated % 2 == 0
        and rotated <= width
        and q.device == k.device == cos.device == sin.device
    )


class Rotated(Record):
    q_out: Tokens[Tensor]
    k_out: Tokens[Tensor]


class RotaryGradients(Record):
    grad_q: Tensor
    grad_k: Tensor


class Rotary(KernelOperator[Rotated]):
    """x * cos + rotate_half(x) * sin on the first R values of each head. The shapes are those of `fits`."""

    name = "rotary"
    both_passes = True

    q: Tokens[Tensor]
    k: Tokens[Tensor]
    cos: Tokens[NoGrad[Tensor]]
    sin: Tokens[NoGrad[Tensor]]
    transposed: bool = False

    def check(self) -> None:
        if not fits(*(tensors := (self.q, self.k, self.cos, self.sin))):
            found = ", ".join(f"{list(t.shape)} {t.dtype} on {t.device}" for t in tensors)
            raise ValueError(f"q, k, cos and sin do not fit each other: {found}")

    def outputs(self, empty: Allocator, needs: Needs) -> Rotated:
        return Rotated(q_out=empty.heads(self.q), k_out=empty.heads(self.k))

    def reference(self, out: Rotated) -> None:
        half = self.cos.shape[-1] // 2
        low, high = self.sin[:, None, :, :half], self.sin[:, None, :, half:]
        signed = torch.cat((high, -low) if self.transposed else (-low, high), dim=-1)
        for x, y in ((self.q, out.q_out), (self.k, out.k_out)):
            rotated = widened(x[..., : 2 * half])
            y[..., : 2 * half] = rotated * self.cos[:, None] + rotated.roll(half, -1) * signed
            y[..., 2 * half :] = x[..., 2 * half :]

    def save_for_backward(self, out: Rotated, needs: Needs) -> object:
        return self.cos, self.sin

    def backward(self, out: Rotated, grad: Rotated, needs: Needs, backend: str) -> RotaryGradients:
        """The map is linear, so this is its transpose."""
        q, k = (
            torch.zeros_like(x) if g is None else g for g, x in ((grad.q_out, self.q), (grad.k_out, self.k))
        )
        grads = replace(self, q=q, k=k, transposed=not self.transposed).apply(backend)
        return RotaryGradients(grad_q=grads.q_out, grad_k=grads.k_out)

    def sample(self, out: Rotated, draw: Draw) -> tuple[Self, Rotated]:
        return map_tensors(
            lambda x: draw.like(x, min(len(x), 2), *x.shape[1:-2], TOKENS, x.shape[-1]), (self, out)
        )


class PairRotated(Record):
    out: Tokens[Tensor]


class PairRotaryGradients(Record):
    grad_x: Tensor


class PairRotary(KernelOperator[PairRotated]):
    """DeepSeek-V4's: it rotates neighbouring pairs in the last R values of each head.

    With an `epsilon`, an RMSNorm comes first. With a `grad`, it gives the gradient of x, and needs x only for
    the norm.
    """

    name = "pair_rotary"
    both_passes = True

    x: Tokens[Tensor | None]  # [B, S, N, D]
    grad: Tokens[Tensor | None] = None
    cos: Tokens[Tensor]  # [B or 1, S, R]
    sin: Tokens[Tensor]
    inverse: bool = False
    epsilon: float | None = None

    def like(self) -> Tensor:
        return check_rank("x", self.x if self.grad is None else self.grad, "B, S, N, D")

    def check(self) -> None:
        if needs_gradient(self.cos, self.sin):
            raise NotImplementedError(
                "the fused rotary tables get no gradient: detach them, or patch with attention=False"
            )
        x, (tables, _, rotated) = self.like(), check_rank("cos", self.cos, "B, S, R").shape
        for name, table in (("cos", self.cos), ("sin", self.sin)):
            check(name, table, "B, S, R", (1 if tables == 1 else len(x), x.shape[1], rotated), x)
        require(
            rotated % 2 == 0 and rotated <= x.shape[3],
            f"cannot turn {rotated} of {x.shape[3]} values in pairs",
        )

    def outputs(self, empty: Allocator, needs: Needs) -> PairRotated:
        return PairRotated(out=empty(self.like()))

    def reference(self, out: PairRotated) -> None:
        source, sign, forward = self.like(), -1 if self.inverse else 1, self.grad is None
        plain = source.shape[3] - self.cos.shape[2]
        signed = torch.stack((self.sin[..., ::2] * -sign, self.sin[..., 1::2] * sign), 3).flatten(2)[
            :, :, None
        ]
        tail = widened(source[..., plain:])

        def swapped(pairs: Tensor) -> Tensor:
            return pairs.unflatten(3, (-1, 2)).flip(4).flatten(3)

        tail = tail * self.cos[:, :, None] + (swapped(tail) * signed if forward else swapped(tail * signed))
        if self.x is None or self.epsilon is None:
            out.out[..., :plain], out.out[..., plain:] = source[..., :plain], tail
            return
        wide = widened(self.x)
        scale = inverse_rms(wide, self.epsilon)
        whole = torch.cat((source[..., :plain], tail), dim=-1)
        if not forward:
            whole -= wide * (scale.square() * (whole * wide).mean(-1, keepdim=True))
        torch.mul(whole, scale, out=out.out)

    def save_for_backward(self, out: PairRotated, needs: Needs) -> object:
        return self.cos, self.sin, None if self.epsilon is None else self.x

    def backward(
        self, out: PairRotated, grad: PairRotated, needs: Needs, backend: str
    ) -> PairRotaryGradients:
        if self.grad is not None or "cos" in needs or "sin" in needs:
            refuse_second("pair_rotary_backward")
        call = replace(self, x=None if self.epsilon is None else self.x, grad=grad.out)
        return PairRotaryGradients(grad_x=call.apply(backend).out)

    def sample_sizes(self) -> Hashable:
        return self.like().shape[2:], self.cos.shape[2]

    def sample(self, out: PairRotated, draw: Draw) -> tuple[Self, PairRotated]:
        return map_tensors(lambda x: draw.like(x, min(len(x), 2), TOKENS, *x.shape[2:]), (self, out))
