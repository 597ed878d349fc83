"""Launches the mixture-of-experts megakernels."""

import functools
import math
from typing import Any

from torch import Tensor

from hmc_kernels._cpu.abi import ActivationArgs, MoeArgs, Operands
from hmc_kernels._cpu.library import launch
from hmc_kernels._options import FUNCTIONS, Activation


@functools.lru_cache(maxsize=256)
def _activation_args(activation: Activation) -> Any:
    return ActivationArgs(
        function=FUNCTIONS.index(activation.function),
        interleaved=bool(activation.interleaved),
        alpha=activation.alpha,
        up_offset=activation.up_offset,
        limit=activation.limit or math.inf,
        limit_after=bool(activation.limit_after),
        gate_cap=activation.gate_cap or 0,
        up_cap=activation.up_cap or 0,
    )


def _launch(kernel: str, activation: Activation, x: Tensor, indices: Tensor, *tensors: Any) -> None:
    """`tensors` are MoeArgs' views from `weights` on, in order."""
    operands, down = Operands(), tensors[2]
    views = [operands.view(tensor, either_axis=tensor is not None and tensor.ndim == 3) for tensor in tensors]
    inputs = (_activation_args(activation), operands.view(x), operands.array(indices))
    launch(kernel, MoeArgs(*indices.shape, *down.shape, *inputs, *views))


def moe_ffn(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    keep: bool,
    activation: Activation,
) -> tuple[Tensor, Tensor]:
    y, projected = x.new_empty(x.shape), x.new_empty(indices.numel() if keep else 0, gate_up.shape[1])
    stacks = (gate_up, down, gate_up_bias, down_bias)
    _launch("hmc_moe_forward", activation, x, indices, weights, *stacks, projected if keep else None, y)
    return y, projected


def moe_ffn_backward(grad: Tensor, projected: Tensor, *args: Any) -> None:
    *operands, activation, (grad_x, _, *other_grads) = args
    _launch("hmc_moe_backward", activation, *operands, projected, grad, grad_x, *other_grads)
