"""The experts' activation and its gradient, in the dtype of the projected rows."""

import torch
from torch import Tensor
from torch.nn import functional

from hmc_kernels._options import Activation


def _split(projected: Tensor, activation: Activation) -> tuple[Tensor, ...]:
    return (projected[:, ::2], projected[:, 1::2]) if activation.interleaved else projected.chunk(2, dim=1)


def _cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * (x / cap).tanh()


def _gate(g: Tensor, activation: Activation) -> Tensor:
    if activation.function == "gelu_tanh":
        return functional.gelu(g, approximate="tanh")
    if activation.alpha == 1 and activation.gate_cap is None:
        return functional.silu(g)
    return _cap(g, activation.gate_cap) * (activation.alpha * g).sigmoid()


def _gate_backward(grad: Tensor, g: Tensor, activation: Activation) -> Tensor:
    if activation.function == "gelu_tanh":
        return torch.ops.aten.gelu_backward(grad, g, approximate="tanh")
    inner = g if activation.alpha == 1 else activation.alpha * g
    if activation.gate_cap is None:
        return torch.ops.aten.silu_backward(grad, inner)
    s, t = inner.sigmoid(), (g / activation.gate_cap).tanh()
    return grad * s * (1 - t * t + activation.gate_cap * activation.alpha * t * (1 - s))


def _factors(projected: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    g, u = _split(projected, activation)
    if (limit := activation.limit) is None:
        gate = _gate(g, activation)
    else:
        after = activation.limit_after
        gate = _gate(g, activation).clamp(max=limit) if after else _gate(g.clamp(max=limit), activation)
        u = u.clamp(-limit, limit)
    up = _cap(u, activation.up_cap)
    return gate, up + activation.up_offset if activation.up_offset else up


def activate(projected: Tensor, activation: Activation) -> Tensor:
    """[R, 2I] -> [R, I]"""
    if activation.function == "relu2":
        return projected.relu().square()
    gate, up = _factors(projected, activation)
    return gate * up


def activate_backward(grad: Tensor, projected: Tensor, activation: Activation) -> Tensor:
    """grad [R, I] -> [R, 2I]. A limit passes the gradient on its closed interval."""
    if activation.function == "relu2":
        return 2 * grad * projected.relu()
    g, u = _split(projected, activation)
    gate, up = _factors(projected, activation)
    grad_gate, grad_up = _gate_backward(grad * up, g, activation), grad * gate
    if activation.up_cap is not None:
        grad_up = torch.ops.aten.tanh_backward(grad_up, (u / activation.up_cap).tanh())
    if (limit := activation.limit) is not None:
        grad_gate.masked_fill_((_gate(g, activation) if activation.limit_after else g) > limit, 0)
        grad_up.masked_fill_(u.abs() > limit, 0)
    return torch.stack((grad_gate, grad_up), dim=2 if activation.interleaved else 1).flatten(1)
