"""Launches the mixture-of-experts megakernels."""

import functools
import math
from typing import Any

from torch import Tensor

from hmc_kernels._cpu.abi import DTYPES, ROUNDED, ActivationArgs, LowRankArgs, MoeArgs, Operands, View
from hmc_kernels._cpu.library import launch
from hmc_kernels._low_rank import LowRank, Updates, has_experts_innermost
from hmc_kernels._options import FUNCTIONS, Activation
from hmc_kernels._packed import Packed

_PACKINGS = {1: "gate_up_packing", 2: "down_packing"}  # by the place of the stack among the views
_UPDATES = ("gate_up_update", "down_update")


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


def _update_args(operands: Operands, update: LowRank, *grads: Tensor | None) -> Any:
    views = [
        View(operands.address(t), DTYPES[t.dtype], *t.stride())
        if t is not None and t.ndim == 3 and has_experts_innermost(t)
        else operands.view(t)
        for t in (update.inward, update.outward, update.narrow, *grads)
    ]
    return LowRankArgs(update.inward.shape[1], update.scale, *views)


def _launch(
    kernel: str,
    activation: Activation,
    mxfp8: bool,
    updates: Updates,
    factor_grads: list[Tensor | None],
    x: Tensor,
    indices: Tensor,
    *tensors: Any,
) -> None:
    """`tensors` are MoeArgs' views from `weights` on, in order."""
    operands, views = Operands(), []
    coded: dict[str, Any] = dict.fromkeys(_PACKINGS.values(), ROUNDED) if mxfp8 else {}
    for name, update, grads in zip(_UPDATES, updates, (factor_grads[:2], factor_grads[2:]), strict=True):
        if update is not None:
            coded[name] = _update_args(operands, update, *grads)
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
    updates: Updates,
    mxfp8: bool,
    kept: Tensor | Packed | None,
    activation: Activation,
) -> Tensor:
    y, stacks = x.new_empty(x.shape), (gate_up, down, gate_up_bias, down_bias)
    _launch("hmc_moe_forward", activation, mxfp8, updates, [], x, indices, weights, *stacks, kept, y)
    return y


def moe_ffn_backward(grad: Tensor, kept: Tensor | Packed, *args: Any) -> None:
    *operands, updates, mxfp8, activation, (grad_x, _, *grads) = args
    settings = (activation, mxfp8, updates, grads[-4:])
    _launch("hmc_moe_backward", *settings, *operands, kept, grad, grad_x, *grads[:-4])
