"""Samples of the experts: few of them, of the call's own widths."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from hmc_kernels import _reference
from hmc_kernels._device.draw import Draw
from hmc_kernels._device.operands import tensors_in
from hmc_kernels._device.samples.common import GROUPS, RowClass, Sample, Sampler
from hmc_kernels._low_rank import LowRank, empty_factor_gradient
from hmc_kernels._options import Activation
from hmc_kernels._packed import Packed
from hmc_kernels._reference.quantize import values


def _decoded(*everything: Any) -> list[Tensor]:
    """Codes that were rounded from a product may differ by a step, so their values are compared."""
    result, args, _ = everything
    return tensors_in((result, [values(a, torch.float32) if isinstance(a, Packed) else a for a in args]))


def _sizes(x: Tensor, indices: Tensor, weights: Tensor, *args: Any) -> tuple[RowClass, Hashable]:
    _, down, _, _, updates, mxfp8 = args[:6]
    ranks = tuple(update and update.inward.shape[1] for update in updates)
    (tokens, top_k), (experts, *widths) = indices.shape, down.shape
    return RowClass.of(tokens, experts, top_k, mxfp8), (top_k, *widths, ranks)


def _moe_ffn(x: Tensor, indices: Tensor, weights: Tensor, *args: Any) -> Sample:
    gate_up, down, gate_up_bias, down_bias, updates, mxfp8, kept, activation = args
    draw, top_k, (real_experts, hidden, width) = Draw(), indices.shape[1], down.shape
    rows, projected = _sizes(x, indices, weights, *args)[0], gate_up.shape[1]
    # The fewest tokens that are aligned as the call's are may need more experts, to leave each few rows.
    least = top_k * max(rows.alignments[:1], default=1)
    experts = max(GROUPS, min(real_experts, least // (rows.tile + 1) + 1))
    tokens = rows.fewest(experts, top_k)
    # Expert 0 may fill more than a tile, expert 1 is idle, and the last id marks unused slots.
    ids = draw.integers(indices, experts + 2, tokens, top_k)
    small_updates = tuple(
        update
        and LowRank(
            draw.like(update.inward, experts, rank := update.inward.shape[1], inputs, size=inputs**-0.5),
            draw.factor(update.outward, experts, rank, outputs, size=rank**-0.5 / (abs(update.scale) or 1)),
            update.scale,
            draw.like(update.narrow, top_k * tokens, rank),
        )
        for update, inputs, outputs in zip(updates, (hidden, width), (projected, hidden), strict=True)
    )
    operands = (
        draw.like(x, tokens, hidden),
        ids.masked_fill((ids == 1) | (ids > experts), 0),
        draw.like(weights, tokens, top_k),
        draw.like(gate_up, experts, projected, hidden, size=_reach(activation) * hidden**-0.5),
        draw.like(down, experts, hidden, width, size=width**-0.5),
        draw.like(gate_up_bias, experts, projected),
        draw.like(down_bias, experts, hidden),
    )
    rest = (small_updates, mxfp8, draw.like(kept, top_k * tokens, projected), activation)
    return Sample((*operands, *rest), {}, _decoded, 8e-2 if mxfp8 else 0)


def _reach(activation: Activation) -> float:
    """How large the projected values must be for some to pass the limit."""
    return min(max((activation.limit or 0) / 2, 1), 5)


def _moe_ffn_backward(grad: Tensor, kept: Any, *args: Any) -> Sample:
    *operands, activation, grads = args
    forward, draw = _moe_ffn(*operands, kept, activation), Draw(1)
    _reference.moe_ffn(*forward.args)
    *operands, kept, _ = forward.args
    factors = [factor for u in operands[7] for factor in ((u.inward, u.outward) if u else (None, None))]
    small = [None if g is None else draw.like(g, *t.shape) for g, t in zip(grads[:7], operands, strict=False)]
    for target, factor in zip(grads[7:], factors, strict=True):
        small.append(None if target is None or factor is None else empty_factor_gradient(factor).fill_(1))
    return forward._replace(args=(draw.like(grad, *operands[0].shape), kept, *operands, activation, small))


SAMPLERS = {
    "moe_ffn": Sampler(_moe_ffn, _sizes),
    "moe_ffn_backward": Sampler(_moe_ffn_backward, lambda grad, kept, *args: _sizes(*args)),
}
