"""The stages around linear attention's recurrence, each with its gradients."""

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._options import Recurrence
from hmc_kernels._reference.common import inverse_rms


def _gate_slope(function: str, x: Tensor) -> Tensor:
    share = x.sigmoid()
    return (1 - share).mul_(share) if function == "sigmoid" else (1 - share).mul_(x).add_(1).mul_(share)


class Convolution:
    """Of `inputs` [B, W - 1 + T, C], and SiLU. `starts` covers the same tokens, and `mask` the last T."""

    def __init__(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, starts: Tensor | None, mask: Tensor | None
    ) -> None:
        self._inputs, self._weights, self._mask = inputs, weight.T.to(inputs.dtype).contiguous(), mask
        self._tokens = inputs.shape[1] + 1 - len(self._weights)
        self._examples = None if starts is None else starts.cumsum(1)[..., None]
        self._sums = self._tap(inputs, 0, 0) * self._weights[0]
        for tap in range(1, len(self._weights)):
            self._sums.addcmul_(self._tap(inputs, tap, tap), self._weights[tap])
        if bias is not None:
            self._sums += bias

    def _tap(self, x: Tensor, first: int, tap: int) -> Tensor:
        """T tokens of x, with zeros where this tap would reach into an earlier example."""
        x, examples = x.narrow(1, first, self._tokens), self._examples
        if examples is None:
            return x
        return x * (examples.narrow(1, tap, self._tokens) == examples[:, -self._tokens :])

    def _masked(self, x: Tensor) -> Tensor:
        return x if self._mask is None else x.masked_fill_(~self._mask[..., None], 0)

    def output(self) -> Tensor:
        return self._masked(functional.silu(self._sums))

    def add_gradients(
        self, grad: Tensor, grad_inputs: Tensor, grad_weight: Tensor, grad_bias: Tensor
    ) -> None:
        grad = self._masked(_gate_slope("silu", self._sums).mul_(grad))
        grad_bias += grad.sum((0, 1))
        for tap, weight in enumerate(self._weights):
            seen = self._tap(grad, 0, tap)
            grad_inputs.narrow(1, tap, self._tokens).addcmul_(seen, weight)
            grad_weight[:, tap] += (seen * self._inputs.narrow(1, tap, self._tokens)).sum((0, 1))


class UnitLength:
    """x with rows of the length `scale`."""

    def __init__(self, x: Tensor, scale: float) -> None:
        self._scale, self._factor = scale, (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt_().mul_(scale)
        self.output = x * self._factor

    def gradient(self, grad: Tensor) -> Tensor:
        along = (grad * self.output).sum(-1, keepdim=True) / self._scale**2
        return torch.addcmul(grad, along, self.output, value=-1).mul_(self._factor)


class GatedNorm:
    """Of x [B, T, H * V], in groups of `width` values."""

    def __init__(self, x: Tensor, gate: Tensor, weight: Tensor, width: int, recurrence: Recurrence) -> None:
        self._x, self._gate, self._weight = (
            t.to(x.dtype).unflatten(-1, (-1, width)) for t in (x, gate, weight)
        )
        self._function, self._gates_first = recurrence.gate_function, recurrence.rule == "mamba2"
        self._open = (
            self._gate.sigmoid() if recurrence.gate_function == "sigmoid" else functional.silu(self._gate)
        )
        self._gated = self._x * self._open
        self._scale = inverse_rms(self._gated if self._gates_first else self._x, recurrence.epsilon)

    def output(self) -> Tensor:
        return (self._gated * self._scale).mul_(self._weight).flatten(-2)

    def gradients(self, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of x, the gate and the weight."""
        grad = grad.reshape_as(self._x) * self._scale
        terms = grad * self._gated
        shared = (terms * self._weight).mean(-1, keepdim=True) * self._scale.square()
        grad *= self._weight
        if self._gates_first:
            grad.addcmul_(shared, self._gated, value=-1)
        grad_x = grad * self._open
        if not self._gates_first:
            grad_x.addcmul_(shared, self._x, value=-1)
        grad_gate = _gate_slope(self._function, self._gate).mul_(grad).mul_(self._x)
        return grad_x.flatten(-2), grad_gate.flatten(-2), terms.sum_to_size(self._weight.shape).flatten()
