"""Launches the mixture-of-experts megakernels."""

import functools
import math
from typing import Any

from torch import Tensor

from hmc_kernels._cpu.abi import ROUNDED, ActivationArgs, MoeArgs, Operands
from hmc_kernels._cpu.library import launch
from hmc_kernels._options import FUNCTIONS, Activation
from hmc_kernels._packed import Packed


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
    operands, down = Operands(), tensors[2]
    packings = {"gate_up_packing": ROUNDED, "down_packing": ROUNDED} if mxfp8 else {}
    views = []
    for tensor in tensors:
        if isinstance(tensor, Packed):
            view, packings["gate_up_packing" if len(views) == 1 else "down_packing"] = operands.packed(tensor)
        else:
            view = operands.view(tensor, either_axis=tensor is not None and tensor.ndim == 3)
        views.append(view)
    inputs = (_activation_args(activation), operands.view(x), operands.array(indices))
    launch(kernel, MoeArgs(*indices.shape, *down.shape, *inputs, *views, **packings))


def moe_ffn(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor | Packed,
    down: Tensor | Packed,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    mxfp8: bool,
    keep: bool,
    activation: Activation,
) -> tuple[Tensor, Tensor]:
    y, projected = x.new_empty(x.shape), x.new_empty(indices.numel() if keep else 0, gate_up.shape[1])
    stacks = (gate_up, down, gate_up_bias, down_bias)
    _launch(
        "hmc_moe_forward", activation, mxfp8, x, indices, weights, *stacks, projected if keep else None, y
    )
    return y, projected


def moe_ffn_backward(grad: Tensor, projected: Tensor, *args: Any) -> None:
    *operands, mxfp8, activation, (grad_x, _, *other_grads) = args
    _launch("hmc_moe_backward", activation, mxfp8, *operands, projected, grad, grad_x, *other_grads)
