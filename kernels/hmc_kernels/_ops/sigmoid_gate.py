"""The gate on an attention's output, or on a shared expert's."""

import torch
from torch import Tensor

from hmc_kernels._core.checks import check
from hmc_kernels._core.kernel import Out
from hmc_kernels._core.operator import KernelOperator, Needs
from hmc_kernels._core.records import Record, Tokens
from hmc_kernels._core.strides import Allocator
from hmc_kernels._options import require
from hmc_kernels._reference.common import widened


class Gated(Record):
    y: Tokens[Tensor]


class GateGradients(Record):
    grad_x: Tokens[Tensor]
    grad_gate: Tokens[Tensor]


class GateCall(KernelOperator[Out]):
    """x * sigmoid(gate)"""

    x: Tokens[Tensor]  # [..., H]
    gate: Tokens[Tensor]  # [..., H or 1]

    def check(self) -> None:
        x = self.x
        require(x.ndim and x.shape[-1], f"x has shape {list(x.shape)}, but must have a width")
        shape = (*x.shape[:-1], 1 if self.gate.shape[-1:] == (1,) else x.shape[-1])
        check("gate", self.gate, ", ".join("." * x.ndim), shape, x, (x.dtype,))


class SigmoidGate(GateCall[Gated]):
    name = "sigmoid_gate"

    def outputs(self, empty: Allocator, needs: Needs) -> Gated:
        return Gated(y=empty(self.x))

    def reference(self, out: Gated) -> None:
        torch.mul(self.x, widened(self.gate).sigmoid(), out=out.y)

    def backward(self, out: Gated, grad: Gated, needs: Needs, backend: str) -> GateGradients:
        return SigmoidGateBackward(**vars(self), grad_y=grad.y).apply(backend)


class SigmoidGateBackward(GateCall[GateGradients]):
    name = "sigmoid_gate_backward"

    grad_y: Tokens[Tensor]

    def outputs(self, empty: Allocator, needs: Needs) -> GateGradients:
        return GateGradients(grad_x=empty(self.x), grad_gate=empty(self.gate))

    def reference(self, out: GateGradients) -> None:
        share = widened(self.gate).sigmoid()
        out.grad_x.copy_(grad := self.grad_y * share)
        out.grad_gate.copy_((grad * self.x * (1 - share)).sum_to_size(self.gate.shape))
