"""Launches the mixture-of-experts megakernels."""

import functools
import math
from typing import Any

from torch import Tensor

from hmc_kernels._cpu.abi import ROUNDED, ActivationArgs, MoeArgs, Operands
from hmc_kernels._cpu.library import launch
from hmc_kernels._options import FUNCTIONS, Activation
from hmc_kernels._packed import Packed

_PACKINGS = {1: "gate_up_packing", 2: "down_packing"}  # by the place of the stack among the views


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


def _launch(
    kernel: str, activation: Activation, mxfp8: bool, x: Tensor, indices: Tensor, *tensors: Any
) -> None:
    """`tensors` are MoeArgs' views from `weights` on, in order."""
    operands, views = Operands(), []
    coded: dict[str, Any] = dict.fromkeys(_PACKINGS.values(), ROUNDED) if mxfp8 else {}
    for place, tensor in enumerate(tensors):
        if not isinstance(tensor, Packed):
            view = operands.view(tensor, either_axis=tensor is not None and tensor.ndim == 3)
        elif place in _PACKINGS:
            view, coded[_PACKINGS[place]] = operands.packed(tensor)
        else:
            view, coded["projected_codes"] = (
                operands.view(None),
                operands.array(tensor.codes, tensor.codes.dtype),
            )
            coded["projected_scales"] = operands.array(tensor.scales, tensor.scales.dtype)
        views.append(view)
    inputs = (_activation_args(activation), operands.view(x), operands.array(indices))
    launch(kernel, MoeArgs(*indices.shape, *tensors[2].shape, *inputs, *views, **coded))


def moe_ffn(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor | Packed,
    down: Tensor | Packed,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    mxfp8: bool,
    kept: Tensor | Packed | None,
    activation: Activation,
) -> Tensor:
    y, stacks = x.new_empty(x.shape), (gate_up, down, gate_up_bias, down_bias)
    _launch("hmc_moe_forward", activation, mxfp8, x, indices, weights, *stacks, kept, y)
    return y


def moe_ffn_backward(grad: Tensor, kept: Tensor | Packed, *args: Any) -> None:
    *operands, mxfp8, activation, (grad_x, _, *other_grads) = args
    _launch("hmc_moe_backward", activation, mxfp8, *operands, kept, grad, grad_x, *other_grads)
