"""RMSNorm."""

from dataclasses import replace
from typing import Annotated, Self

import torch
from torch import Tensor

from hmc_kernels._core import dispatch
from hmc_kernels._core.checks import check
from hmc_kernels._core.draw import Draw
from hmc_kernels._core.kernel import Out
from hmc_kernels._core.operator import KernelOperator, Needs
from hmc_kernels._core.records import NoGrad, Parameter, Record, Reduction, Stored, Tokens
from hmc_kernels._core.strides import Allocator
from hmc_kernels._options import Norm
from hmc_kernels._reference.common import inverse_rms, widened

#: [..., 1], which the backward kernels of Liger-Kernel and torch_npu read. The CPU's finds it again.
InverseRms = Annotated[Tokens[NoGrad[Tensor | None]], Stored(None)]


class Normed(Record):
    y: Tokens[Tensor]
    inverse_rms: InverseRms = None


class NormGradients(Record):
    grad_x: Tokens[Tensor]
    grad_weight: Reduction[Tensor]


class NormCall(KernelOperator[Out]):
    x: Tokens[Tensor]  # [..., H]
    weight: Parameter[Tensor]  # [H]
    norm: Norm

    def check(self) -> None:
        check("weight", self.weight, "H", self.x.shape[-1:], self.x)

    def _gain(self) -> Tensor:
        return widened(self.weight) + self.norm.weight_offset if self.norm.weight_offset else self.weight


class RmsNorm(NormCall[Normed]):
    name = "rms_norm"

    def outputs(self, empty: Allocator, needs: Needs) -> Normed:
        x, keeps = self.x, needs and dispatch.served_by(self.x) != "cpu"
        return Normed(
            y=empty(x, dtype=self.norm._output_dtype(x, self.weight)),
            inverse_rms=empty.wide(x, *x.shape[:-1], 1) if keeps else None,
        )

    def reference(self, out: Normed) -> None:
        wide = widened(self.x)
        normed = wide * (scale := inverse_rms(wide, self.norm.epsilon))
        torch.mul(
            self._gain(), normed.to(self.x.dtype) if self.norm.round_before_weight else normed, out=out.y
        )
        if out.inverse_rms is not None:
            out.inverse_rms.copy_(scale)

    def save_for_backward(self, out: Normed, needs: Needs) -> object:
        return self, out.inverse_rms

    def backward(self, out: Normed, grad: Normed, needs: Needs, backend: str) -> NormGradients:
        return RmsNormBackward(**vars(self), inverse_rms=out.inverse_rms, grad_y=grad.y).apply(backend)


class RmsNormBackward(NormCall[NormGradients]):
    name = "rms_norm_backward"

    inverse_rms: InverseRms = None
    grad_y: Tokens[Tensor]

    def outputs(self, empty: Allocator, needs: Needs) -> NormGradients:
        return NormGradients(grad_x=empty(self.x), grad_weight=empty(self.weight))

    def reference(self, out: NormGradients) -> None:
        wide, grad = widened(self.x), widened(self.grad_y)
        scale = inverse_rms(wide, self.norm.epsilon)
        normed, gained = wide * scale, grad * self._gain()
        torch.mul(scale, gained - normed * (gained * normed).mean(-1, keepdim=True), out=out.grad_x)
        out.grad_weight.copy_((grad * normed).sum_to_size(self.weight.shape))

    def sample(self, out: NormGradients, draw: Draw) -> tuple[Self, NormGradients]:
        call, out = super().sample(out, draw)
        if call.inverse_rms is not None:
            call = replace(call, inverse_rms=inverse_rms(widened(call.x), self.norm.epsilon))
        return call, out
